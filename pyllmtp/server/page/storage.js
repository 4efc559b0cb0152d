// What a tab keeps across a reload. Text is in sessionStorage, which no other tab can overwrite.
// That holds only about 5 MB, so images are in IndexedDB, and the text has their ids.

import { showProblem } from "./dom.js";

const KEYS = { conversation: "pyllmtp-conversation-1", draft: "pyllmtp-draft-1" };
const IMAGE_LIFE = 30 * 24 * 3600 * 1000; // since a tab last used it; no event tells that a tab has closed
const ids = new Map(); // by data URL

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open("pyllmtp", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("images").createIndex("used", "used");
const database = result(opening);
const imageStore = async () => (await database).transaction("images", "readwrite").objectStore("images");

// If this fails, the image is saved with the text.
export async function keepImage(url, id = crypto.getRandomValues(new Uint32Array(4)).join("-")) {
  try {
    const store = await imageStore();
    store.put({ url, used: Date.now() }, id);
    await new Promise((oncomplete, onabort) => Object.assign(store.transaction, { oncomplete, onabort }));
    ids.set(url, id);
  } catch {
    ids.delete(url);
  }
}

export async function forgetOldImages() {
  const store = await imageStore();
  const old = store.index("used").getAllKeys(IDBKeyRange.upperBound(Date.now() - IMAGE_LIFE));
  for (const id of await result(old)) store.delete(id);
}

async function imageOf(id) {
  if (id.startsWith("data:")) return [id];
  const found = await imageStore()
    .then((store) => result(store.get(id)))
    .catch(() => null);
  if (found) await keepImage(found.url, id);
  else showProblem("The browser no longer has an image of this chat. Attach it again.");
  return found ? [found.url] : [];
}

// `name` is one of KEYS, and its value is a list of messages.
export async function load(name) {
  const messages = JSON.parse(sessionStorage.getItem(KEYS[name])) ?? [];
  for (const message of messages.filter(({ images }) => images)) {
    message.images = (await Promise.all(message.images.map(imageOf))).flat();
  }
  return messages;
}

export function save(name, messages) {
  const withIds = (key, value) => (key === "images" ? value.map((url) => ids.get(url) ?? url) : value);
  try {
    sessionStorage.setItem(KEYS[name], JSON.stringify(messages, withIds));
  } catch {
    showProblem("This chat is too large for the browser to keep. Delete messages, or copy it before a reload.");
  }
}
