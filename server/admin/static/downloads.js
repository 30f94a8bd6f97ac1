// The form that checks and downloads a model, and the progress of downloads and quantising.

import { action, call, change } from "./api.js";
import { $, badge, el, render } from "./dom.js";
import { bytes } from "./format.js";

const form = $("#pull-form");
const verdict = $("#fit");
let checking = null; // the AbortController of the check under way

function forget() {
  checking?.abort();
  checking = null;
  verdict.replaceChildren();
}

async function download(model) {
  if (!(await change("pull", { body: { model } }))) return;
  form.reset();
  forget();
}

form.model.oninput = forget;
form.onsubmit = async (event) => {
  event.preventDefault();
  if (checking) return;
  const { signal } = (checking = new AbortController());
  const model = form.model.value.trim();
  const button = (kind, label) => el(kind, { type: "button", onclick: () => download(model) }, label);
  const show = (tone, text, next) => render(verdict, [el(`p.note.${tone}`, {}, text), el("div.actions", {}, next)]);
  show("muted", "Checking whether it fits…");
  try {
    const fit = await call("fit", { body: { model }, signal });
    if (fit.fits) show("good", fit.message, button("button.primary", "Download"));
    else show("warn", fit.message, button("button", "Download anyway"));
  } catch (error) {
    if (signal.aborted) return;
    show("bad", error.message);
  }
  checking = null;
};

function progressOf({ kind, state, stage, completed, total }) {
  if (state === "done") return kind === "pull" ? "Downloaded." : "The smaller copy is ready.";
  if (state !== "running") return kind === "pull" ? "The download did not finish." : "The smaller copy was not finished.";
  if (kind === "pull") return total ? `Downloading: ${bytes(completed)} of ${bytes(total)}` : "Starting the download…";
  return `Making a smaller copy: ${stage}${total ? `, ${completed}%` : "…"}`;
}

function taskCard(task) {
  const running = task.state === "running";
  const again = task.kind === "pull" && ["failed", "cancelled"].includes(task.state);
  const buttons = el(
    "div.actions",
    {},
    again && action("Try again", "pull", { body: { model: task.model } }),
    action(running ? "Cancel" : "Dismiss", `tasks/${task.id}`, { method: "DELETE" }),
  );
  return el(
    "article.card",
    { "data-key": task.id },
    el("header", {}, el("h2", {}, task.model), badge(task.state), buttons),
    el("p.muted", {}, progressOf(task)),
    running && el("progress", { max: task.total || 1, value: task.completed, "aria-label": "Progress" }),
    task.error ? el("p.note.bad", {}, task.error) : null,
  );
}

export const showTasks = (tasks) => render($("#tasks"), tasks.toReversed().map(taskCard));
