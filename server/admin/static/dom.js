// Building and updating elements. Every string becomes a text node: nothing here parses markup.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "onpointermove", "onpointerleave"];

export const $ = (selector) => document.querySelector(selector);

/** `el("p.muted", {title}, "text")`. Attributes and children that are false or null are left out. */
export function el(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (HANDLERS.includes(key)) node[key] = value;
    else if (value !== false && value != null) node.setAttribute(key, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child !== false && child != null));
  return node;
}

/** Makes `parent` hold `children`, changing only what differs, so that focus, scrolling and clicks survive. */
export function render(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => (old[index] ? morph(old[index], child) : parent.append(child)));
  old.slice(children.length).forEach((node) => node.remove());
}

function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  render(old, [...fresh.childNodes]);
}

const TONES = {
  good: ["ready", "running", "done"],
  warn: ["loading", "restarting", "unloading", "waiting to unload", "waiting to reload", "interrupted", "too large"],
  bad: ["backoff", "failed", "damaged", "cannot be served"],
};

export function badge(state) {
  const tone = Object.keys(TONES).find((key) => TONES[key].includes(state));
  return el(tone ? `span.badge.${tone}` : "span.badge", {}, state);
}

export function facts(pairs) {
  const entries = Object.entries(pairs).filter(([, value]) => value != null);
  return el("dl", {}, entries.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));
}

export function table(headings, rows) {
  const row = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  const body = el("tbody", {}, rows.map((cells) => row("td", cells)));
  return el("div.scroll", {}, el("table", {}, el("thead", {}, row("th", headings)), body));
}
