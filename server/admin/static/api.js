// Calls to the server. The browser adds the API key, which it asked for as a password.

import { $, el } from "./dom.js";

const pending = new Set();
const PATIENCE_MS = 10_000;

export async function send(path, body, signal) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  // With the origin spelled out, since fetch refuses a relative URL on a page opened as http://:KEY@host/.
  const response = await fetch(`${location.origin}/admin/api/${path}`, { ...(body && post), signal });
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
}

export const get = async (path) => (await send(path, null, AbortSignal.timeout(PATIENCE_MS))).json();
export const refresh = () => dispatchEvent(new Event("refresh"));

export function complain(message) {
  $("#problem").hidden = !message;
  $("#problem span").textContent = message;
}

/** Posts, and shows a refusal to the user. */
export async function post(path, body = {}) {
  complain("");
  pending.add(path);
  refresh();
  await send(path, body).catch((error) => complain(error.message));
  pending.delete(path);
  refresh();
}

export const action = (label, path) => el("button", { disabled: pending.has(path), onclick: () => post(path) }, label);

/** A form's numbers by name, without those left empty. */
export const numbers = (form, ...names) =>
  Object.fromEntries(names.filter((name) => form[name].value).map((name) => [name, Number(form[name].value)]));
