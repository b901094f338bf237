// The cluster's nodes, and what this one has been doing.

import { api, badge, brief, card, chip, duration, el, meter, size, table, tiles, time, visible, whole } from "./parts.js";
import { plot } from "./plot.js";

const MOODS = { alive: "good", dead: "bad", "in reach": "plain", "no answer": "bad" };
/** Lags are sampled less often than the rest. */
const LAG_CURRENT_MS = 60_000;

export function overview() {
  return {
    tab: "overview",
    head: [],
    load: (signal) => Promise.all([api("cluster", {}, signal), api("history", {}, signal)]),
    draw: ([cluster, history]) => [summary(cluster, history.samples.at(-1)), plots(cluster, history), nodes(cluster)],
  };
}

function summary(cluster, latest) {
  const { nodes, leader, under_replicated } = cluster;
  const up = nodes.filter((node) => MOODS[node.state] !== "bad").length;
  return tiles([
    [leader == null ? "Nodes in reach" : "Nodes alive", `${up} of ${nodes.length}`, up < nodes.length ? "bad" : "plain"],
    ["Under-replicated", under_replicated == null ? "unknown" : whole(under_replicated), under_replicated === 0 ? "plain" : "warn"],
    ["Ranges, with internal ones", whole(nodes.reduce((sum, node) => sum + node.primaries, 0))],
    ["Records stored here", `${brief(latest?.stored_records)}/s`],
    ["Produce here, p99", time(latest?.produce_p99)],
  ]);
}

function plots({ node }, { samples, lags }) {
  const period = [samples[0]?.at_ms ?? 0, samples.at(-1)?.at_ms ?? 0];
  const line = ([name, field]) => [name, samples.map((it) => [it.at_ms, it[field]])];
  const of = (title, format, ...series) => plot(`${title} · node ${node}`, period, format, series.map(line));
  const lag = ({ group, topic, points }) => [`${visible(group)} in ${topic}`, points];
  return el(
    "div.plots",
    of("Records per second", brief, ["produced", "produced_records"], ["stored", "stored_records"]),
    of("Bytes per second", size, ["produced", "produced_bytes"], ["read", "fetched_bytes"]),
    plot("Lag in records · the groups that lagged most", period, brief, lags.map(lag), LAG_CURRENT_MS),
    of("Produce latency", time, ["median", "produce_p50"], ["p99", "produce_p99"]),
    of("Reconcile pass", time, ["mean", "reconcile_pass"]),
    of("Reconcile cycle", time, ["mean", "reconcile_cycle"]),
  );
}

const wrongClock = (skew) => badge("warn", `clock ${duration(Math.abs(skew))} ${skew < 0 ? "behind" : "ahead"}`);

function nodes(cluster) {
  const most = Math.max(...cluster.nodes.map((node) => node.primaries));
  const state = (node) => [
    badge(MOODS[node.state], node.state),
    node.leaving && badge("warn", "leaving"),
    node.disk_full && badge("bad", "disk full"),
    node.clock_skew_ms != null && wrongClock(node.clock_skew_ms),
  ];
  const columns = [
    ["Node", (node) => chip(node.id)],
    ["State", state],
    ["Role", (node) => (node.id === cluster.leader ? "leader" : node.voter ? "voter" : "learner")],
    ["Address", (node) => el("code", node.address)],
    ["Rack", (node) => node.rack && visible(node.rack)],
    ["Version", (node) => node.version],
    ["#Reads format", (node) => node.max_format_level],
    ["#Primaries", (node) => [whole(node.primaries), meter(node.primaries, most)]],
    ["#Segments", (node) => whole(node.segments)],
    ["#Used", (node) => size(node.used_bytes)],
    ["#Free disk", (node) => size(node.free_bytes)],
  ];
  const title = cluster.cluster_id ? `Nodes of cluster ${cluster.cluster_id}, at format level ${cluster.format_level}` : "Nodes";
  return card(title, table(columns, cluster.nodes, "This node has not yet founded or joined a cluster.", (node) => node.id));
}
