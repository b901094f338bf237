// Transactional ids, those with the oldest open transactions first.

import { abortTransaction } from "./changes.js";
import { api, badge, button, card, duration, el, form, pager, table, visible } from "./parts.js";

export function transactions(parameters) {
  const [filter, page] = [parameters.get("filter"), parameters.get("page")];
  const columns = [
    ["Transactional id", (it) => el("code", visible(it.id))],
    ["State", (it) => badge(it.state === "open" ? "warn" : "plain", it.state)],
    ["#Open for", (it) => duration(it.age_ms)],
    ["#Timeout", (it) => duration(it.timeout_ms)],
    ["", (it) => el("span.actions", it.state === "open" && button(".quiet", "Abort", () => abortTransaction(it)))],
  ];
  const ifEmpty = filter ? "No transactional id has such a name." : "No producer uses transactions.";
  return {
    tab: "transactions",
    head: [el("h1", "Transactions"), form("transactions", {}, "Filter", [["filter", "Id contains", filter]])],
    load: (signal) => api("transactions", { filter, page }, signal),
    draw: (data) => [card(null, table(columns, data.transactions, ifEmpty, (it) => it.id), pager("transactions", { filter }, data.paging))],
  };
}
