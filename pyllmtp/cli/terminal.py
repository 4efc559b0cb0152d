"""Text into and out of the terminal."""

import codecs
import sys
from collections.abc import Iterable
from pathlib import Path

from pyllmtp.errors import InvalidOptionError
from pyllmtp.results import Chunk, Stats

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which begins it
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str) -> str:
    """A text file, or standard input for "-", whatever its byte-order mark and line ends."""
    name = "Standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        text = data.decode(next((e for m, e in _MARKS.items() if data.startswith(m)), "utf-8-sig"))
    except OSError as error:
        raise InvalidOptionError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InvalidOptionError(
            f"{name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InvalidOptionError(f"{name} holds NUL bytes. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def print_stream(chunks: Iterable[Chunk]) -> tuple[str, Stats]:
    encoding = sys.stdout.encoding or "utf-8"
    text, stats = "", Stats()
    for chunk in chunks:
        print(chunk.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
        text, stats = text + chunk.text, chunk.stats or stats
    print()
    return text, stats


def summary(stats: Stats) -> str:
    line = (
        f"prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.0f}/s | "
        f"answer: {stats.completion_tokens} tokens, {stats.decode_tps:.1f}/s | drafts: "
    )
    if not stats.drafted:
        return line + "none"
    return line + (
        f"{stats.accepted} of {stats.drafted} accepted ({stats.acceptance_rate:.0%}), "
        f"{stats.acceptance_length:.2f} tokens a round"
    )
