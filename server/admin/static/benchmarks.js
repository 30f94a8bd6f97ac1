// The accuracy queue: a form, and each job's progress and results.

import { action, call, change, complain, get, numbers } from "./api.js";
import { ask } from "./dialog.js";
import { $, badge, el, render, table } from "./dom.js";
import { count, duration, moment, percent } from "./format.js";
import { offerModels } from "./model-state.js";

const QUEUE = "bench/accuracy/queue";
const HEADINGS = ["Benchmark", "Accuracy", "95% interval", "Correct", "Cut off", "Unparsed", "Errors", "Tokens", "Time"];
const form = $("#job-form");
const isActive = (job) => ["queued", "running"].includes(job.state);
let added = null; // the latest job from this form: its id, and what was asked

export async function update() {
  const [queue, { models }] = await Promise.all([get(QUEUE), get("models")]);
  offerModels(form, models);
  const chip = ({ name, runs_code }) => {
    const disabled = runs_code && !queue.allow_code_execution;
    return el("label.chip", {}, el("input", { type: "checkbox", name: "benchmark", value: name, disabled }), name);
  };
  render($("#job-benchmarks"), queue.benchmarks.map(chip));
  const chosen = queue.data.includes(form.data.value) ? form.data.value : "";
  render(form.data, ["", ...queue.data].map((name) => el("option", { value: name }, name || "download it")));
  if (form.data.value !== chosen) form.data.value = chosen;
  $("#job-data").textContent = `To choose your own copy of the questions as Data, put it in ${queue.data_folder}`;
  $("#job-hint").hidden = queue.allow_code_execution;

  const having = (...states) => queue.jobs.filter((job) => states.includes(job.state));
  const jobs = [
    ...having("running"),
    ...having("queued"),
    ...having("done", "failed", "cancelled", "interrupted").reverse(),
  ];
  render($("#jobs"), jobs.length ? jobs.map(jobCard) : [el("p.card.muted", {}, "None yet.")]);
  $("#resume-all").hidden = having("interrupted").length < 2;
  $("#resume-all").onclick = async () => {
    for (const job of having("interrupted")) await change(`${QUEUE}/${job.id}/resume`);
  };
}

/** By what the answers hold, since a model may not think when asked to, or think unasked. */
function thinkingLabel({ thinking, thinking_used, total, errors }) {
  if (thinking_used) return thinking ? ", thinking" : ", thinking unasked";
  if (!thinking) return "";
  return total > errors ? ", did not think" : ", asked to think";
}

function remove(job) {
  const run = () => call(`${QUEUE}/${job.id}/remove`, { method: "POST" });
  const effect = el("p", {}, `Its results and saved answers (${count(job.answered)}) will be deleted from the disk.`);
  ask(`Remove this job of ${job.model_id}?`, effect, { label: "Remove", danger: true, run });
}

function resultRow(job, result) {
  const file = `/admin/api/${QUEUE}/${job.id}/results/${encodeURIComponent(result.file)}`;
  const name = result.benchmark + thinkingLabel(result);
  const link = el("a", { href: file, download: result.file, title: "Download every answer" }, name);
  if (!result.total) return [link, ...HEADINGS.slice(1).map(() => "–")];
  return [
    link,
    el("b", {}, percent(result.accuracy, 1)),
    result.interval.map((end) => percent(end, 1)).join(" – "),
    `${result.correct}/${result.total}`,
    ...[result.cut_off, result.unparsed, result.errors, result.output_tokens].map(count),
    duration(result.time_s),
  ];
}

function jobCard(job) {
  const progress = [
    job.benchmarks.join(", "),
    job.planned ? `${count(job.answered)} of ${count(job.planned)} answered` : job.state === "running" && "loading data",
    job.remaining_s != null && `${duration(job.remaining_s)} left`,
    moment(job.created),
  ];
  const buttons = [
    !isActive(job) && job.state !== "done" && action("Resume", `${QUEUE}/${job.id}/resume`),
    (isActive(job) || job.state === "interrupted") && action("Cancel", `${QUEUE}/${job.id}/cancel`),
    !isActive(job) && el("button", { onclick: () => remove(job) }, "Remove"),
  ];
  return el(
    "article.card",
    { "data-key": job.id },
    el("header", {}, el("h2", {}, job.model_id), badge(job.state), el("div.actions", {}, buttons)),
    el("p.muted", {}, progress.filter(Boolean).join(" · ")),
    job.state === "running" && el("progress", { max: job.planned || 1, value: job.answered, "aria-label": "Progress" }),
    job.results.length > 0 && table(HEADINGS, job.results.map((result) => resultRow(job, result))),
    job.error ? el("p.note.bad", {}, job.error) : null,
  );
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const benchmarks = new FormData(form).getAll("benchmark");
  if (!benchmarks.length) return complain("Choose at least one benchmark.");
  if (benchmarks.length > 1 && form.data.value) return complain("A data file goes with one benchmark.");
  const job = { model_id: form.model.value, benchmarks, thinking: form.thinking.value };
  const body = { ...job, ...numbers(form, "limit", "max_tokens"), data: form.data.value || {} };
  const asked = JSON.stringify(body);
  if (added?.asked === asked && (await get(`${QUEUE}/${added.id}`).then(isActive, () => false))) {
    return complain("That job is in the queue already.");
  }
  const answer = await change(`${QUEUE}/add`, { body });
  if (answer) added = { id: answer.id, asked };
};
