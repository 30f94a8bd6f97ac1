// Live charts, the models, and their crash reports.

import { action, get, modelPath } from "./api.js";
import { chart } from "./chart.js";
import { $, el, facts, render, table } from "./dom.js";
import { bytes, count, duration, millis, moment, percent, short } from "./format.js";
import { learning } from "./learning.js";
import { isLoaded, stateBadges, waitingNote } from "./model-state.js";

const KEPT_S = 900;
const FEW = 4; // unloaded models, which need no folding away
const NONE = ["–", "no recent request"];
const CHARTS = [
  {
    title: "Throughput",
    series: { good: "tokens_per_second" },
    axis: count,
    read: (point) => [point.tokens_per_second.toFixed(1), "tokens/s"],
  },
  {
    title: "Time to first token",
    series: { good: "first_token_ms" },
    dots: true,
    axis: millis,
    read: (point) => (point.first_token_ms == null ? NONE : [millis(point.first_token_ms), "mean"]),
  },
  {
    title: "Queue",
    series: { warn: "waiting", good: "running" },
    axis: count,
    read: (point) => [count(point.running), ["running, ", el("span.waiting", {}, `${point.waiting} waiting`)]],
  },
  {
    title: "Memory",
    series: { good: "memory_bytes" },
    unit: 2 ** 30,
    axis: bytes,
    read: (point) => [bytes(point.memory_bytes), `of ${bytes(stats.memory_budget)}`],
  },
  {
    title: "Cache hits",
    series: { good: "cache_hit_rate" },
    dots: true,
    top: 1,
    axis: percent,
    read: (point) => (point.cache_hit_rate == null ? NONE : [percent(point.cache_hit_rate), "of prompt tokens"]),
  },
];

let stats = null;
let points = [];
let fetchedAt = 0;
let crashesAsOf = null;

export async function update() {
  const missed = Math.min(KEPT_S, Math.ceil((Date.now() - fetchedAt) / 1000) + 2);
  const [fresh, { models, nodes }] = await Promise.all([get(`stats?history=${missed}`), get("models")]);
  const from = fresh.history[0]?.uptime_s ?? fresh.uptime_s; // after a restart of the server, this drops them all
  points = [...points.filter((point) => point.uptime_s < from), ...fresh.history].slice(-KEPT_S);
  [stats, fetchedAt] = [fresh, Date.now()];
  drawCharts();

  const empty = el("p.card.muted", {}, "No models yet. ", el("a", { href: "#models" }, "Download one."));
  const resting = models.filter((model) => model.state === "unloaded" && !model.error);
  const cards = models.filter((model) => !resting.includes(model)).map(modelCard);
  const others = [resting.length > 0 && restingCard(resting), nodes.length > 0 && nodesCard(nodes)];
  render($("#model-cards"), [...(models.length ? cards : [empty]), ...others.filter(Boolean)]);

  const latest = models.flatMap((model) => model.last_crash ?? []).join();
  if (latest !== crashesAsOf) {
    const { crashes } = await get("crashes");
    render($("#crashes"), crashes.length ? crashes.map(crashCard) : [el("p.card.muted", {}, "None.")]);
    crashesAsOf = latest;
  }
}

function drawCharts() {
  if (!stats) return;
  const totals = facts({
    Requests: short(stats.requests),
    Errors: short(stats.outcomes.error ?? 0),
    Resumed: short(stats.resumes),
    "Tokens in": short(stats.prompt_tokens),
    Cached: short(stats.cached_tokens),
    "Tokens out": short(stats.output_tokens),
  });
  render($("#charts"), [
    ...CHARTS.map((spec) => chart(spec, points, stats, Number($("#span").value), drawCharts)),
    el("div.card.chart", {}, el("h2", {}, `Up for ${duration(stats.uptime_s)}`), totals),
  ]);
}

