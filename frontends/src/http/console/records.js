// The record browser: a live tail, newest first, a page of one range from an offset on or up to one, or a search.

import { produce } from "./changes.js";
import { listing } from "./listing.js";
import { api, badge, button, card, counted, el, form, link, note, tools, whole } from "./parts.js";

const TAIL_ROWS = 50;
const SEARCH_ROWS = 50;

/** The node sends only what is new, and that goes on top, whatever its timestamp. */
function tail(topic, range) {
  let held = null;
  const load = async (signal) => {
    const news = await api("records", { topic, range, since: held?.cursor }, signal);
    const earlier = held?.topic_id === news.topic_id ? held : { records: [], passed_over: 0 };
    const starts = new Map(news.ranges.map((it) => [it.range, it.start]));
    const kept = earlier.records.filter((it) => it.offset >= starts.get(it.range));
    const records = [...news.records, ...kept].slice(0, TAIL_ROWS);
    return (held = { ...news, records, passed_over: earlier.passed_over + news.passed_over });
  };
  const draw = ({ records, ranges, passed_over, ranges_left_out }) => {
    const down = ranges.filter((it) => it.trouble);
    const stored = ranges.reduce((sum, it) => sum + it.records, 0);
    const earlier = ({ range, start, end, records: kept }) => {
      const before = records.findLast((it) => it.range === range)?.offset ?? end;
      const hasMore = before > start && kept > records.filter((it) => it.range === range).length;
      return hasMore && link("records", { topic, range, before }, ranges.length > 1 ? `range ${range}` : "Earlier");
    };
    const ways = ranges.map(earlier).filter(Boolean);
    const live = down.length < ranges.length && el("span.live", down.length ? badge("warn", "partly live") : badge("good", "live"));
    return [
      card(
        null,
        el("p.status", live, stored > records.length && `${whole(records.length)} of ${counted(stored, "record")}, the newest first.`),
        down.map((it) => note("bad", `The newest records of range ${it.range} cannot be shown: ${it.trouble}.`)),
        note("faint", ranges.some((it) => it.is_held) && "Later records wait for an open transaction."),
        note("faint", ranges_left_out > 0 && `This leaves out ${counted(ranges_left_out, "range")}. Name a range to see it.`),
        note("faint", passed_over > 0 && `${counted(passed_over, "record")} came too fast to be shown. Click an offset to read on from it.`),
        listing(topic, records, down.length ? "No records can be shown." : "No records here yet."),
        ways.length > 0 && el("p.pager", ranges.length > 1 && el("span.faint", "Earlier records of"), ways),
      ),
    ];
  };
  return { every: 1000, load, draw };
}

function page(topic, range, edge) {
  let held = null;
  // Records do not change and may be large, so they are fetched again only if the page may have gained or lost some.
  const load = async (signal) => {
    if (held) {
      const { topic_id, start, end, is_down } = await api("records", { topic, range, ...edge, rows: 0 }, signal);
      const isSame = topic_id === held.topic_id && start <= held.first && (held.next < held.end || end === held.end);
      if (isSame) return (held = { ...held, start, end, is_down });
    }
    return (held = await api("records", { topic, range, ...edge }, signal));
  };
  const step = (text, isPossible, to) => (isPossible ? link("records", { topic, range, ...to }, text) : el("span.faint", text));
  const draw = ({ records, start, end, first, next, is_cut_short, is_down }) => [
    card(
      null,
      note("bad", is_down && "This range is down, and may have later records."),
      note("faint", is_cut_short && "These records are large, so this page has fewer than usual."),
      listing(topic, records, "No records here yet."),
      el(
        "p.pager",
        step("Oldest", first > start, { offset: start }),
        step("Earlier", first > start, { before: first }),
        step("Later", next < end, { offset: next }),
        step("Live tail", true, {}),
      ),
    ),
  ];
  return { load, draw };
}

/** The node searches a little for each request, so the search goes on only while its page is open. */
function search(topic, asked) {
  let held = { records: [], searched: 0, at_end: false };
  let wanted = SEARCH_ROWS;
  let refusal = null;
  const noted = (error) => {
    if (error.status === 400) refusal = error;
    throw error;
  };
  const isBusy = () => !held.at_end && held.records.length < wanted;
  const load = async (signal) => {
    if (refusal) throw refusal;
    if (!isBusy()) return held;
    const onwards = held.cursor && { from: held.cursor, offset: null };
    const found = await api("search", { topic, ...asked, ...onwards }, signal).catch(noted);
    return (held = { ...found, records: [...held.records, ...found.records], searched: held.searched + found.searched });
  };
  const draw = ({ records, searched, at_end, is_held }) => [
    card(
      null,
      el("p.status", isBusy() && badge("plain", "searching"), `Found ${whole(records.length)} in ${counted(searched, "record")}`, at_end && !is_held ? ", which is all." : " so far."),
      note("faint", is_held && "Later records wait for an open transaction."),
      listing(topic, records, at_end ? "No record matches." : "None yet."),
      !at_end && !isBusy() && el("p.pager", button(".quiet", "Find more", () => (wanted = records.length + SEARCH_ROWS))),
    ),
  ];
  return { every: 200, load, draw };
}

export function records(parameters) {
  const names = ["topic", "range", "offset", "before", "from", "key", "text"];
  const [topic, range, offset, before, from, key, text] = names.map((name) => parameters.get(name));
  const fields = [
    ["range", "Any range", range],
    ["offset", "From offset", offset],
    ["from", "From time", from],
    ["key", "Key is", key],
    ["text", "Contains text", text],
  ];
  const browse = () => (offset || before ? page(topic, range, { offset, before }) : tail(topic, range));
  return {
    tab: "topics",
    head: [
      el("h1", link("topic", { topic }, topic)),
      tools(form("records", { topic }, "Show", fields), button(".quiet", "Produce", () => produce(topic))),
    ],
    ...(from || key || text ? search(topic, { range, offset, from, key, text }) : browse()),
  };
}
