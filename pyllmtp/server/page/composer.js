// The next question: its text and its images.

import { byId, element, hasKeyboard, showProblem } from "./dom.js";
import { keepImage, load, save } from "./storage.js";

const box = byId("draft");
let images = []; // data URLs

function changed() {
  save("draft", [{ text: box.value, images }]);
  byId("attachments").replaceChildren(
    ...images.map((src, index) => {
      const onclick = () => {
        images = images.toSpliced(index, 1);
        changed();
      };
      return element("button", { title: "Remove", onclick }, element("img", { src, alt: "Remove this image" }));
    }),
  );
}

// On a phone it would bring up the keyboard, over the answer.
export const focusBox = () => hasKeyboard() && box.focus();

// Empties the box. Returns null if it was empty.
export function takeQuestion() {
  if (!box.value.trim() && !images.length) return null;
  const question = { role: "user", text: box.value, images };
  [box.value, images] = ["", []];
  changed();
  return question;
}

// What has been typed since stays, after it.
export function putBack(question) {
  box.value = [question.text, box.value].filter(Boolean).join("\n\n");
  images = [...question.images, ...images];
  changed();
}

function attach(files) {
  for (const file of files) {
    if (byId("attach").hidden) return showProblem("This model takes no images. Start the server with its --mmproj.");
    if (!file.type.startsWith("image/")) return showProblem(`${file.name} is no image. Paste its text instead.`);
    const reader = new FileReader();
    reader.onerror = () => showProblem(`${file.name} could not be read. Attach it again.`);
    reader.onload = async () => {
      await keepImage(reader.result);
      images = [...images, reader.result];
      changed();
    };
    reader.readAsDataURL(file);
  }
}

(await load("draft")).forEach(putBack);
box.oninput = () => save("draft", [{ text: box.value, images }]);
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
box.onpaste = (event) => attach(event.clipboardData.files);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach(event.dataTransfer.files);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
