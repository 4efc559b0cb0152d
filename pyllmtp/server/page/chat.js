// The conversation, and what each control does to it.

import { addEvent, isEmpty, nTokens, newAnswer, ofVersions, versions } from "./answer.js";
import { streamChat } from "./api.js";
import { focusBox, putBack, takeQuestion } from "./composer.js";
import { byId, copy, element, redraw, showProblem } from "./dom.js";
import { fillsContext, modelOption, showError, showModel } from "./header.js";
import { AnswerView, QuestionView, actionRow, editor, textOf } from "./messages.js";
import { requestOptions, setting, showSettings } from "./settings.js";
import { forgetOldImages, load, save } from "./storage.js";

const SAVE_INTERVAL = 1000; // milliseconds, while an answer streams
const log = byId("messages");

let conversation = (await load("conversation")).flatMap(settled);
let undone = null; // the conversation before the last deletion or edit
let running = null; // the AbortController of the answer that is being written
let views = new WeakMap(); // by message

// An answer that broke off says so. If it has no text, the one that it was to replace comes back.
function settled(message) {
  if (message.role === "user" || ["stop", "length", "full"].includes(message.ending)) return [message];
  message.ending ||= "interrupted";
  return isEmpty(message) ? ofVersions(message.others ?? []) : [message];
}

const saveConversation = () => save("conversation", conversation);

function change(messages, { canUndo = false } = {}) {
  undone = canUndo ? conversation.map(({ editing, ...message }) => message) : null;
  conversation = messages;
  saveConversation();
  byId("stop").hidden = !running;
  byId("send").hidden = byId("clear").disabled = Boolean(running);
  byId("undo").hidden = !undone;
  redraw(show);
}

function show() {
  const scrolled = log.scrollTop;
  log.replaceChildren(...conversation.map(articleOf));
  log.scrollTop = scrolled;
}

function viewOf(message) {
  if (!views.has(message)) views.set(message, new (message.role === "user" ? QuestionView : AnswerView)(message));
  return views.get(message);
}

function articleOf(message, index) {
  const replace = (messages, how) => change(conversation.toSpliced(index, 1, ...messages), how);
  if ("editing" in message) {
    const { editing, ...unedited } = message;
    const actions = { Save: () => saveEdit(index), Cancel: () => replace([unedited]) };
    return editor(message, saveConversation, running ? {} : actions);
  }
  const actions = {
    Copy: () => copy(textOf(message)),
    Edit: () => {
      replace([{ ...message, editing: textOf(message) }]);
      redraw(() => log.children[index].querySelector("textarea").focus());
    },
    Delete: () => replace([], { canUndo: true }),
    Retry: index === conversation.length - 1 && conversation.some(({ role }) => role === "user") && retry,
    "Other answer": message.others?.length && (() => replace(ofVersions(rotated(versions(message))))),
    Legend: message.role === "assistant" && (() => byId("legend").showModal()),
  };
  const row = actionRow(running ? {} : actions);
  return element("article", { className: `from-${message.role}` }, viewOf(message).element, row);
}

const rotated = (list) => [list.at(-1), ...list.slice(0, -1)];

// An edit of the last question is answered again.
function saveEdit(index) {
  const { editing: text, ...message } = conversation[index];
  const edited = message.role === "user" ? { text } : { content: { text, runs: [] }, ending: "stop" };
  change(conversation.with(index, { ...message, ...edited }), { canUndo: true });
  if (index === conversation.findLastIndex(({ role }) => role === "user")) retry();
}

function retry() {
  const last = conversation.at(-1);
  if (last.role === "user") writeAnswer(conversation, newAnswer());
  else writeAnswer(conversation.slice(0, -1), newAnswer(versions(last)));
}

function inOpenAIForm(message) {
  if (message.role === "assistant") {
    return { role: "assistant", content: message.content.text, reasoning_content: message.reasoning.text };
  }
  const pictures = message.images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: [...pictures, { type: "text", text: message.text }] };
}

// If it fails before any text, a `newQuestion` goes back to the box.
async function writeAnswer(history, answer, newQuestion) {
  const system = setting("system") ? [{ role: "system", content: setting("system") }] : [];
  const messages = [...system, ...history.map(inOpenAIForm)];
  const request = { messages, continue_final_message: false, ...modelOption(), ...requestOptions() };
  const saving = setInterval(saveConversation, SAVE_INTERVAL);
  running = new AbortController();
  showProblem();
  change([...history, answer]);
  redraw(() => (log.scrollTop = log.scrollHeight));
  focusBox();
  try {
    for await (const event of streamChat(request, running.signal)) {
      addEvent(answer, event);
      viewOf(answer).update();
    }
    if (request.model) await showModel(); // it may have been loaded for this answer
    if (answer.ending === "length" && fillsContext(nTokens(answer))) answer.ending = "full";
  } catch (error) {
    answer.ending = running.signal.aborted ? "stopped" : "interrupted";
    if (!running.signal.aborted) showError(error);
  }
  clearInterval(saving);
  running = null;
  viewOf(answer).update();
  const isRefused = newQuestion && answer.ending === "interrupted" && isEmpty(answer);
  if (isRefused) putBack(newQuestion);
  change(isRefused ? history.slice(0, -1) : [...history, ...settled(answer)]);
}

// Send and Stop take each other's place, so the second half of a double click would hit the other.
const isSecondClick = (event) => event.detail > 1;

byId("send").onclick = (event) => !isSecondClick(event);
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const question = !running && takeQuestion();
  if (question) writeAnswer([...conversation, question], newAnswer(), question);
};
byId("stop").onclick = (event) => {
  if (!isSecondClick(event)) running?.abort();
  focusBox();
};
byId("clear").onclick = () => {
  if (conversation.length) change([], { canUndo: true });
  showProblem();
  focusBox();
};
byId("undo").onclick = () => change(undone);
byId("open-settings").onclick = () => byId("settings-dialog").showModal();
byId("open-key").onclick = () => byId("key-dialog").showModal();
byId("key-form").onsubmit = async () => {
  showProblem();
  if (!(await showModel()) || running) return;
  views = new WeakMap(); // without the key, they could not be rendered
  redraw(show);
};
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclose = () => {
    showSettings();
    focusBox();
  };
}
addEventListener("pagehide", saveConversation);
document.onvisibilitychange = saveConversation; // a phone may drop a hidden tab with no other event

await redraw(show);
await showModel();
await forgetOldImages();
