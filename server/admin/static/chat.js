// A conversation with one model, with its thinking, images, and the text that came from drafts.

import { complain, get, numbers, send } from "./api.js";
import { load, save } from "./chat-store.js";
import { messagesOf, picture, TurnView } from "./chat-turn.js";
import { $, el, render } from "./dom.js";
import { count, millis } from "./format.js";
import { offerModels } from "./model-state.js";

const LOOPED = "The model kept repeating itself, so its answer was ended. Try other words, or a higher temperature.";
const CUT_SHORT = "Stopped by a reload of the page.";
const options = $("#chat-options");
const composer = $("#composer");
const kept = load();
let turns = kept.turns;
let images = []; // data URLs, for the next message
let leaving = false; // a reload breaks the connection, which is no error
let running = null; // the turn being answered, and its AbortController

export async function update() {
  const { models } = await get("models");
  offerModels(options, models, options.model.value || kept.options.model);
}

function keep() {
  const chosen = { model: kept.options.model, ...Object.fromEntries(new FormData(options)) };
  const unanswered = running?.turn.pieces.length === 0 && turns.includes(running.turn) && running.turn;
  const unsent = unanswered && !composer.text.value ? unanswered : { text: composer.text.value, images };
  const chat = { turns: turns.filter((turn) => turn !== unanswered), text: unsent.text, images: unsent.images };
  if (!save({ ...chat, options: chosen })) complain("The browser cannot keep this chat, so a reload will lose it.");
}

function setImages(urls) {
  images = urls;
  const remove = (index) => () => setImages(images.toSpliced(index, 1));
  const thumbnail = (url, index) => el("button", { type: "button", title: "Remove", onclick: remove(index) }, picture(url));
  render($("#attachments"), images.map(thumbnail));
}

function attach(files) {
  for (const file of files) {
    if (!file.type.startsWith("image/")) {
      complain(`${file.name} is not an image.`);
      continue;
    }
    const reader = new FileReader();
    reader.onload = () => setImages([...images, reader.result]);
    reader.onerror = () => complain(`${file.name} cannot be read.`);
    reader.readAsDataURL(file);
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: [DONE]")) return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function summary(timings, reason) {
  const parts = [
    `${count(timings.predicted_n)} tokens`,
    `${timings.predicted_per_second.toFixed(1)} tokens/s`,
    `prompt ${millis(timings.prompt_ms)}`,
    timings.cache_n && `${count(timings.cache_n)} cached`,
    timings.draft_n && `${(timings.predicted_n / timings.rounds).toFixed(2)} tokens per round`,
    timings.resumes && "resumed after a crash",
    reason === "length" && !timings.looped && "cut off at the limit",
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Streams the last turn's answer into it, and into its view. */
async function answer(turn, view, signal) {
  const body = {
    model: options.model.value,
    messages: turns.flatMap(messagesOf),
    stream: true,
    stream_options: { mark_drafts: true },
    loop_guard: true,
    ...numbers(options, "temperature", "max_tokens"),
    ...(options.thinking.value && { enable_thinking: options.thinking.value === "on" }),
  };
  for await (const chunk of chunks(await send("chat", { body, signal }))) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta, drafted, finish_reason } = chunk.choices[0];
    for (const field of ["reasoning_content", "content"].filter((field) => delta[field])) {
      const piece = [field, delta[field], Boolean(drafted)];
      const last = turn.pieces.at(-1);
      if (last?.[0] === field && last[2] === piece[2]) last[1] += piece[1];
      else turn.pieces.push(piece);
      view.add(piece);
    }
    if (chunk.timings) turn.footer = summary(chunk.timings, finish_reason);
    if (chunk.timings?.looped) turn.warning = LOOPED;
  }
}

function setRunning(now) {
  running = now;
  composer.send.disabled = Boolean(now);
  composer.stop.hidden = !now;
  keep();
}

function showOptions(shown) {
  options.more.ariaExpanded = String(shown);
}

composer.onsubmit = async (event) => {
  event.preventDefault();
  const turn = { text: composer.text.value, images, pieces: [], footer: CUT_SHORT };
  if (running || !(turn.text.trim() || images.length)) return;
  showOptions(!options.checkValidity());
  if (!options.reportValidity()) return;
  complain("");
  turns.push(turn);
  const [view, controller] = [new TurnView(turn), new AbortController()];
  composer.text.value = "";
  setImages([]);
  setRunning({ turn, controller });
  await answer(turn, view, controller.signal).catch((error) => {
    if (controller.signal.aborted) turn.footer = "Stopped.";
    else if (!leaving) turn.error = error.message;
  });
  if (turn.pieces.length) view.end(turn);
  else if (turns.includes(turn)) takeBack(turn, view, controller.signal.aborted || leaving);
  setRunning(null);
};

/** A turn with no answer leaves the conversation: a refused message would make every later one fail too. */
function takeBack(turn, view, stopped) {
  turns.pop();
  view.remove();
  composer.text.value = [turn.text, composer.text.value].filter(Boolean).join("\n\n");
  setImages([...turn.images, ...images]);
  if (!stopped) complain(turn.error ?? "The model ended its answer without writing anything.");
}

composer.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};
composer.text.onpaste = (event) => attach(event.clipboardData.files);
composer.attach.onclick = () => composer.files.click();
composer.files.onchange = () => {
  attach(composer.files.files);
  composer.files.value = "";
};
composer.stop.onclick = () => running?.controller.abort();
composer.clear.onclick = () => {
  running?.controller.abort();
  turns = [];
  $("#messages").replaceChildren();
  keep();
};
options.more.onclick = () => showOptions(options.more.ariaExpanded !== "true");
options.onsubmit = (event) => event.preventDefault();
addEventListener("beforeunload", () => {
  leaving = true;
  setTimeout(() => (leaving = false), 1000); // a download, for one, does not leave the page
});
addEventListener("pagehide", keep);
// A phone may discard a hidden tab without another event.
document.addEventListener("visibilitychange", () => document.hidden && keep());

for (const name of ["thinking", "temperature", "max_tokens"]) options[name].value = kept.options[name] ?? "";
options.drafts.checked = "drafts" in kept.options;
composer.text.value = kept.text;
setImages(kept.images);
for (const turn of turns) new TurnView(turn).end(turn);
