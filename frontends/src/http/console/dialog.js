// Every change is made in a dialog. It lies outside what is redrawn, so nothing that is typed in it is disturbed.

import { button, el, query, request, sentence, tools } from "./parts.js";

/** A change may have to wait for a new leader. */
const TIMEOUT_MS = 40_000;

export const post = (url, body, headers = {}) => request(url, { method: "POST", body, headers }, TIMEOUT_MS);
export const change = (route, form) => post(`api/${route}`, query(form));

const labelled = (label, input) => el("label", el("span.faint", label), input);
export const line = (name, label, more = {}) => labelled(label, el("input", { name, autocomplete: "off", ...more }));
export const lines = (name, label, more = {}) => labelled(label, el("textarea", { name, rows: 5, spellcheck: false, ...more }));
export const tick = (name, label) => el("label.tick", el("input", { name, type: "checkbox", value: "true" }), label);

/**
 * `act` gets what was typed. If it gives nothing, the dialog closes. If it gives `{ shown, verb, act }`, that is shown,
 * and the button goes on to the next step. With no next step, the work is done. Any typing starts over.
 */
export function dialog(title, fields, first) {
  const outcome = el("div.outcome", { role: "status" });
  const go = el(first.isDangerous ? "button.danger" : "button");
  const leave = button(".quiet", "Cancel", () => box.close());
  let step;
  const stand = (next, ...shown) => {
    step = next;
    Object.assign(go, { textContent: next.verb ?? "", hidden: !next.act });
    leave.textContent = next.act ? "Cancel" : "Close";
    outcome.replaceChildren(...shown.flat().filter(Boolean));
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    if (!step.act || inputs.disabled) return;
    const typed = Object.fromEntries([...inputs.elements].map((it) => [it.name, it.type !== "checkbox" || it.checked ? it.value : ""]));
    inputs.disabled = go.disabled = true;
    try {
      const next = await step.act(typed);
      if (next) stand(next, next.shown);
      else box.close();
    } catch (error) {
      const doubt = !error.status && !error.isOwn && " The change may have been made.";
      stand(step, el("p.bad", sentence(error.message), doubt));
    }
    inputs.disabled = go.disabled = false;
  };
  const inputs = el("fieldset", { oninput: () => stand(first) }, fields);
  const box = el("dialog", { onclose: () => box.remove() }, el("form", { onsubmit }, el("h1", title), inputs, outcome, tools(leave, go)));
  stand(first);
  document.body.append(box);
  box.showModal();
}

/** An error in what was typed. Nothing has been sent. */
export const mistake = (message) => Object.assign(new Error(message), { isOwn: true });
