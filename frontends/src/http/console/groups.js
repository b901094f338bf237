// The list of groups, and one group. In both, whatever lags most comes first.

import { deleteGroup, resetGroup } from "./changes.js";
import { api, button, card, counted, duration, el, form, link, meter, note, pager, table, tiles, tools, visible, whole } from "./parts.js";

/** With a doubt, the lag is only the part that is known. */
const lagText = ({ lag, doubt }) => (!doubt ? whole(lag) : lag ? `at least ${whole(lag)}` : "unknown");

function lagColumns(rows) {
  const most = Math.max(0, ...rows.map((row) => row.lag));
  return [
    ["#Lag", (row) => [lagText(row), meter(row.lag, most), row.doubt && el("div.doubt", row.doubt)]],
    ["#Behind", (row) => duration(row.lag_ms)],
  ];
}

function topicsOf({ topics, more_topics }) {
  const more = more_topics > 0 && el("span.faint", `${whole(more_topics)} more`);
  return el("span.list", topics.map((topic) => link("topic", { topic }, topic)), more);
}

export function groups(parameters) {
  const [filter, page] = [parameters.get("filter"), parameters.get("page")];
  const columns = [
    ["Group", (it) => link("group", { group: it.name }, visible(it.name))],
    ["Kind", (it) => it.kind],
    ["Topics", topicsOf],
    ["#Members", (it) => whole(it.members)],
  ];
  const ifEmpty = filter ? "No group has such a name." : "No groups yet. Try: rangelog consume orders --group billing";
  return {
    tab: "groups",
    head: [el("h1", "Groups"), form("groups", {}, "Filter", [["filter", "Name contains", filter]])],
    load: (signal) => api("groups", { filter, page }, signal),
    draw: ({ groups, paging, left_out, is_partial, is_by_lag }) => [
      card(
        null,
        note("bad", is_partial && "Some groups may be missing, because their coordinator does not answer."),
        note("warn", !is_by_lag && "Until every node has been upgraded, pages go by name, and each is sorted by lag."),
        note("faint", left_out > 0 && `This leaves out ${counted(left_out, "group")} after these. Filter by name to see one.`),
        table([...columns, ...lagColumns(groups)], groups, ifEmpty, (it) => it.name),
        pager("groups", { filter }, paging),
      ),
    ],
  };
}

export function group(parameters) {
  const [group, page] = [parameters.get("group") ?? "", parameters.get("page")];
  const next = ({ topic, range, committed }) =>
    committed == null ? null : link("records", { topic, range, offset: committed }, whole(committed));
  const columns = [
    ["Topic", ({ topic }) => link("topic", { topic }, topic)],
    ["#Range", (it) => it.range],
    ["Member", (it) => it.member && el("code", visible(it.member))],
    ["Host", (it) => it.host && el("code", visible(it.host))],
    ["#Committed", next],
    ["#End", (it) => whole(it.end)],
  ];
  let shown = null;
  const reset = button(".quiet", "Reset", () => resetGroup(group, shown?.ranges[0]?.topic));
  return {
    tab: "groups",
    head: [el("h1", visible(group)), tools(reset, button(".quiet", "Delete", () => deleteGroup(group)))],
    load: async (signal) => (shown = await api("group", { group, page }, signal)),
    draw: ({ kind, members, lag, lag_ms, doubt, ranges, paging }) => [
      tiles([
        ["Lag", lagText({ lag, doubt }), doubt ? "warn" : "plain"],
        ["Behind", duration(lag_ms)],
        ["Members", whole(members)],
        ["Kind", kind],
      ]),
      card(
        null,
        note("warn", doubt && `Its lag is not known in full: ${doubt}.`),
        table([...columns, ...lagColumns(ranges)], ranges, "It has no topic to show.", (it) => `${it.topic} ${it.range}`),
        pager("group", { group }, paging),
      ),
    ],
  };
}
