// Shows the page that the address names, and keeps it fresh. Whatever is not fresh is marked, or taken away.
//
// A page is a function from the address's parameters to { tab, head, load, draw, every }. `head` is built once, so that
// typing in it is not disturbed. `draw` turns what `load` fetched into the rest, every `every` milliseconds.

import { group, groups } from "./groups.js";
import { mirrors } from "./mirrors.js";
import { overview } from "./overview.js";
import { api, badge, counted, duration, el, sentence } from "./parts.js";
import { patch } from "./patch.js";
import { record } from "./record.js";
import { records } from "./records.js";
import { letters, topic, topics } from "./topics.js";
import { transactions } from "./transactions.js";

/** A page that has not been refreshed for this long is marked, though its request may yet be answered. */
const STALE_MS = 6000;
/** The node answers for its health without waiting for anything, so it gets little time. */
const HEALTH_TIMEOUT_MS = 3000;
const PAGES = new Map(Object.entries({ overview, topics, topic, records, record, groups, group, letters, transactions, mirrors }));
const [standing, head, problems, body] = ["standing", "head", "problems", "body"].map((id) => document.getElementById(id));

/** The page that is open: when it was last drawn, and why it has not been since. */
let visit = { controller: new AbortController() };
/** The node's last word on the cluster, or why there is none. */
let health = {};
/** Asking again would only fill the audit log with failed logins. */
let isLoggedOut = false;

/** Runs `step` until `signal` aborts, never two at once, and not while nobody is looking. */
async function repeat(signal, every, step) {
  while (!signal.aborted && !isLoggedOut) {
    await step();
    do await new Promise((resolve) => setTimeout(resolve, every));
    while (document.hidden && !signal.aborted);
  }
}

/** Nothing may move between the press and the release of a click. */
const isPressed = () => body.matches(":active");

function open() {
  visit.controller.abort();
  document.querySelector("dialog")?.close();
  const mine = (visit = { controller: new AbortController(), drawnAt: null, error: null });
  const { signal } = mine.controller;
  const [name, query] = location.hash.slice(1).split(/\?(.*)/s);
  const page = (PAGES.get(name) ?? overview)(new URLSearchParams(query));
  for (const tab of document.querySelectorAll("nav a")) tab.classList.toggle("current", tab.hash === `#${page.tab}`);
  head.replaceChildren(...page.head);
  body.replaceChildren(el("p.empty", "Loading…"));
  report();

  repeat(signal, page.every ?? 2000, async () => {
    try {
      const data = await page.load(signal);
      if (signal.aborted || isPressed()) return;
      patch(body, page.draw(data).filter(Boolean));
      Object.assign(mine, { drawnAt: Date.now(), error: null });
    } catch (error) {
      if (signal.aborted) return;
      isLoggedOut ||= error.status === 401;
      mine.error = error;
      // The node has said that this is gone, or is not for this user. After any other failure it may still be so.
      if (error.status >= 400 && error.status < 500) mine.drawnAt = null;
      if (mine.drawnAt === null) body.replaceChildren();
    }
    report();
  });
}

function verdict({ nodes, leader, unready, under_replicated }) {
  const dead = nodes.filter((node) => node.state === "dead").length;
  if (leader == null) return badge("bad", hasMajority(nodes) ? "No leader" : "No majority");
  if (unready) return badge("bad", `Not ready: ${unready}`);
  if (dead) return badge("bad", `${counted(dead, "node")} down`);
  if (nodes.some((node) => node.disk_full)) return badge("bad", "A disk is full");
  if (under_replicated) return badge("warn", "Under-replicated");
  if (nodes.some((node) => node.clock_skew_ms != null)) return badge("warn", "A clock is wrong");
  return badge("good", "Healthy");
}

function hasMajority(nodes) {
  const voters = nodes.filter((node) => node.voter);
  return 2 * voters.filter((node) => node.state === "no answer").length < Math.max(1, voters.length);
}

/** Says what is wrong, in the header and above the page. */
function report() {
  const { cluster, error } = health;
  if (isPressed()) return;
  if (isLoggedOut) {
    patch(standing, [badge("bad", "Logged out")]);
    const again = el("button", { onclick: () => location.reload() }, "Log in again");
    patch(problems, [el("p", "Your login no longer works: its password has changed, or its user is gone. ", again)]);
    body.replaceChildren();
    return;
  }
  if (error) patch(standing, [badge("bad", error.message)]);
  if (cluster) patch(standing, [el("span.faint", `node ${cluster.node} · v${cluster.version}`), verdict(cluster)]);

  const age = Date.now() - visit.drawnAt;
  const isStale = visit.drawnAt !== null && (visit.error !== null || age > (error ? HEALTH_TIMEOUT_MS : STALE_MS));
  const reason = sentence((visit.error ?? error)?.message ?? "");
  const notKnown =
    "Without a leader it cannot know which nodes are alive, which copies are sound or what has changed elsewhere. " +
    "It shows what it last knew.";
  const lines = [
    isStale ? `Not current: this is from ${duration(age)} ago. ${reason}` : visit.error && reason,
    cluster && cluster.leader == null && `${sentence(cluster.unready ?? "")} ${notKnown}`,
  ];
  body.classList.toggle("stale", isStale);
  patch(problems, lines.filter(Boolean).map((line) => el("p", line)));
}

addEventListener("hashchange", open);
open();
setInterval(report, 1000);
repeat(new AbortController().signal, 1000, async () => {
  try {
    health = { cluster: await api("cluster", {}, undefined, HEALTH_TIMEOUT_MS) };
  } catch (error) {
    isLoggedOut ||= error.status === 401;
    health = { error };
  }
  report();
});
