// Fields for the keys of paceline.toml. The server checks the values.

import { el } from "./dom.js";

// By key: the label, the kind of field, and a hint.
const KNOWN = {
  model: ["Model", "name", "Empty is the server's default model."],
  aliases: ["Other names", "names", "Aliases that a program may use for this model, one a line."],
  draft_model: ["Drafters", "lines", "Small models that guess ahead to make this one faster. A name or folder a line."],
  adapter: ["Adapters", "lines", "Folders of LoRA fine-tunes, one a line. Each is served under its folder's name."],
  system_prompt: ["System prompt", "text", "For a conversation that brings none."],
  temperature: ["Temperature", "value", "0 is predictable, 1 is varied."],
  max_tokens: ["Longest answer", "value", "In tokens."],
  max_context: ["Context length", "value", "Tokens of prompt and answer."],
  enable_thinking: ["Think before answering", "switch"],
  loop_guard: ["End an answer that repeats itself", "switch"],
  idle_unload_s: ["Unload when idle for", "value", "Seconds. 0 is never."],
  preload: ["Load when the server starts", "switch"],
  pinned: ["Keep loaded", "switch"],
};
const SWITCHES = "preserve_thinking sparse_prefill draft_causal deterministic wired_memory record_requests learn".split(" ");
const SEPARATORS = { lines: "\n", names: /[\n,]/ }; // of the kinds that are lists. A folder's name may hold a comma
const NAMES = ["chat_template", "mmproj", "draft_kind"];

function kindOf(key) {
  if (key === "disable") return "names";
  return KNOWN[key]?.[1] ?? (SWITCHES.includes(key) ? "switch" : NAMES.includes(key) ? "name" : "value");
}

function written(kind, value) {
  if (value == null) return "";
  if (kind === "switch") return value ? "yes" : "no";
  if (kind in SEPARATORS) return [value].flat().join("\n");
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** Null for a field that is empty. */
function read(kind, text) {
  if (!text.trim()) return null;
  if (kind === "switch") return text === "yes";
  if (kind in SEPARATORS) return text.split(SEPARATORS[kind]).map((line) => line.trim()).filter(Boolean);
  if (kind === "text") return text;
  if (kind === "name") return text.trim();
  const number = Number(text);
  if (Number.isFinite(number)) return Math.abs(number) <= Number.MAX_SAFE_INTEGER ? number : text.trim();
  try {
    return JSON.parse(text);
  } catch {
    return text.trim();
  }
}

function field(key, own, usual, fixed) {
  const [label, , hint] = KNOWN[key] ?? [key];
  const kind = kindOf(key);
  const placeholder = own == null ? written(kind, usual) : "";
  const choices = { "": placeholder ? `default (${placeholder})` : "default", yes: "yes", no: "no" };
  const wide = kind in SEPARATORS || kind === "text";
  const input =
    kind === "switch"
      ? el("select", {}, Object.entries(choices).map(([value, text]) => el("option", { value }, text)))
      : el(wide ? "textarea" : "input", { rows: wide && 2, placeholder: placeholder || (!wide && "default") });
  Object.assign(input, { value: written(kind, own), disabled: fixed, title: key, spellcheck: false });
  const note = fixed ? "Set when the server was started, so it cannot change here." : hint;
  const node = el(wide ? "label.whole" : "label", {}, label, input, note && el("small", {}, note));
  return { key, kind, input, node, saved: input.value };
}

/** `changes()` gives the keys that the user has changed, with null for one that is emptied. */
export function settingsForm(keys, own, usual = {}, fixed = []) {
  const common = Object.keys(KNOWN).filter((key) => keys.includes(key));
  const ordered = [...common, ...keys.filter((key) => !common.includes(key))];
  const fields = ordered.map((key) => field(key, own[key], usual[key], fixed.includes(key)));
  const group = (some) => el("div.fields.settings", {}, some.map(({ node }) => node));
  const more = el("details", {}, el("summary", {}, "More, by their names in paceline.toml"), group(fields.slice(common.length)));
  const changed = () => fields.filter(({ input, saved }) => input.value !== saved);
  return {
    node: el("div.stack", {}, group(fields.slice(0, common.length)), more),
    changes: () => Object.fromEntries(changed().map(({ key, kind, input }) => [key, read(kind, input.value)])),
  };
}
