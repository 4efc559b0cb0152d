// Shows text as Markdown, with each draft source in its colour.
// The server renders it, with raw HTML off. While the text grows, only its last blocks are sent.

import { ask } from "./api.js";
import { button, copy, drafted, element, redraw } from "./dom.js";

const OPEN_BLOCKS = 2; // the last block may yet turn out to belong to the one before it
const MIN_PAUSE = 60; // milliseconds between requests
const MAX_PAUSE = 1000;
const PAUSE_FACTOR = 15; // times a request's own time, so that rendering takes little from the model

export class MarkdownView {
  #blocks = []; // {start, source, html, node}
  #plainRest = element("p", { className: "plain", hidden: true }); // what the server could not render
  #wanted = null;
  #isBusy = false;
  element = element("div", { className: "markdown" }, this.#plainRest);

  async show(section, isWhole) {
    this.#wanted = { section, isWhole };
    if (this.#isBusy) return;
    for (this.#isBusy = true; this.#wanted; ) {
      const [wanted, started] = [this.#wanted, performance.now()];
      this.#wanted = null;
      await this.#render(wanted);
      const pause = Math.min(MAX_PAUSE, Math.max(MIN_PAUSE, PAUSE_FACTOR * (performance.now() - started)));
      if (!wanted.isWhole) await new Promise((done) => setTimeout(done, pause));
    }
    this.#isBusy = false;
  }

  async #render({ section: { text, runs }, isWhole }) {
    const first = isWhole ? 0 : Math.max(0, this.#blocks.length - OPEN_BLOCKS);
    const offset = first ? this.#blocks[first].start : 0;
    const rendered = await blocksOf(text, offset).catch(() => null);
    await redraw(() => {
      const old = rendered ? this.#blocks.splice(first) : [];
      for (const block of rendered ?? []) this.#place(block, old.shift(), runs);
      for (const { node } of old) node.remove();
      const last = this.#blocks.at(-1);
      this.#plainRest.textContent = rendered ? "" : text.slice(last ? last.start + last.source.length : 0);
      this.#plainRest.hidden = Boolean(rendered);
    });
  }

  #place(block, old, runs) {
    const isSame = old?.html === block.html;
    block.node = isSame ? old.node : nodeOf(block, runs);
    if (!old) this.#plainRest.before(block.node);
    else if (!isSame) old.node.replaceWith(block.node);
    this.#blocks.push(block);
  }
}

async function blocksOf(text, offset) {
  const rest = text.slice(offset);
  const { blocks } = rest ? await ask("markdown", { text: rest }) : { blocks: [] };
  const lineStarts = [0, ...[...rest.matchAll(/\r\n?|\n/g)].map((end) => end.index + end[0].length)];
  return blocks.map(({ line, html }, index) => {
    const source = rest.slice(lineStarts[line], lineStarts[blocks[index + 1]?.line]);
    return { start: offset + lineStarts[line], source, html };
  });
}

function nodeOf(block, runs) {
  const node = element("div", { innerHTML: block.html });
  colour(node, block, runs);
  for (const link of node.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of node.querySelectorAll("pre code")) {
    const language = element("span", {}, code.className.replace("language-", ""));
    const copying = button("Copy code", () => copy(code.textContent.replace(/\n$/, "")));
    const figure = element("figure", {}, element("figcaption", {}, language, copying));
    code.parentElement.replaceWith(figure);
    figure.append(code.parentElement);
  }
  return node;
}

// Finds each line of the shown text in the source. One with an escape in it keeps no colour.
function colour(node, { start, source }, runs) {
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  let cursor = 0;
  for (const text of texts.filter(({ data }) => data.trim())) {
    const parts = document.createDocumentFragment();
    for (const line of text.data.split(/(\n)/)) {
      const at = line.trim() ? source.indexOf(line, cursor) : -1;
      if (at >= 0) cursor = at + line.length;
      parts.append(...(at < 0 ? [line] : coloured(line, start + at, runs)));
    }
    text.replaceWith(parts);
  }
}

function* coloured(text, start, runs) {
  let index = runs.findLastIndex((run) => run.end <= start) + 1;
  for (let from = 0; from < text.length; index++) {
    const { end = Infinity, source } = runs[index] ?? {};
    const part = text.slice(from, end - start);
    yield source ? drafted(source, part) : part;
    from = end - start;
  }
}
