// Mirrors, each with the topics that are worst off.

import { api, badge, card, counted, el, link, note, sentence, table, visible, whole } from "./parts.js";

const MOODS = { running: "good", failed: "bad", stopped: "warn" };

const COLUMNS = [
  ["Topic", (it) => [link("topic", { topic: it.name }, it.name), it.error && el("p.bad", visible(it.error))]],
  ["#Partitions", (it) => whole(it.partitions)],
  ["#Lag", (it) => whole(it.lag)],
];

function mirror({ name, state, from, lag, problems, topics, more_topics }) {
  return card(
    null,
    el("h1", name, badge(MOODS[state] ?? "plain", state)),
    el("p.status", `From ${visible(from.join(", "))}. Lag ${lag == null ? "unknown" : whole(lag)}.`),
    problems.map((problem) => note("warn", sentence(visible(problem)))),
    table(COLUMNS, topics, "It has no topics yet.", (it) => it.name),
    note("faint", more_topics > 0 && `This leaves out ${counted(more_topics, "topic")}.`),
  );
}

export function mirrors() {
  const none = () => card(null, el("p.empty", "No mirrors. Try: rangelog mirror start old --from kafka1:9092"));
  return {
    tab: "mirrors",
    head: [el("h1", "Mirrors")],
    every: 5000,
    load: (signal) => api("mirrors", {}, signal),
    draw: ({ mirrors }) => (mirrors.length ? mirrors.map(mirror) : [none()]),
  };
}
