// One question and its answer: as they are shown, and as they are sent to the model.
// A turn is {text, images, pieces, footer, warning, error}, and a piece is [field, text, drafted].

import { $, el } from "./dom.js";
import { Markdown } from "./markdown.js";

const log = $("#messages");
let following = true;
let scrolling = false;

export const picture = (url) => el("img", { src: url, alt: "Attached image" });

/** Keeps the end in view if it was. Once a frame, since measuring lays out the whole conversation. */
function follow(change) {
  if (!scrolling) {
    following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    scrolling = true;
    requestAnimationFrame(() => {
      if (following) log.scrollTop = log.scrollHeight;
      scrolling = false;
    });
  }
  change();
}

export function messagesOf({ text, images, pieces }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const asked = { role: "user", content: images.length ? parts : text };
  const said = { role: "assistant", content: "" };
  for (const [field, piece] of pieces) said[field] = (said[field] ?? "") + piece;
  return pieces.length ? [asked, said] : [asked];
}

export class TurnView {
  #markdown = new Markdown(follow);
  #texts = { reasoning_content: el("p.text"), content: el("p.text.source") };
  #thinking = el("details.thinking", { open: true, hidden: true }, el("summary", {}, "Thinking"), this.#texts.reasoning_content);
  #footer = el("p.muted", {}, "…");
  #answer = el("article.card.assistant", {}, this.#thinking, this.#markdown.node, this.#texts.content, this.#footer);
  #question;

  constructor(turn) {
    const lost = turn.lostImages && el("p.muted", {}, "Its image was too large to keep over the reload.");
    this.#question = el("article.card.user", {}, el("div.images", {}, turn.images.map(picture)), el("p.text", {}, turn.text), lost);
    follow(() => log.append(this.#question, this.#answer));
    following = true;
    turn.pieces.forEach((piece) => this.add(piece));
  }

  add([field, text, drafted]) {
    follow(() => {
      this.#texts[field].append(drafted ? el("span.drafted", {}, text) : text);
      if (field === "content") this.#markdown.append(text);
      else this.#thinking.hidden = false;
    });
  }

  end({ footer, warning, error }) {
    this.#markdown.end();
    follow(() => {
      if (warning) this.#footer.before(el("p.note.warn", {}, warning));
      if (error) this.#footer.replaceWith(el("p.note.bad", {}, error));
      else this.#footer.textContent = footer;
    });
  }

  remove() {
    this.#question.remove();
    this.#answer.remove();
  }
}
