"""Renders Markdown for the chat page. Raw HTML stays text, and an image becomes a link."""

from typing import Annotated

from markdown_it import MarkdownIt
from pydantic import Field

from pyllmtp.apis.requests.fields import Fields, Json

_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


class MarkdownBody(Fields):
    text: Annotated[str, Field(max_length=1 << 19)]  # the page shows a longer one as it is


def rendered_blocks(text: str) -> list[Json]:
    """Each top-level block's first line, counted from 0, and its HTML."""
    tokens = _MARKDOWN.parse(text)
    for token in tokens:
        if style := token.attrs.pop(
            "style", None
        ):  # a column's alignment; the page allows no style
            token.attrs["class"] = str(style).removeprefix("text-align:")
    lines = {i: token.map[0] for i, token in enumerate(tokens) if token.map and not token.level}
    ends = [*lines, len(tokens)][1:]
    return [
        {"line": line, "html": _MARKDOWN.renderer.render(tokens[start:end], _MARKDOWN.options, {})}
        for (start, line), end in zip(lines.items(), ends, strict=True)
    ]
