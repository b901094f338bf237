// Lines over time, in SVG that stretches to its card. The labels are HTML, so that they do not stretch with it.

import { card, duration, el } from "./parts.js";

const [WIDTH, HEIGHT] = [600, 100];
const SHORTEST_SPAN_MS = 30_000;
/** A figure that is older than this is given with its age. */
const CURRENT_MS = 5000;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** The least round number that is no lower. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

/** Series are [name, points], and a point is [milliseconds since 1970, value]. */
export function plot(title, [since, now], format, series, currentMs = CURRENT_MS) {
  const span = Math.max(SHORTEST_SPAN_MS, now - since);
  const lines = series.map(([, points]) => points.filter(([at, value]) => value != null && at >= now - span));
  const top = ceiling(Math.max(0, ...lines.flat().map(([, value]) => value)) || 1);

  const shapes = lines.flatMap((line, index) => {
    if (line.length === 0) return [];
    const points = line.map(([at, value]) => [WIDTH * (1 - (now - at) / span), HEIGHT * (1 - value / top)]);
    const path = `M${points.join("L")}h0`;
    return [
      svg("path", { class: `area c${index}`, d: `${path}V${HEIGHT}H${points[0][0]}Z` }),
      svg("path", { class: `line c${index}`, d: path }),
    ];
  });
  const grid = svg("path", { class: "grid", d: [0, 0.5, 1].map((share) => `M0 ${HEIGHT * share}H${WIDTH}`).join("") });
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const key = ([name], index) => {
    const [at, value] = lines[index].at(-1) ?? [now];
    const age = now - at > currentMs && el("span.faint", ` ${duration(now - at)} ago`);
    return el("span", el(`i.c${index}`), `${name} `, el("b", format(value)), age);
  };
  return card(
    title,
    el("p.legend", series.map(key)),
    el(
      "div.plot",
      el("div.scale", [top, top / 2, 0].map((value) => el("span", format(value)))),
      svg("svg", frame, grid, ...shapes),
      el("div.span", el("span", `${duration(span)} ago`), el("span", "now")),
    ),
  );
}
