// A served model's state in words, and the choice of a model to talk to.

import { badge, el, render } from "./dom.js";

export const isLoaded = (model) => !["unloaded", "failed"].includes(model.state);

export function stateBadges(model) {
  const waiting = model.pending && model.state === "ready";
  const pinned = model.pinned && isLoaded(model) && model.pending !== "unload";
  return el("span", {}, badge(waiting ? `waiting to ${model.pending}` : model.state), " ", pinned && badge("pinned"));
}

/** What waits for the model's running requests, if anything does. */
export function waitingNote(model) {
  if (!model?.pending) return null;
  const what = model.pending === "unload" ? "It unloads" : "The new settings apply";
  return el("p.note.warn", {}, `${what} once its running requests have finished.`);
}

/** Fills a form's `model` with those that write answers, and offers `thinking` only if the chosen one can. */
export function offerModels(form, all, wanted = form.model.value) {
  const models = all.filter((model) => model.task === "chat");
  const names = models.flatMap((model) => model.names);
  const chosen = names.includes(wanted) ? wanted : (models.find(isLoaded)?.id ?? names[0] ?? "");
  render(form.model, names.map((name) => el("option", { value: name }, name)));
  if (form.model.value !== chosen) form.model.value = chosen;
  form.model.onchange = () => {
    const thinks = models.find((model) => model.names.includes(form.model.value))?.thinks;
    form.thinking.disabled = !thinks;
    form.thinking.title = thinks ? "" : "This model cannot think before it answers";
    if (!thinks) form.thinking.selectedIndex = 0;
  };
  form.model.onchange();
}
