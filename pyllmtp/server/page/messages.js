// The elements that show one message. `actions` maps each of its buttons' labels to what it does.

import { figures } from "./answer.js";
import { button, drafted, element, redraw } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export const textOf = (message) => (message.role === "user" ? message.text : message.content.text);

export function actionRow(actions) {
  const buttons = Object.entries(actions).flatMap(([label, act]) => (act ? [button(label, act)] : []));
  return element("div", { className: "actions" }, ...buttons);
}

// The message's `editing` is the text so far.
export function editor(message, onChange, actions) {
  const oninput = ({ target }) => {
    message.editing = target.value;
    onChange();
  };
  const field = element("textarea", { value: message.editing, ariaLabel: "Text to edit", oninput });
  return element("article", { className: "editor" }, field, actionRow(actions));
}

export class QuestionView {
  constructor({ text, images }) {
    const pictures = images.map((src) => element("img", { src, alt: "An attached image" }));
    this.element = element("div", { className: "user" }, ...pictures, element("p", { className: "plain" }, text));
  }
}

export class AnswerView {
  #views = { reasoning: new MarkdownView(), content: new MarkdownView() };
  #reasoning = element("details", {}, element("summary", {}, "Reasoning"), this.#views.reasoning.element);
  #content = element("div", { className: "content" }, this.#views.content.element);
  #figures = element("p", { className: "figures" });
  element = element("div", { className: "assistant" }, this.#reasoning, this.#content, this.#figures);

  constructor(answer) {
    this.answer = answer;
    this.#reasoning.ontoggle = () => this.update();
    this.update();
  }

  update() {
    const { answer } = this;
    this.#views.content.show(answer.content, Boolean(answer.ending));
    if (this.#reasoning.open) this.#views.reasoning.show(answer.reasoning, Boolean(answer.ending));
    redraw(() => {
      this.#reasoning.hidden = !answer.reasoning.text;
      this.#figures.replaceChildren(
        ...figures(answer).map((figure) => element("span", {}, figure)),
        ...Object.entries(answer.bySource).map(([source, n]) => drafted(source, `${source} ${n}`)),
      );
    });
  }
}
