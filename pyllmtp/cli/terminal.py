"""Answers in the terminal."""

import os
import sys
from collections.abc import Iterable
from typing import TextIO

from pyllmtp.results import Chunk, Stats


def dim(text: str, stream: TextIO) -> str:
    styled = text and stream.isatty() and not os.environ.get("NO_COLOR")
    return f"\033[2m{text}\033[0m" if styled else text


class Printer:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""

    def show(self, chunks: Iterable[Chunk]) -> Stats:
        stats = Stats()
        for chunk in chunks:
            self.reasoning += chunk.reasoning
            answer_begins = bool(self.reasoning and chunk.text and not self.text)
            self.text, stats = self.text + chunk.text, chunk.stats or stats
            _write(dim(chunk.reasoning, sys.stderr) + "\n\n" * answer_begins, sys.stderr)
            _write(chunk.text, sys.stdout)
        print()
        return stats


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)


def summary(stats: Stats) -> str:
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    line = (
        f"prompt: {stats.prompt_tokens} tokens{cached}, {stats.prompt_tps:.0f}/s | "
        f"answer: {stats.completion_tokens} tokens, {stats.decode_tps:.1f}/s | drafts: "
    )
    if not stats.drafted:
        return line + "none"
    return line + (
        f"{stats.accepted} of {stats.drafted} accepted ({stats.acceptance_rate:.0%}), "
        f"{stats.acceptance_length:.2f} tokens a round"
    )
