// Keeps the chat across a reload. Each tab has its own, which is gone when the tab closes.

const KEY = "chat";
const VERSION = 1;

export function load() {
  try {
    const kept = JSON.parse(sessionStorage[KEY]);
    if (kept.version === VERSION) return kept;
  } catch {
    // There is none, or the browser keeps nothing.
  }
  return { turns: [], options: {}, text: "", images: [] };
}

function write(chat) {
  try {
    sessionStorage[KEY] = JSON.stringify({ version: VERSION, ...chat });
    return true;
  } catch {
    return false;
  }
}

/** A browser keeps about 5 MB, so images are left out if need be. False if even the text is too much. */
export function save(chat) {
  const bare = (turn) => ({ ...turn, images: [], lostImages: turn.lostImages || turn.images.length > 0 });
  return write(chat) || write({ ...chat, images: [], turns: chat.turns.map(bare) });
}
