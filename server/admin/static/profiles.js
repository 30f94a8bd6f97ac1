// Profiles: names that stand for a model with settings of their own.

import { call } from "./api.js";
import { ask } from "./dialog.js";
import { $, el, render } from "./dom.js";
import { settingsForm } from "./settings-form.js";

const KEYS = `model system_prompt temperature max_tokens enable_thinking loop_guard top_p top_k min_p presence_penalty
  frequency_penalty repetition_penalty repeat_last_n thinking_budget preserve_thinking chat_template
  chat_template_kwargs priority stop seed sparse_prefill sparse_prefill_keep sparse_prefill_threshold`.split(/\s+/);
const pathOf = (name) => `profiles/${encodeURIComponent(name)}`;
let known = {};

function edit(name, values = {}) {
  const form = settingsForm([...new Set([...KEYS, ...Object.keys(values)])], values);
  const input = el("input", { required: true, pattern: ".*[^\\s.].*", spellcheck: "false" });
  const naming = !name && el("div.fields", {}, el("label", {}, "Name", input));
  async function run() {
    const chosen = name ?? input.value.trim();
    if (!name && Object.hasOwn(known, chosen)) throw new Error(`There is already a profile called ${chosen}.`);
    const given = Object.entries({ ...values, ...form.changes() }).filter(([, value]) => value != null);
    await call(pathOf(chosen), { method: "PUT", body: Object.fromEntries(given) });
  }
  ask(name ? `Profile ${name}` : "New profile", [naming, form.node], { label: "Save", run });
}

function remove(name) {
  const run = () => call(pathOf(name), { method: "DELETE" });
  const effect = el("p", {}, "Programs that ask for this name will get an error. Its model stays.");
  ask(`Remove the profile ${name}?`, effect, { label: "Remove", danger: true, run });
}

function row([name, values]) {
  const { model, ...others } = values;
  const settings = Object.entries(others).map(([key, value]) => `${key} = ${JSON.stringify(value).slice(0, 60)}`);
  return el(
    "article.row",
    { "data-key": name },
    el("div", {}, el("h2", {}, name), el("p.muted", {}, [model ?? "the default model", ...settings].join(" · "))),
    el(
      "div.actions",
      {},
      el("button", { onclick: () => edit(name, values) }, "Edit"),
      el("button", { onclick: () => remove(name) }, "Remove"),
    ),
  );
}

export function showProfiles(profiles) {
  known = profiles;
  const rows = Object.entries(profiles).map(row);
  render($("#profiles"), rows.length ? rows : [el("p.muted", {}, "None yet.")]);
}

$("#new-profile").onclick = () => edit();
