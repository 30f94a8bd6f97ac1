// The Models page: all that is on this machine, and what can be done with each.

import { call, get, modelPath } from "./api.js";
import { ask } from "./dialog.js";
import { $, badge, el, render } from "./dom.js";
import { showTasks } from "./downloads.js";
import { bytes, count } from "./format.js";
import { editSettings, showWaiting } from "./model-settings.js";
import { stateBadges, waitingNote } from "./model-state.js";
import { showProfiles } from "./profiles.js";

const LISTED_FOR_MS = 30_000;
const KINDS = { model: "chat model", embedding: "embedding model", reranker: "reranker" };
const search = $("#library-search");
let library = [];
let served = [];
let listed = { when: 0 };

export async function update() {
  const [{ tasks }, { models }, { profiles }] = await Promise.all([get("tasks"), get("models"), get("profiles")]);
  showTasks(tasks);
  showProfiles(profiles);
  showWaiting((served = models));
  // Listing reads every checkpoint's header, so it is done only when something may have changed.
  const signs = JSON.stringify([
    tasks.map((task) => task.state),
    models.map((model) => [model.names, model.max_context, model.memory.drafters]),
  ]);
  if (signs !== listed.signs || Date.now() - listed.when > LISTED_FOR_MS) {
    library = (await get("library")).models;
    listed = { signs, when: Date.now() };
  }
  draw();
}

function remove({ name, not_removable, size_bytes, path }) {
  if (not_removable) return ask(`${name} cannot be removed here`, el("p", {}, `The reason: ${not_removable}.`));
  const what = size_bytes ? `Its files (${bytes(size_bytes)})` : "Its files";
  const effects = [
    el("p", {}, `${what} will be deleted from the disk, also for other programs that use them. This cannot be undone.`),
    el("p.muted", {}, path),
  ];
  async function run() {
    const { freed_bytes, notes } = await call(modelPath(name), { method: "DELETE" });
    listed.when = 0;
    ask(`${name} was removed`, [`That freed ${bytes(freed_bytes)}.`, ...notes].map((text) => el("p", {}, text)));
  }
  const meanwhile = "Removing it, once its running requests have finished…";
  ask(`Remove ${name}?`, effects, { label: "Remove", danger: true, run, meanwhile });
}

function quantise({ name, bits: now }) {
  const bits = el("input", { type: "number", min: 2, max: 16, step: "any", value: 4.9, required: true });
  const minutes = el("input", { type: "number", min: 0.01, step: "any", placeholder: "default" });
  const explanation =
    "Quantising makes a copy that stores each weight in fewer bits, so it needs less memory and runs faster. " +
    `Fewer bits give worse answers${now ? `; the original has ${now}` : ""}. The original stays.`;
  const fields = el("div.fields", {}, el("label", {}, "Bits for each weight", bits), el("label", {}, "Minutes to spend", minutes));
  async function run() {
    await call("quantize", { body: { model: name, bits: Number(bits.value), minutes: Number(minutes.value) || null } });
    setTimeout(() => scrollTo(0, 0)); // to its progress, once the closing window has given the focus back
  }
  ask(`Make a smaller copy of ${name}`, [el("p", {}, explanation), fields], { label: "Start", run });
}

function row(model) {
  const status = model.served && served.find(({ id }) => id === model.name);
  const button = (label, open) => el("button", { onclick: () => open(model) }, label);
  const names = model.other_names.filter((name) => !name.endsWith(":no-think"));
  const about = [
    KINDS[model.kind] ?? (model.kind && `${model.kind} drafter`),
    model.size_bytes && bytes(model.size_bytes),
    model.bits && `${model.bits} bits`,
    model.context && `context of ${count(model.context)} tokens`,
    model.drafters.length && `drafters: ${model.drafters.join(", ")}`,
    names.length && `also called ${names.join(", ")}`,
  ];
  const state = status && model.state !== "too large" ? stateBadges(status) : badge(model.state);
  return el(
    "article.row",
    { "data-key": model.name },
    el(
      "div",
      {},
      el("header", {}, el("h2", { title: model.path }, model.name), state),
      el("p.muted", {}, about.filter(Boolean).join(" · ")),
      model.problem ? el("p.note.bad", {}, model.problem) : null,
      status ? waitingNote(status) : null,
    ),
    el(
      "div.actions",
      {},
      model.quantizable && button("Make smaller", quantise),
      model.served && button("Settings", ({ name }) => editSettings(name)),
      button("Remove", remove),
    ),
  );
}

function draw() {
  const words = search.value.trim().toLowerCase();
  const found = library.filter((model) => [model.name, ...model.other_names].join("\n").toLowerCase().includes(words));
  const none = library.length ? "No model has such a name." : "None yet. Download one above.";
  render($("#library"), found.length ? found.map(row) : [el("p.muted", {}, none)]);
}

search.oninput = draw;