function controls(model) {
  const act = (label, verb) => action(label, `${modelPath(model.id)}/${verb}`);
  if (model.pending === "unload") return null;
  return el(
    "div.actions",
    {},
    isLoaded(model) ? act("Unload", "unload") : act("Load", "load"),
    model.pinned ? act("Unpin", "unpin") : act("Pin", "pin"),
    Object.keys(model.quarantine).length > 0 && act("Lift quarantine", "lift-quarantine"),
  );
}

function restingCard(models) {
  const row = (model) =>
    el(
      "article.row",
      { "data-key": model.id },
      el("header", {}, el("h2", {}, model.id), stateBadges(model), el("span.muted", {}, `would take ${bytes(model.memory.total)}`)),
      controls(model),
    );
  if (models.length <= FEW) return el("div.card.rows", { "data-key": "/resting" }, models.map(row));
  const summary = el("summary", {}, `${models.length} models are not loaded. Each loads when it is asked for.`);
  return el("details.card.rows", { "data-key": "/resting" }, summary, models.map(row));
}

function modelCard(model) {
  const own = stats.models[model.id];
  const loaded = isLoaded(model);
  const drafters = Object.entries(own?.drafters ?? {}).map(([name, drafter]) => [
    name,
    drafter.tokens_per_round.toFixed(2),
    percent(drafter.accepted / drafter.drafted),
    count(drafter.rounds),
  ]);
  return el(
    "article.card",
    { "data-key": model.id },
    el("header", {}, el("h2", {}, model.id), stateBadges(model), controls(model)),
    waitingNote(model),
    facts({
      Stage: loaded && model.state !== "ready" ? model.stage : null,
      Engine: model.engine,
      Drafters: model.engine && (model.drafters.join(", ") || "none"),
      Backend: model.backend,
      [loaded ? "Memory" : "Would reserve"]: bytes(loaded ? (own?.memory_bytes ?? 0) : model.memory.total),
      Context: count(model.max_context),
      Requests: count(own?.requests ?? 0),
      "Tokens per round": own?.tokens_per_round?.toFixed(2),
      Restarts: count(model.restarts),
    }),
    model.report?.governor ? el("p.governor", {}, el("span.muted", {}, "Governor: "), model.report.governor) : null,
    drafters.length > 0 && table(["Drafter", "Tokens per round", "Accepted", "Rounds"], drafters),
    model.machines.length > 0 && machines(model.machines),
    model.learning && learning(model.learning),
    model.error ? el("p.note.bad", {}, model.error) : null,
    [...model.fallbacks, ...model.notices].map((reason) => el("p.note.warn", {}, reason)),
  );
}

const size = (value) => (value == null ? "–" : bytes(value));
const delay = (ms) => (ms == null ? "–" : `${ms.toFixed(2)} ms`);

function machines(all) {
  const rows = all.map((one) => [
    one.address,
    `${one.layers[0]} to ${one.layers[1]}`,
    size(one.weights),
    `${size(one.resident)} of ${size(one.reserved)}`,
    delay(one.round_trip_ms),
  ]);
  return table(["Machine", "Layers", "Weights", "Memory", "Round trip"], rows);
}

function nodesCard(nodes) {
  const rows = nodes.map((node) =>
    node.error
      ? [node.address, node.error, "–"]
      : [node.address, `${bytes(node.free)} of ${bytes(node.memory)}`, delay(node.round_trip_ms)],
  );
  return el("article.card", { "data-key": "/nodes" }, table(["Node", "Free memory", "Round trip"], rows));
}

function crashCard(crash) {
  const circumstances =
    `Stage: ${crash.stage}\nEngine: ${crash.engine}\nRequests at work: ${crash.active_requests}\n` +
    `Worker's age: ${duration(crash.uptime_s)}\nReport: ${crash.id}`;
  return el(
    "details.card",
    { "data-key": crash.id },
    el("summary", {}, `${crash.model}: ${crash.cause} `, el("span.muted", {}, moment(crash.time))),
    el("pre", {}, `${circumstances}\n\n${crash.stack || crash.stderr}`.trim()),
  );
}

$("#span").onchange = drawCharts;
