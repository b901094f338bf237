// One record at length: JSON is indented, and binary data is dumped in hexadecimal.

import { date, field, headers, resender } from "./listing.js";
import { api, card, el, link, note, size, tiles, tools, visible, whole } from "./parts.js";

const DUMP_WIDTH = 16;
/** Deeper JSON gets no more indent, which would grow with the square of its size. */
const MAX_DEPTH = 20;

function isJson(text) {
  try {
    return typeof JSON.parse(text) === "object";
  } catch {
    return false;
  }
}

/** Only the spacing changes. Parsing and printing it would round large numbers, and drop a name that is repeated. */
function indented(json) {
  let depth = 0;
  const line = (step) => `\n${"  ".repeat(Math.min(MAX_DEPTH, (depth += step)))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\[\s*]|{\s*}|\s+|[[\]{},:]/g, (token) => {
    if (token.length > 1 || !token.trim()) return token[0] === '"' ? token : token.replace(/\s/g, "");
    return token === ":" ? ": " : token === "," ? `,${line(0)}` : "[{".includes(token) ? token + line(1) : line(-1) + token;
  });
}

function dump(hex) {
  const bytes = hex.split(" ");
  const letter = (code) => (code >= 0x20 && code < 0x7f ? String.fromCharCode(code) : ".");
  const row = (_, index) => {
    const some = bytes.slice(index * DUMP_WIDTH, (index + 1) * DUMP_WIDTH);
    const letters = some.map((byte) => letter(parseInt(byte, 16))).join("");
    return `${(index * DUMP_WIDTH).toString(16).padStart(6, "0")}  ${some.join(" ").padEnd(3 * DUMP_WIDTH)} ${letters}`;
  };
  return Array.from({ length: Math.ceil(bytes.length / DUMP_WIDTH) }, row).join("\n");
}

function atLength(name, it) {
  if (it == null) return card(name, field(it));
  const [kind, text] = it.hex != null ? ["binary", dump(it.hex)] : isJson(it.text) ? ["JSON", indented(it.text)] : ["text", it.text];
  return card(`${name}, ${kind}`, el("pre", el("code", visible(text))), note("faint", it.cut > 0 && `${size(it.cut)} more is not shown.`));
}

export function record(parameters) {
  const [topic, range, offset] = ["topic", "range", "offset"].map((name) => parameters.get(name));
  let held = null;
  return {
    tab: "topics",
    head: [el("h1", link("topic", { topic }, topic)), link("records", { topic, range, offset }, "Read on from here")],
    load: async (signal) => (held ??= (await api("record", { topic, range, offset }, signal)).records[0]),
    draw: (it) => [
      tiles([["Range", it.range], ["Offset", whole(it.offset)], ["Time, UTC", date(it.timestamp)]]),
      atLength("Key", it.key),
      atLength("Value", it.value),
      it.headers.length > 0 && card("Headers", headers(it)),
      it.letter_of && tools(resender(topic, it)),
    ],
  };
}
