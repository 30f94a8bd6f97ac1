// What a model has learnt from, what it is doing, and its tokens per round at each lesson.

import { el, facts } from "./dom.js";
import { bytes, count, moment, short } from "./format.js";

const SIZE = 100; // of the view box, which is stretched to the card
const ACTIVITIES = {
  collecting: "Collecting answers",
  waiting: "Waiting for a quiet moment",
  training: "Training",
  paused: "Paused for requests",
  on_battery: "Waiting for mains power",
  retrying: "A lesson failed, and will be tried again",
  unable: "It cannot train; the reason is below",
};

const served = (lesson) => (lesson.adopted ? lesson.candidate : lesson.before);

function history(lessons) {
  const top = Math.ceil(Math.max(...lessons.flatMap((one) => [served(one), one.lookup])));
  const x = (index) => (lessons.length > 1 ? (SIZE * index) / (lessons.length - 1) : SIZE);
  const line = (tone, value) => {
    const places = lessons.map((one, index) => `${x(index).toFixed(2)} ${(SIZE * (1 - value(one) / top)).toFixed(1)}`);
    const dots = places.map((place) => `M${place}h0`).join("");
    return [el(`path.${tone}`, { d: `M${places.join("L")}` }), el(`path.dots.${tone}`, { d: dots })];
  };
  const last = lessons.at(-1);
  const title = "Tokens per round on held-out requests, at each lesson";
  return el(
    "div.chart",
    {},
    el("h2", {}, title),
    el(
      "p.reading",
      {},
      el("b", {}, served(last).toFixed(2)),
      el("span.muted", {}, "drafter, ", el("span.waiting", {}, `${last.lookup.toFixed(2)} lookup`)),
    ),
    el("div.scale", {}, el("span", {}, `Since ${moment(lessons[0].time)}`), el("span", {}, count(top))),
    el(
      "svg",
      { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": title },
      el("path.rule", { d: `M0 0H${SIZE}M0 ${SIZE}H${SIZE}` }),
      line("warn", (one) => one.lookup),
      line("good", served),
    ),
  );
}

export function learning(state) {
  const stage = state.activity === "training" ? `: ${state.stage}` : "";
  return el(
    "section.learning",
    {},
    el("p", {}, el("span.muted", {}, "Learning: "), ACTIVITIES[state.activity] + stage),
    facts({
      "Answers kept": count(state.answers),
      "Their tokens": short(state.tokens),
      "On disk": `${bytes(state.bytes)} of ${bytes(state.most_bytes)}`,
      Lessons: count(state.lesson_count),
    }),
    state.lessons.length > 0 && history(state.lessons),
    state.drafter && el("p", {}, el("span.muted", {}, "Drafter in service: "), state.drafter),
  );
}
