// Shows a growing text as Markdown. The server parses it into a tree, and only known elements are built.

import { call } from "./api.js";
import { el, render } from "./dom.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote em strong s code br hr thead tbody tr th td".split(" "));
const LINK = /^(https?:\/\/|mailto:)/i;
const PAUSE_MS = 120;
const MOST_CHARS = 2 ** 19; // that the server takes
// A block is parsed again only once it has grown by this share, so the work is linear in a long one too.
const GROWTH = 1 / 16;

function copy({ currentTarget: button }) {
  const code = button.closest("figure").querySelector("pre");
  getSelection().selectAllChildren(code);
  // The newer interface is missing on a page that is neither https nor localhost.
  if (navigator.clipboard) navigator.clipboard.writeText(code.textContent).catch(() => {});
  else document.execCommand("copy");
}

function build(node) {
  if (typeof node === "string") return new Text(node);
  const [tag, { href, language, colour, start, align }, children] = node;
  const inside = new DocumentFragment();
  for (const child of children) inside.append(build(child));
  if (tag === "pre") {
    const button = el("button.quiet", { type: "button", onclick: copy }, "Copy");
    return el("figure", {}, el("figcaption.muted", {}, el("span", {}, language), button), el("pre", {}, inside));
  }
  if (tag === "table") return el("div.scroll", {}, el("table", {}, inside));
  if (tag === "plain") return el("p.text", {}, inside);
  if (tag === "a" && LINK.test(href)) return el("a", { href, title: href, target: "_blank", rel: "noreferrer" }, inside);
  return el(TAGS.has(tag) ? tag : "span", { start, "data-align": align, "data-colour": colour }, inside);
}

export class Markdown {
  #settled = el("div");
  #open = el("div");
  #unparsed = el("span.text");
  #whole = "";
  #rest = ""; // the source of the open blocks
  #fresh = ""; // what came after it
  #busy = false;
  #ended = false;
  #failed = false;
  #around;
  node = el("div.markdown", {}, this.#settled, this.#open, this.#unparsed);

  /** `around(change)` makes each change to the page, and may keep the scrolling in place. */
  constructor(around) {
    this.#around = around;
  }

  append(text) {
    this.#whole += text;
    this.#fresh += text;
    this.#unparsed.append(text);
    this.#work();
  }

  /** It is then parsed once as a whole, since a link may be defined far from its use. */
  end() {
    this.#ended = true;
    this.#work();
  }

  async #work() {
    if (this.#busy) return;
    this.#busy = true;
    await null; // a text that is whole from the start needs one call
    while (!this.#ended && !this.#failed && this.#fresh.length > GROWTH * this.#rest.length) {
      await this.#parse(this.#rest + this.#fresh, false);
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    if (this.#ended && this.#whole) await this.#parse(this.#whole, true);
    this.#busy = false;
  }

  async #parse(text, whole) {
    const taken = this.#fresh.length;
    const tree = text.length <= MOST_CHARS && (await call("markdown", { body: { text } }).catch(() => null));
    if ((this.#failed = !tree)) return; // it stays readable as plain text
    [this.#rest, this.#fresh] = [tree.rest, this.#fresh.slice(taken)];
    this.#around(() => {
      this.#unparsed.remove();
      if (whole) render(this.#settled, tree.settled.map(build));
      else for (const block of tree.settled) this.#settled.append(build(block));
      render(this.#open, tree.open.map(build));
      // Inside the last block, the newest words stand where they will stay.
      this.#unparsed.textContent = this.#fresh;
      let last = this.#open;
      while (last.lastChild?.matches?.("p, ul, ol, li, blockquote, figure, pre, h1, h2, h3, h4")) last = last.lastChild;
      if (!whole) last.append(this.#unparsed);
    });
  }
}
