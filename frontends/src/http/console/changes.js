// What an operator can change. The node decides who may, and its refusal is shown in the dialog.

import { change, dialog, line, lines, mistake, post, tick } from "./dialog.js";
import { address, el, link, query, table, visible, whole } from "./parts.js";

const SETTINGS = "Settings, one KEY=VALUE a line";

const goTo = (page, parameters = {}) => void (location.hash = address(page, parameters));
const typedLines = (text) => text.split("\n").filter((it) => it.trim());

export function createTopic() {
  const fields = [
    line("topic", "Name", { required: true }),
    line("ranges", "Ranges", { placeholder: "the default" }),
    line("replicas", "Replicas", { placeholder: "the default" }),
    lines("settings", SETTINGS, { placeholder: "retention.ms=7d" }),
    tick("elastic", "Let its ranges split and merge to follow its load"),
  ];
  const act = (typed) => change("topic/create", typed).then(() => goTo("topic", { topic: typed.topic.trim() }));
  dialog("Create a topic", fields, { verb: "Create", act });
}

export function alterTopic({ name, topic_id, elastic, active_ranges, replicas, overrides }) {
  const given = Object.entries(overrides ?? {}).map(([key, value]) => `${key}=${value}`);
  const fields = [
    !elastic && line("ranges", "Ranges. Adding some sends keys to other ranges than before", { value: active_ranges }),
    line("replicas", "Replicas", { value: replicas }),
    lines("settings", `${SETTINGS}. Take one out to bring back its default`, { value: given.join("\n") }),
  ];
  // Only what was changed here is sent, so that another operator's change is not undone.
  const act = async (typed) => {
    const keyOf = (setting) => setting.split("=")[0].trim();
    const kept = typedLines(typed.settings);
    const removed = given.map(keyOf).filter((key) => !kept.some((it) => keyOf(it) === key));
    const settings = [...kept.filter((it) => !given.includes(it)), ...removed.map((key) => `${key}=`)].join("\n");
    const ifNew = (text, was) => (text === String(was) ? null : text);
    const counts = { ranges: ifNew(typed.ranges, active_ranges), replicas: ifNew(typed.replicas, replicas) };
    await change("topic/alter", { topic: name, topic_id, ...counts, settings });
  };
  dialog(`Alter topic ${name}`, fields, { verb: "Save", act });
}

export function deleteTopic({ name, topic_id }) {
  const act = async (typed) => {
    if (typed.name.trim() !== name) throw mistake("that is not this topic's name");
    await change("topic/delete", { topic: name, topic_id });
    goTo("topics");
  };
  const fields = [el("p", "Its records are deleted for good."), line("name", "Type its name to go ahead")];
  dialog(`Delete topic ${name}`, fields, { verb: "Delete", isDangerous: true, act });
}

function stored(verb, { topic, range, offset }) {
  const place = link("record", { topic, range, offset }, `offset ${whole(offset)} of range ${range}`);
  place.onclick = () => place.closest("dialog").close();
  return { shown: el("p.good", `${verb} in topic ${topic}, at `, place, ".") };
}

export function produce(topic) {
  const fields = [
    line("key", "Key", { placeholder: "none" }),
    lines("value", "Value"),
    lines("headers", "Headers, one NAME=VALUE a line", { rows: 2 }),
    line("range", "Range", { placeholder: "chosen by the key" }),
  ];
  const header = (text) => {
    if (!text.includes("=")) throw mistake("write each header as NAME=VALUE");
    return text.split(/=(.*)/s, 2);
  };
  // Another click after an answer was lost sends the same key, and so stores nothing twice.
  let last = {};
  const act = async ({ key, value, headers, range }) => {
    const body = JSON.stringify({ key: key || null, value, headers: typedLines(headers).map(header) });
    const url = `api/topics/${encodeURIComponent(topic)}/records?${query({ range })}`;
    if (last.sent !== url + body) last = { sent: url + body, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    const { positions } = await post(url, body, { "Idempotency-Key": last.key });
    last = {};
    return stored("Stored", { topic, ...positions[0] });
  };
  dialog(`Produce to ${topic}`, fields, { verb: "Produce", act });
}

export function resendLetter(topic, { range, offset, letter_of }) {
  const act = async () => {
    const sent = await change("letter/resend", { topic, range, offset });
    return stored(sent.duplicate ? "It had been sent before, and is" : "Stored", sent);
  };
  const what = `It goes to the end of topic ${letter_of}, where every group will read it. The letter stays here.`;
  dialog("Send this letter again", [el("p", what)], { verb: "Send", act });
}

export function resetGroup(group, topic) {
  const fields = [
    line("topic", "Topic", { value: topic ?? "", required: true }),
    line("to", "To start, end, an offset, or a time like 2026-01-31T09:00:00Z or 15m (ago)", { required: true }),
    line("range", "Range", { placeholder: "all" }),
  ];
  const effect = ({ before, after }) => {
    if (before == null) return null;
    return after === before ? "stays" : after < before ? `reads ${whole(before - after)} again` : `skips ${whole(after - before)}`;
  };
  const columns = [["#Range", (it) => it.range], ["#Before", (it) => whole(it.before)], ["#After", (it) => whole(it.after)], ["Effect", effect]];
  const moves = async (form) => table(columns, (await change("group/reset", { group, ...form })).ranges, "No ranges.", (it) => it.range);
  const reset = async (typed) => ({ shown: [el("p.good", "The group has been reset."), await moves(typed)] });
  const preview = async (typed) => {
    const moving = el("p.faint", "The end, and a time ago, move on until you reset.");
    return { shown: [await moves({ ...typed, dry_run: true }), moving], verb: "Reset", act: reset };
  };
  dialog(`Reset group ${visible(group)}`, fields, { verb: "Preview", act: preview });
}

export function deleteGroup(group) {
  const act = () => change("group/delete", { group }).then(() => goTo("groups"));
  dialog(`Delete group ${visible(group)}`, [el("p", "Its positions are lost.")], { verb: "Delete", isDangerous: true, act });
}

/** The number keeps a later transaction of the same producer from being aborted in its place. */
export function abortTransaction({ id, number }) {
  const act = async () => void (await change("transaction/abort", { id, number }));
  const what = el("p", "Its records are discarded, and its producer is told so.");
  dialog(`Abort the transaction of ${visible(id)}`, [what], { verb: "Abort", isDangerous: true, act });
}
