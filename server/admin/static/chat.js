// A conversation with one model, with its thinking, images, and the text that came from drafts.

import { complain, get, numbers, send } from "./api.js";
import { $, el, offerModels, render } from "./dom.js";
import { count, millis } from "./format.js";

const options = $("#chat-options");
const composer = $("#composer");
const log = $("#messages");
let messages = [];
let images = []; // data URLs, for the next message
let running = null; // the AbortController of the answer being written

export async function update() {
  offerModels(options.model, (await get("models")).models);
}

const picture = (url) => el("img", { src: url, alt: "Attached image" });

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
    reason === "length" && "cut off at the limit",
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Streams an answer into `card`, and its text into `said`. */
async function answer(conversation, card, said) {
  const texts = { reasoning_content: el("p.text"), content: el("p.text.answer") };
  const thinking = el("details.thinking", { open: true, hidden: true }, el("summary", {}, "Thinking"), texts.reasoning_content);
  const footer = el("p.muted", {}, "…");
  card.append(thinking, texts.content, footer);
  const body = {
    model: options.model.value,
    messages: conversation,
    stream: true,
    stream_options: { mark_drafts: true },
    ...numbers(options, "temperature", "max_tokens"),
    ...(options.thinking.value && { enable_thinking: options.thinking.value === "on" }),
  };
  try {
    for await (const chunk of chunks(await send("chat", body, running.signal))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      const { delta, drafted, finish_reason } = chunk.choices[0];
      for (const key of Object.keys(texts).filter((key) => delta[key])) {
        texts[key].append(drafted ? el("span.drafted", {}, delta[key]) : delta[key]);
        said[key] = (said[key] ?? "") + delta[key];
      }
      thinking.hidden = !said.reasoning_content;
      if (chunk.timings) footer.textContent = summary(chunk.timings, finish_reason);
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name === "AbortError") footer.textContent = "Stopped.";
    else footer.replaceWith(el("p.note.bad", {}, error.message));
    return error.name === "AbortError";
  }
  return true;
}

composer.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const [text, attached, history] = [composer.text.value, images, messages];
  if (!(text.trim() || attached.length) || !options.reportValidity()) return;
  const parts = [...attached.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const asked = { role: "user", content: attached.length ? parts : text };
  const said = { role: "assistant", content: "" };
  const card = el("article.card.assistant");
  log.append(el("article.card.user", {}, el("div.images", {}, attached.map(picture)), el("p.text", {}, text)), card);
  log.scrollTop = log.scrollHeight;
  composer.text.value = "";
  setImages([]);

  running = new AbortController();
  composer.send.textContent = "Stop";
  if (await answer([...history, asked], card, said)) {
    history.push(asked, said);
  } else if (!composer.text.value && !images.length) {
    // A refused message would make every later one fail too, so it goes back to be changed.
    composer.text.value = text;
    setImages(attached);
  }
  running = null;
  composer.send.textContent = "Send";
};

composer.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) composer.requestSubmit();
};
composer.text.onpaste = (event) => attach(event.clipboardData.files);
composer.attach.onclick = () => composer.files.click();
composer.files.onchange = () => {
  attach(composer.files.files);
  composer.files.value = "";
};
composer.clear.onclick = () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
};
