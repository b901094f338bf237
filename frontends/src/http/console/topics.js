// The list of topics, and one topic: a map of all its ranges, and a page of them with their segments and replicas.

import { alterTopic, createTopic, deleteTopic } from "./changes.js";
import { address, api, badge, button, card, chip, colourOf, counted, el, form, link } from "./parts.js";
import { duration, meter, pager, size, table, tiles, tools, visible, whole } from "./parts.js";

const MOODS = { active: "good", sealed: "plain", "under-replicated": "warn", down: "bad", "not known": "warn" };

const kindOf = ({ mirror, elastic }) => (mirror ? "mirrored" : elastic ? "elastic" : "partitioned");

export function topics(parameters) {
  const [filter, page] = [parameters.get("filter"), parameters.get("page")];
  const copies = ({ under_replicated: count }) =>
    count === 0 ? badge("good", "whole") : badge("warn", count == null ? "not known" : `${whole(count)} under-replicated`);
  const columns = [
    ["Topic", (it) => link("topic", { topic: it.name }, it.name)],
    ["Kind", kindOf],
    ["Copies", copies],
    ["#Ranges", (it) => whole(it.ranges)],
    ["#Replicas", (it) => whole(it.replicas)],
    ["#Records", (it) => link("records", { topic: it.name }, whole(it.records))],
    ["#Size", (it) => size(it.bytes)],
  ];
  const ifEmpty = filter ? "No topic has such a name." : "No topics yet. Try: rangelog topic create orders";
  return {
    tab: "topics",
    head: [el("h1", "Topics"), tools(form("topics", {}, "Filter", [["filter", "Name contains", filter]]), button(".quiet", "Create a topic", createTopic))],
    load: (signal) => api("topics", { filter, page }, signal),
    draw: (data) => [card(null, table(columns, data.topics, ifEmpty, (it) => it.name), pager("topics", { filter }, data.paging))],
  };
}

/** The topics that take what queues and share groups have given up on. */
export function letters(parameters) {
  const [filter, page] = [parameters.get("filter"), parameters.get("page")];
  const columns = [
    ["Topic", (it) => link("records", { topic: it.name }, it.name)],
    ["#Letters", (it) => whole(it.records)],
    ["#Size", (it) => size(it.bytes)],
  ];
  const ifEmpty = filter ? "No such topic has dead letters." : "No queue has given up on a record.";
  return {
    tab: "letters",
    head: [el("h1", "Dead letters"), form("letters", {}, "Filter", [["filter", "Name contains", filter]])],
    load: (signal) => api("topics", { filter, page, letters: true }, signal),
    draw: (data) => [card(null, table(columns, data.topics, ifEmpty, (it) => it.name), pager("letters", { filter }, data.paging))],
  };
}

export function topic(parameters) {
  const [topic, page] = [parameters.get("topic"), parameters.get("page")];
  const columns = [
    ["#Range", (it) => link("records", { topic, range: it.range }, it.range)],
    ["State", (it) => [badge(MOODS[it.state], it.state), it.stuck && el("p.bad", it.stuck)]],
    ["Primary", (it) => chip(it.primary)],
    ["#Start", (it) => whole(it.start)],
    ["#End", (it) => whole(it.end)],
    ["#Stable", (it) => whole(it.stable)],
    ["Segments and their replicas, oldest first", segments],
  ];
  const lineage = [
    ["Span of key hashes", keys],
    ["Followed by", (it) => it.children.join(", ") || null],
  ];
  const cleaning = [["#Cleaned to", (it) => [whole(it.cleaned_to), it.obstacle && el("p.bad", it.obstacle)]]];
  const transactions = [["Oldest open transaction", (it) => it.oldest_transaction && transaction(it.oldest_transaction)]];
  const columnsOf = ({ elastic, compacted, ranges }) => [
    ...columns.slice(0, 2),
    ...(elastic ? lineage : []),
    ...columns.slice(2, -1),
    ...(ranges.some((it) => it.oldest_transaction) ? transactions : []),
    ...(compacted ? cleaning : []),
    columns.at(-1),
  ];
  let shown = null;
  const acting = (text, act) => button(".quiet", text, () => shown && act(shown));
  const browse = el("a.button", { href: address("records", { topic }) }, "Browse records");
  return {
    tab: "topics",
    head: [el("h1", topic), tools(browse, acting("Alter", alterTopic), acting("Delete", deleteTopic))],
    load: async (signal) => (shown = await api("topic", { topic, page }, signal)),
    draw: (data) => [
      tiles([
        ["Kind", kindOf(data)],
        ["Ranges", whole(data.active_ranges)],
        ...(data.elastic ? [["Sealed ranges", whole(data.paging.total - data.active_ranges)]] : []),
        ["Replicas", data.replicas],
        ["Size of one copy", size(data.bytes)],
      ]),
      card("Settings", el("dl", Object.entries(data.settings).map(([key, value]) => el("div", el("dt", key), el("dd", value))))),
      card("Held by each node", el("dl", data.node_bytes.map(([node, bytes]) => el("div", el("dt", `node ${node}`), el("dd", size(bytes)))))),
      card("Ranges by primary", legend(data), map(data)),
      card(
        null,
        table(columnsOf(data), data.ranges, "It has been deleted.", (it) => it.range),
        pager("topic", { topic }, data.paging),
      ),
    ],
  };
}

