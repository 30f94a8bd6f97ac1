// The accuracy queue: a form, and each job's progress and results.

import { action, complain, get, numbers, post } from "./api.js";
import { $, badge, el, offerModels, render, table } from "./dom.js";
import { count, duration, moment, percent } from "./format.js";

const QUEUE = "bench/accuracy/queue";
const HEADINGS = ["Benchmark", "Accuracy", "95% interval", "Correct", "Cut off", "Unparsed", "Errors", "Tokens", "Time"];
const form = $("#job-form");

export async function update() {
  const [queue, { models }] = await Promise.all([get(QUEUE), get("models")]);
  offerModels(form.model, models);
  const chip = ({ name, runs_code }) => {
    const disabled = runs_code && !queue.allow_code_execution;
    return el("label.chip", {}, el("input", { type: "checkbox", name: "benchmark", value: name, disabled }), name);
  };
  render($("#job-benchmarks"), queue.benchmarks.map(chip));
  const chosen = queue.data.includes(form.data.value) ? form.data.value : "";
  render(form.data, ["", ...queue.data].map((name) => el("option", { value: name }, name || "download it")));
  if (form.data.value !== chosen) form.data.value = chosen;
  form.data.title = `For a copy of your own, put it in ${queue.data_folder}`;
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
    for (const job of having("interrupted")) await post(`${QUEUE}/${job.id}/resume`);
  };
}

function resultRow(job, result) {
  const file = `/admin/api/${QUEUE}/${job.id}/results/${encodeURIComponent(result.file)}`;
  const name = result.benchmark + (result.thinking ? ", thinking" : "");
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
  const active = ["queued", "running"].includes(job.state);
  const progress = [
    job.benchmarks.join(", "),
    job.planned ? `${count(job.answered)} of ${count(job.planned)} answered` : job.state === "running" && "loading data",
    job.remaining_s != null && `${duration(job.remaining_s)} left`,
    moment(job.created),
  ];
  const button = active ? action("Cancel", `${QUEUE}/${job.id}/cancel`) : action("Resume", `${QUEUE}/${job.id}/resume`);
  return el(
    "article.card",
    { "data-key": job.id },
    el("header", {}, el("h2", {}, job.model_id), badge(job.state), el("div.actions", {}, job.state !== "done" && button)),
    el("p.muted", {}, progress.filter(Boolean).join(" · ")),
    job.state === "running" && el("progress", { max: job.planned || 1, value: job.answered, "aria-label": "Progress" }),
    job.results.length > 0 && table(HEADINGS, job.results.map((result) => resultRow(job, result))),
    job.error ? el("p.note.bad", {}, job.error) : null,
  );
}

form.onsubmit = (event) => {
  event.preventDefault();
  const benchmarks = new FormData(form).getAll("benchmark");
  if (!benchmarks.length) return complain("Choose at least one benchmark.");
  if (benchmarks.length > 1 && form.data.value) return complain("A data file goes with one benchmark.");
  const job = { model_id: form.model.value, benchmarks, thinking: form.thinking.value };
  post(`${QUEUE}/add`, { ...job, ...numbers(form, "limit", "max_tokens"), data: form.data.value || {} });
};
