// The record browser. Without an offset it is a live tail, newest first; with one it reads on from there.

import { api, badge, card, counted, el, form, link, size, table, visible, whole } from "./parts.js";

function field(it) {
  if (it == null) return el("span.faint", "null");
  const cut = it.cut > 0 && el("span.faint", ` … ${size(it.cut)} more`);
  return el("span.field", it.hex == null ? el("code", visible(it.text)) : el("code.faint", `0x ${it.hex}`), cut);
}

function headers(record) {
  const header = ([name, value]) => el("div", el("code.faint", `${visible(name)}: `), field(value));
  return [...record.headers.map(header), record.more_headers > 0 && el("span.faint", `${record.more_headers} more`)];
}

/** A producer may give a timestamp that is no date. */
function date(timestamp) {
  return el("code.date", new Date(timestamp).toJSON()?.replace("T", " ").replace("Z", "") ?? timestamp);
}

export function records(parameters) {
  const [topic, range, offset] = ["topic", "range", "offset"].map((name) => parameters.get(name));
  const isLive = offset == null;
  const columns = [
    ["#Range", (it) => it.range],
    ["#Offset", (it) => link("records", { topic, range: it.range, offset: it.offset }, whole(it.offset))],
    ["Time, UTC", (it) => date(it.timestamp)],
    ["Key", (it) => field(it.key)],
    ["Value", (it) => field(it.value)],
    ["Headers", headers],
  ];
  const note = ({ ranges_left_out: count }) =>
    count > 0 && el("p.faint", `This leaves out ${counted(count, "range")}. Name a range to see it.`);
  const steps = ({ next }) =>
    el(
      "p.pager",
      link("records", { topic, range, offset: Math.max(0, offset - 50) }, "Earlier"),
      link("records", { topic, range, offset: next }, "Later"),
      link("records", { topic, range }, "Live tail"),
    );
  return {
    tab: "topics",
    every: isLive ? 1000 : 2000,
    head: [
      el("h1", link("topic", { topic }, topic), isLive && badge("good", "live")),
      form("records", { topic }, "Show", [["range", "Any range", range], ["offset", "Newest offsets", offset]]),
    ],
    load: (signal) => api("records", { topic, range, offset }, signal),
    draw: (data) => [card(null, note(data), table(columns, data.records, "No records here yet."), !isLive && steps(data))],
  };
}
