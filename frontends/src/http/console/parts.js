// What the pages are built from. A string only ever becomes a text node, so no name or record can become markup.

const NONE = "–";
const COLOURS = 6;
/** A little longer than the node gives itself. */
const TIMEOUT_MS = 10_000;

/** An element such as `el("td.number", { title }, "text", child)`. Missing children are left out. */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));
}

export const api = (route, parameters = {}, signal = undefined, timeout = TIMEOUT_MS) =>
  request(`api/${route}?${query(parameters)}`, { signal }, timeout);

/** An error has the `status` of the node's answer, if there was one. */
export async function request(url, { signal, headers, ...rest }, timeout) {
  let response, text;
  try {
    const signals = [signal, AbortSignal.timeout(timeout)].filter(Boolean);
    // With this, a login that has ended comes back as a 401, and not as the browser's prompt.
    headers = { ...headers, "X-Requested-With": "console" };
    response = await fetch(url, { ...rest, signal: AbortSignal.any(signals), headers });
    text = await response.text();
  } catch {
    throw new Error("This node does not answer");
  }
  if (response.ok) return JSON.parse(text);
  // A refusal at the door is plain text, and one by a proxy may be anything.
  const type = response.headers.get("Content-Type") ?? "";
  const said = type.startsWith("application/json") ? JSON.parse(text).error : type.startsWith("text/plain") && text.trim();
  throw Object.assign(new Error(said || `This node answered with status ${response.status}`), { status: response.status });
}

export const address = (page, parameters) => `#${page}?${query(parameters)}`;
export const link = (page, parameters, ...children) => el("a", { href: address(page, parameters) }, ...children);
export const badge = (mood, text) => el(`span.badge.${mood}`, { title: text }, text);
export const card = (title, ...children) => el("section.card", title && el("h2", title), ...children);
export const button = (spec, text, onclick) => el(`button${spec}`, { type: "button", onclick }, text);
export const tools = (...children) => el("div.tools", ...children);
export const note = (mood, text) => text && el(`p.note.${mood}`, text);
export const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1)}${text.endsWith("?") ? "" : "."}`;
export const colourOf = (node) => `c${(node + COLOURS - 1) % COLOURS}`;
export const chip = (node) => (node == null ? NONE : el(`span.chip.${colourOf(node)}`, node));

export const whole = (number) => (number == null ? NONE : number.toLocaleString("en"));
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function scaled(number, base, units) {
  if (number == null) return NONE;
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(number) / Math.log(base) + 1e-9)));
  return `${Number((number / base ** power).toPrecision(3))}${units[power]}`;
}

export const brief = (number) => scaled(number, 1000, ["", "k", "M", "G"]);
export const size = (bytes) => scaled(bytes, 1000, [" B", " kB", " MB", " GB", " TB"]);
export const time = (seconds) => (seconds === 0 ? "0" : scaled(seconds && seconds * 1e6, 1000, [" µs", " ms", " s"]));

export function duration(ms) {
  if (ms == null) return NONE;
  const [unit, name] = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"]].find(([unit]) => ms >= 2 * unit) ?? [1000, "s"];
  return `${whole(Math.round(ms / unit))} ${name}`;
}

/** Control characters and those that reverse text are spelled out, so that they cannot hide or disguise anything. */
export function visible(text) {
  const spell = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/[^\P{Cc}\n\t]|\p{Bidi_Control}/gu, spell);
}

/** Columns are [heading, cell]. A heading that starts with "#" is that of a column of numbers. `keyOf` names a row. */
export function table(columns, rows, ifEmpty, keyOf) {
  if (rows.length === 0) return el("p.empty", ifEmpty);
  const cell = (tag, heading, content) => el(heading.startsWith("#") ? `${tag}.number` : tag, content);
  const headings = columns.map(([heading]) => cell("th", heading, heading.replace("#", "")));
  const cells = (row) => columns.map(([heading, content]) => cell("td", heading, content(row) ?? NONE));
  const line = (row) => el("tr", { key: keyOf(row) }, cells(row));
  return el("div.scroll", el("table", el("thead", el("tr", headings)), el("tbody", rows.map(line))));
}

export function pager(page, parameters, paging) {
  if (paging.pages < 2) return null;
  const to = (text, number) =>
    number === paging.page || number < 0 || number >= paging.pages
      ? el("span.faint", text)
      : link(page, { ...parameters, page: number }, text);
  const first = paging.page * paging.size;
  const shown = `${whole(first + 1)} to ${whole(Math.min(first + paging.size, paging.total))} of ${whole(paging.total)}`;
  const [back, on] = [to("Previous", paging.page - 1), to("Next", paging.page + 1)];
  return el("p.pager", to("First", 0), back, el("span", shown), on, to("Last", paging.pages - 1));
}

/** Goes to `page` with `fixed` and what was typed. Fields are [name, placeholder, value]. */
export function form(page, fixed, verb, fields) {
  const inputs = fields.map(([name, placeholder, value]) =>
    el("input", { name, placeholder, ariaLabel: placeholder, value: value ?? "" }),
  );
  const onsubmit = (event) => {
    event.preventDefault();
    // A key is matched exactly, spaces and all.
    const typed = inputs.map((it) => [it.name, it.name === "key" ? it.value : it.value.trim()]);
    location.hash = address(page, { ...fixed, ...Object.fromEntries(typed) });
  };
  return el("form", { onsubmit }, inputs, el("button", verb));
}

export function meter(value, most) {
  const filled = el("span");
  filled.style.width = `${most ? (100 * (value ?? 0)) / most : 0}%`;
  return el("span.meter", filled);
}

export function tiles(figures) {
  const tile = ([name, value, mood = "plain"]) => el("div.card", el("h2", name), el(`strong.${mood}`, value));
  return el("div.tiles", figures.map(tile));
}
