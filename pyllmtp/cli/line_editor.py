"""Reads the user's messages, in a terminal or from a pipe."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from pyllmtp.system.storage import cache_folder


def message_reader(commands: Sequence[str]) -> Callable[[], str]:
    """The reader raises EOFError at the end of the input."""
    read_line = _terminal_reader(commands) if sys.stdin.isatty() else lambda _prompt: input()

    def read() -> str:
        lines = [read_line("> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], read_line("  ")
        return "\n".join(lines).lstrip("\ufeff").strip()

    return read


def _terminal_reader(commands: Sequence[str]) -> Callable[[str], str]:
    from prompt_toolkit import PromptSession  # a slow import that no other command needs
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import FileHistory

    history = None
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        (file := cache_folder() / "chat-history").touch(0o600)
        history = FileHistory(file)
    completer = WordCompleter(list(commands), sentence=True)
    return PromptSession[str](
        history=history, completer=completer, complete_while_typing=False
    ).prompt
