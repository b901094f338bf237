// Shows the page that the address names, and keeps it fresh.
//
// A page is a function from the address's parameters to { tab, head, load, draw, every }. `head` is built once, so that
// typing in it is not disturbed. `draw` turns what `load` fetched into the rest, every `every` milliseconds or once.

import { group, groups } from "./groups.js";
import { overview } from "./overview.js";
import { api, badge, counted, el } from "./parts.js";
import { records } from "./records.js";
import { topic, topics } from "./topics.js";

const PAGES = new Map(Object.entries({ overview, topics, topic, records, groups, group }));
const [standing, head, problem, body] = ["standing", "head", "problem", "body"].map((id) => document.getElementById(id));
let visit = new AbortController();

/** Runs `step` until `signal` aborts, never two at once, and not while nobody is looking. */
async function repeat(signal, every, step) {
  do {
    await step();
    do await new Promise((resolve) => setTimeout(resolve, every));
    while (document.hidden && !signal.aborted);
  } while (every && !signal.aborted);
}

function open() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [name, query] = location.hash.slice(1).split(/\?(.*)/s);
  const page = (PAGES.get(name) ?? overview)(new URLSearchParams(query));
  for (const tab of document.querySelectorAll("nav a")) tab.classList.toggle("current", tab.hash === `#${page.tab}`);
  head.replaceChildren(...page.head);
  body.replaceChildren(el("p.empty", "Loading…"));
  problem.hidden = true;

  let drawn = null;
  repeat(signal, page.every ?? 2000, async () => {
    try {
      const data = await page.load(signal);
      const text = JSON.stringify([data, innerWidth]);
      // Drawing would take away a selection that the user is about to copy.
      const isSelecting = !getSelection().isCollapsed && body.contains(getSelection().anchorNode);
      if (signal.aborted) return;
      problem.hidden = true;
      if (text === drawn || isSelecting) return;
      body.replaceChildren(...page.draw(data));
      drawn = text;
    } catch (error) {
      if (signal.aborted) return;
      if (drawn === null) body.replaceChildren();
      problem.textContent = error.message;
      problem.hidden = false;
    }
  });
}

function health(cluster) {
  const dead = cluster.nodes.filter((node) => !node.alive).length;
  if (cluster.unready) return badge("bad", `Not ready: ${cluster.unready}`);
  if (dead) return badge("bad", `${counted(dead, "node")} down`);
  return cluster.under_replicated ? badge("warn", "Under-replicated") : badge("good", "Healthy");
}

repeat(new AbortController().signal, 2000, async () => {
  try {
    const cluster = await api("cluster");
    standing.replaceChildren(el("span.faint", `node ${cluster.node} · v${cluster.version}`), health(cluster));
  } catch (error) {
    standing.replaceChildren(badge("bad", error.message));
  }
});
addEventListener("hashchange", open);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", open);
open();
