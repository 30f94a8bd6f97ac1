// A window over the page, for a question or a form.

import { complain, refresh } from "./api.js";
import { el } from "./dom.js";

/**
 * Each choice is `{label, run, danger, meanwhile}`, and Enter takes the first. The window closes when `run` has ended,
 * unless that gives a text to show, or throws.
 */
export function ask(title, content, ...choices) {
  const outcome = el("p.note", { role: "alert", hidden: true });
  const close = el("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const buttons = choices.map(({ label, danger }, index) =>
    el(danger ? "button.danger" : index ? "button" : "button.primary", {}, label),
  );
  const footer = el("footer", {}, outcome, el("div.actions", {}, buttons, close));
  const form = el("form", {}, el("h2", {}, title), el("div.stack", {}, content), footer);
  const dialog = el("dialog.card", { "aria-label": title }, form);
  close.autofocus = !choices[0] || choices[0].danger;

  function show(tone, text) {
    Object.assign(outcome, { hidden: !text, className: `note ${tone}`, textContent: text ?? "" });
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!choices.length) return;
    const choice = choices[Math.max(0, buttons.indexOf(event.submitter))];
    buttons.forEach((button) => (button.disabled = true));
    show("", choice.meanwhile);
    try {
      const said = await choice.run();
      if (typeof said === "string") show("good", said);
      else dialog.close();
    } catch (error) {
      show("bad", error.message);
      if (!dialog.open) complain(error.message);
    }
    buttons.forEach((button) => (button.disabled = false));
    refresh();
  };
  form.oninput = () => outcome.classList.contains("good") && show("");
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
