// The list of groups, and one group. In both, whatever lags most comes first.

import { api, card, el, form, link, meter, pager, table, tiles, visible, whole } from "./parts.js";

function lagColumn(rows) {
  const most = Math.max(0, ...rows.map((row) => row.lag ?? 0));
  return ["#Lag", (row) => [whole(row.lag), meter(row.lag, most)]];
}

export function groups(parameters) {
  const [filter, page] = [parameters.get("filter"), parameters.get("page")];
  const columns = [
    ["Group", (it) => link("group", { group: it.name }, visible(it.name))],
    ["Kind", (it) => it.kind],
    ["Topics", (it) => el("span.list", it.topics.map((topic) => link("topic", { topic }, topic)))],
    ["#Members", (it) => whole(it.members)],
  ];
  const ifEmpty = filter ? "No group has such a name." : "No groups yet. Try: rangelog consume orders --group billing";
  return {
    tab: "groups",
    head: [el("h1", "Groups"), form("groups", {}, "Filter", [["filter", "Name contains", filter]])],
    load: (signal) => api("groups", { filter, page }, signal),
    draw: ({ groups, paging }) => [
      card(null, table([...columns, lagColumn(groups)], groups, ifEmpty), pager("groups", { filter }, paging)),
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
  return {
    tab: "groups",
    head: [el("h1", visible(group))],
    load: (signal) => api("group", { group, page }, signal),
    draw: ({ kind, members, lag, ranges, paging }) => [
      tiles([["Lag", whole(lag)], ["Members", whole(members)], ["Kind", kind]]),
      card(null, table([...columns, lagColumn(ranges)], ranges, "It has no topic."), pager("group", { group }, paging)),
    ],
  };
}
