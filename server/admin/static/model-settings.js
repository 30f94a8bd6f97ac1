// The window that edits one model's settings.

import { call, complain, get, modelPath } from "./api.js";
import { ask } from "./dialog.js";
import { el, render } from "./dom.js";
import { waitingNote } from "./model-state.js";
import { settingsForm } from "./settings-form.js";

let edited = null; // the model's name, and the element that says what waits

export function showWaiting(models) {
  if (!edited?.note.isConnected) return;
  render(edited.note, [waitingNote(models.find((model) => model.id === edited.name))].filter(Boolean));
}

export async function editSettings(name) {
  const path = `${modelPath(name)}/settings`;
  const first = await get(path).catch((error) => complain(error.message));
  if (!first || document.querySelector("dialog")) return;
  const holder = el("div");
  let form;

  function show({ settings, effective, fixed, status }) {
    const expanded = holder.querySelector("details")?.open;
    form = settingsForm(Object.keys(effective), settings, effective, fixed);
    holder.replaceChildren(form.node);
    holder.querySelector("details").open = expanded;
    showWaiting([status]);
  }

  async function save() {
    const body = form.changes();
    if (!Object.keys(body).length) return "Nothing has changed.";
    show(await call(path, { method: "PATCH", body }));
    return "Saved.";
  }

  function reset() {
    const effect = el("p", {}, `Its section is removed from ${first.file}. A model that only this names is no longer served.`);
    const run = () => call(path, { method: "DELETE" });
    ask(`Reset all settings of ${name}?`, effect, { label: "Reset", danger: true, run });
  }

  const where = el("p.muted", {}, `Changes are saved in ${first.file}. Empty a field to go back to its default.`);
  const choices = [{ label: "Save", run: save, meanwhile: "Checking…" }, { label: "Reset all", run: reset }];
  const dialog = ask(`Settings of ${name}`, [where, holder], ...choices);
  edited = { name, note: el("div.pending") };
  dialog.querySelector("footer").prepend(edited.note);
  show(first);
}