/** The part of the key hash that a range of an elastic topic takes. */
function keys({ span: [first, last] }) {
  const bar = meter(last - first + 1, 2 ** 32);
  Object.assign(bar.firstChild.style, { marginLeft: `${(100 * first) / 2 ** 32}%`, minWidth: "2px" });
  const text = [first, last].map((hash) => hash.toString(16).padStart(8, "0")).join("-");
  return el("span.keys", el("code", text), bar);
}

/** The id is missing if the user may not describe it. */
function transaction({ id, age_ms }) {
  return [id != null && el("code", visible(id)), el("span.faint", ` open for ${duration(age_ms)}`)];
}

function segments(range) {
  const replica = ({ node, sound }) => (sound ? chip(node) : el(sound == null ? "span.chip.faint" : "span.chip.lacking", node ?? "?"));
  const segment = ({ base, end, bytes, records, active, tiered, replicas }) => {
    const title = `Offsets ${whole(base)} to ${whole(end)}, ${active ? "active" : `sealed, ${size(bytes)}, ${counted(records, "record")}`}`;
    const object = tiered && el("span.chip.faint", { title: "In the object store" }, "tiered");
    const box = el(active ? "span.segment.active" : "span.segment", { title }, replicas.map(replica), object);
    box.style.flexGrow = Math.max(1, records ?? end - base);
    return box;
  };
  const older = range.older_segments > 0 && el("span.faint", `${whole(range.older_segments)} older`);
  return el("div.segments", older, range.segments.map(segment));
}

/** The class that colours a range: trouble if it has any, else its primary. */
function colourAt({ states, primaries }, index) {
  return { d: "bad", u: "warn", s: "faint", n: "faint" }[states[index]] ?? colourOf(primaries[index]);
}

function legend({ states, primaries }) {
  const counts = new Map();
  for (const node of primaries.filter((it) => it != null)) counts.set(node, (counts.get(node) ?? 0) + 1);
  const key = (colour, name, count) => count > 0 && el("span", el(`i.${colour}`), `${name}: `, el("b", whole(count)));
  const state = (colour, name) => key(colour, name, states.split(name[0]).length - 1);
  const nodes = [...counts].sort(([a], [b]) => a - b).map(([node, count]) => key(colourOf(node), `node ${node}`, count));
  const others = [state("warn", "under-replicated"), state("bad", "down"), state("faint", "sealed"), state("faint", "not known")];
  return el("p.legend", nodes, others);
}

/** A cell for every range, on a canvas because there may be 50,000. A click turns to the range's page. */
function map(data) {
  const [count, width] = [data.states.length, document.getElementById("body").clientWidth - 34];
  const cell = Math.max(4, Math.min(28, Math.floor(Math.sqrt((width * 240) / count))));
  const across = Math.max(1, Math.floor(width / cell));
  const height = cell * Math.ceil(count / across);
  const canvas = el("canvas", { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas, { role: "img", ariaLabel: counted(count, "range") }).style.width = `${width}px`;

  const [pen, theme] = [canvas.getContext("2d"), getComputedStyle(document.documentElement)];
  const [side, colours] = [cell - Math.ceil(cell / 10), {}];
  pen.scale(devicePixelRatio, devicePixelRatio);
  for (let index = 0; index < count; index++) {
    const colour = colourAt(data, index);
    pen.fillStyle = colours[colour] ??= theme.getPropertyValue(`--${colour}`);
    const isListed = Math.floor(index / data.paging.size) === data.paging.page;
    pen.globalAlpha = isListed || "du".includes(data.states[index]) ? 1 : 0.55;
    pen.fillRect((index % across) * cell, Math.floor(index / across) * cell, side, side);
  }
  const at = (event) => Math.floor(event.offsetY / cell) * across + Math.floor(event.offsetX / cell);
  canvas.onmousemove = (event) => (event.target.title = at(event) < count ? `Range ${data.numbers?.[at(event)] ?? at(event)}` : "");
  canvas.onclick = (event) => {
    location.hash = address("topic", { topic: data.name, page: Math.floor(at(event) / data.paging.size) });
  };
  return canvas;
}
