// Switches pages, and keeps the one in view up to date.

import { complain, lockedOut, refresh, tryKeyAgain } from "./api.js";
import * as benchmarks from "./benchmarks.js";
import * as chat from "./chat.js";
import { $ } from "./dom.js";
import * as models from "./models.js";
import * as overview from "./overview.js";

const PAGES = { overview, models, benchmarks, chat };
const EVERY_MS = 1000;
const PATIENCE_MS = 10_000;
let page, timer, busy, again;

function showLink(state, trouble = "") {
  $("#link").textContent = state;
  $("#link").className = `badge ${trouble ? "bad" : "good"}`;
  $("#offline").hidden = !trouble;
  if ($("#offline span").textContent !== trouble) $("#offline span").textContent = trouble;
  $("#offline button").hidden = !lockedOut();
}

async function update() {
  clearTimeout(timer);
  again = busy;
  if (busy || document.hidden) return;
  busy = true;
  const waiting = "Waiting for the server. If the browser asks for a password, that is the server's API key.";
  const slow = setTimeout(showLink, PATIENCE_MS, "waiting", waiting);
  let failure;
  await PAGES[page].update().catch((error) => (failure = error));
  clearTimeout(slow);
  busy = false;
  if (lockedOut()) return showLink("locked", "The server's API key has changed. Enter the new one as the password.");
  if (!failure) showLink("live");
  else if (failure.status) showLink("refused", `The server refused: ${failure.message}`);
  else showLink("offline", `No answer from the server (${failure.message}). Trying again.`);
  timer = setTimeout(update, again ? 0 : EVERY_MS);
}

/** By a double click's second half, another button may lie under the pointer, or the same may mean the opposite. */
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest(":is(main, dialog) button")) return;
  event.preventDefault();
  event.stopPropagation();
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
$("#offline button").onclick = tryKeyAgain;
addEventListener("click", ignoreRepeat, { capture: true });
addEventListener("refresh", update);
addEventListener("hashchange", turn);
document.addEventListener("visibilitychange", update);
turn();
