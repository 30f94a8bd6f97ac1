// Switches pages, and keeps the one in view up to date.

import { complain, refresh } from "./api.js";
import * as benchmarks from "./benchmarks.js";
import * as chat from "./chat.js";
import { $ } from "./dom.js";
import * as overview from "./overview.js";

const PAGES = { overview, benchmarks, chat };
const EVERY_MS = 1000;
let page, timer, busy, again;

async function update() {
  clearTimeout(timer);
  again = busy;
  if (busy || document.hidden) return;
  busy = true;
  let failure;
  await PAGES[page].update().catch((error) => (failure = error));
  $("#link").textContent = failure ? "offline" : "live";
  $("#link").className = `badge ${failure ? "bad" : "good"}`;
  $("#offline").hidden = !failure;
  if (failure) $("#offline").textContent = `No answer from the server (${failure.message}). Trying again.`;
  busy = false;
  timer = setTimeout(update, again ? 0 : EVERY_MS);
}

function turn() {
  page = Object.hasOwn(PAGES, location.hash.slice(1)) ? location.hash.slice(1) : "overview";
  for (const name in PAGES) {
    $(`#${name}-page`).hidden = name !== page;
    $(`nav [href="#${name}"]`).ariaCurrent = name === page ? "page" : null;
  }
  complain("");
  refresh();
}

const root = document.documentElement.dataset;
if (localStorage.theme) root.theme = localStorage.theme;
$("#theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.theme = (root.theme ?? system) === "dark" ? "light" : "dark";
  // Back at the system's choice, the page follows the system again.
  if (root.theme === system) localStorage.removeItem("theme");
  else localStorage.theme = root.theme;
};
$("#problem button").onclick = () => complain("");
addEventListener("refresh", update);
addEventListener("hashchange", turn);
document.addEventListener("visibilitychange", update);
turn();
