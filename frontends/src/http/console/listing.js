// Records in a table, with their fields cut short.

import { resendLetter } from "./changes.js";
import { button, el, link, size, table, visible, whole } from "./parts.js";

export function field(it) {
  if (it == null) return el("span.null.faint", "null");
  const kept = it.hex == null ? el("code", visible(it.text)) : el("code.faint", `0x ${it.hex}`);
  return [el("span.field", kept), it.cut > 0 && el("span.faint", ` … ${size(it.cut)} more`)];
}

export function headers(record) {
  const header = ([name, value]) => el("div", el("code.faint", `${visible(name)}: `), field(value));
  return [...record.headers.map(header), record.more_headers > 0 && el("span.faint", `${record.more_headers} more`)];
}

/** A producer may give a timestamp that is no date. */
export function date(timestamp) {
  return el("code.date", new Date(timestamp).toJSON()?.replace("T", " ").replace("Z", "") ?? timestamp);
}

export const resender = (topic, record) => record.letter_of && button(".quiet", "Send again", () => resendLetter(topic, record));

const keyOf = (record) => `${record.range} ${record.offset}`;

export function listing(topic, records, ifEmpty) {
  const columns = [
    ["#Range", (it) => it.range],
    ["#Offset", (it) => link("records", { topic, range: it.range, offset: it.offset }, whole(it.offset))],
    ["Time, UTC", (it) => date(it.timestamp)],
    ["Key", (it) => field(it.key)],
    ["Value", (it) => field(it.value)],
    ["Headers", (it) => el("div.headers", headers(it))],
    ["", (it) => el("span.actions", link("record", { topic, range: it.range, offset: it.offset }, "Open"), resender(topic, it))],
  ];
  return table(columns, records, ifEmpty, keyOf);
}
