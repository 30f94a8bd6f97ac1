// Calls to the server. The browser adds the API key, which it asked for as a password.

import { $, el } from "./dom.js";

const pending = new Set();
let reading = Promise.resolve();
let refused = false;

/** Whether the server has turned down the key. Each further call would make the browser ask for it again. */
export const lockedOut = () => refused;
export const refresh = () => dispatchEvent(new Event("refresh"));

export function tryKeyAgain() {
  refused = false;
  refresh();
}

export async function send(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const content = body && { headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  if (!refused) {
    // With the origin spelled out, since fetch refuses a relative URL on a page opened as http://:KEY@host/.
    const response = await fetch(`${location.origin}/admin/api/${path}`, { method, ...content, signal });
    if (response.ok) return response;
    if (response.status !== 401) {
      const failure = await response.json().catch(() => null);
      const message = failure?.error?.message ?? `The server answered ${response.status}.`;
      throw Object.assign(new Error(message), { status: response.status });
    }
    refused = true;
    refresh();
  }
  throw new Error("The server needs its API key, which may have changed.");
}

export const call = async (path, options) => (await send(path, options)).json();

/** One at a time and with no time limit: the browser may be asking for the key, and must ask only once. */
export function get(path) {
  const answer = reading.then(() => call(path));
  reading = answer.catch(() => {});
  return answer;
}

export function complain(message) {
  $("#problem").hidden = !message;
  $("#problem span").textContent = message;
}

export const isPending = (path) => pending.has(path);

/** Gives the answer, or shows the refusal to the user. Does nothing while the same call is under way. */
export async function change(path, options = { method: "POST" }) {
  if (pending.has(path)) return;
  complain("");
  pending.add(path);
  refresh();
  const answer = await call(path, options).catch((error) => complain(error.message));
  pending.delete(path);
  refresh();
  return answer;
}

export const action = (label, path, options) =>
  el("button", { disabled: pending.has(path), onclick: () => change(path, options) }, label);

export const modelPath = (name) => `models/${encodeURIComponent(name)}`;

/** A form's numbers by name, without those left empty. */
export const numbers = (form, ...names) =>
  Object.fromEntries(names.filter((name) => form[name].value).map((name) => [name, Number(form[name].value)]));
