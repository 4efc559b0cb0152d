// Making elements, and changing them without getting in the user's way.

export const byId = (id) => document.getElementById(id);
export const hasKeyboard = () => matchMedia("(pointer: fine)").matches;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

export function drafted(source, text) {
  const mark = element("mark", { title: `drafted by: ${source}` }, text);
  mark.dataset.source = source;
  return mark;
}

// A click is lost if its button moves or is replaced between the press and the release.
let released = Promise.resolve();
let release = () => {};
addEventListener("pointerdown", ({ target, button }) => {
  release();
  if (!button && target.closest("button, a, summary")) released = new Promise((done) => (release = done));
});
for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => setTimeout(release));

// Makes a change to the messages, and keeps their end in view if it was.
export async function redraw(change) {
  await released;
  const log = byId("messages");
  const followsEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
  change();
  if (followsEnd) log.scrollTop = log.scrollHeight;
}

export function showProblem(text = "") {
  byId("problem").textContent = text;
}

let noticeTimer = 0;
export async function copy(text) {
  const isDone = await (navigator.clipboard?.writeText(text).then(
    () => true,
    () => false,
  ) ?? copyBySelecting(text));
  byId("notice").textContent = isDone ? "Copied" : "The browser refused to copy. Select the text instead.";
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").textContent = ""), 3000);
}

// A page that comes over plain HTTP from another machine has no navigator.clipboard.
function copyBySelecting(text) {
  const [field, focused] = [element("textarea", { value: text, className: "unseen" }), document.activeElement];
  document.body.append(field);
  field.select();
  const isDone = document.execCommand("copy");
  field.remove();
  focused?.focus();
  return isDone;
}
