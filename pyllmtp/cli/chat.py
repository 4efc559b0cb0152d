"""Chat in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves."""

import argparse
import json
import re
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from pyllmtp.cli.conversation import (
    REQUEST_OPTIONS,
    add_conversation_flags,
    image_part,
    opening_messages,
    question,
    read_messages,
)
from pyllmtp.cli.launch import MODEL_HELP, add_launch_flags, launch_of, say
from pyllmtp.cli.line_editor import message_reader
from pyllmtp.cli.signals import on_termination, unwind
from pyllmtp.cli.terminal import Printer, dim, summary
from pyllmtp.engine import Engine
from pyllmtp.errors import ContextOverflowError, InvalidOptionError, PyllmtpError
from pyllmtp.system.storage import replacing

Json = dict[str, Any]
_COMMANDS = {
    "/help": "shows this",
    "/clear": "starts over",
    "/retry": "answers the last question again",
    "/image FILE": "adds an image to the next question",
    "/save FILE": "writes the conversation as JSON",
    "/load FILE": "goes on from a saved conversation",
    "/exit": "leaves, as Ctrl-D does",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_conversation_flags(parser)
    add_launch_flags(parser, f"{MODEL_HELP} Default: demo.")


def main(args: argparse.Namespace) -> None:
    launch, opening = launch_of(args, REQUEST_OPTIONS), opening_messages(args)
    images = [*map(image_part, args.image)]
    on_termination(unwind)
    with Engine(launch.model("demo"), progress=True, **launch.engine) as engine:
        chat = _Chat(engine, launch.request, opening, images)
        read = message_reader([command.split()[0] for command in _COMMANDS])
        _note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                if (line := read()) in ("/exit", "/quit"):
                    return
                chat.handle(line)
            except EOFError:
                return
            except KeyboardInterrupt:
                _note("Ctrl-D leaves.")
            except PyllmtpError as error:
                remedy = " /clear starts over." if isinstance(error, ContextOverflowError) else ""
                say(f"pyllmtp: {error}{remedy}")


class _Chat:
    def __init__(
        self, engine: Engine, request: Json, opening: list[Json], images: list[Json]
    ) -> None:
        self._engine, self._request, self._opening = engine, request, opening
        self._messages, self._images = list(opening), images

    def handle(self, line: str) -> None:
        command, _, file = line.partition(" ")
        match command, file.strip(" '\""):
            case "/help", "":
                _note("\n".join(f"{name:12} {effect}" for name, effect in _COMMANDS.items()))
                _note("A paste is one message. To type several lines, end each with \\.")
            case "/clear", "":
                self._messages, self._images = list(self._opening), []
            case "/retry", "":
                self._retry()
            case "/image" | "/save" | "/load", "":
                raise InvalidOptionError(f"{command} needs a file's name.")
            case "/image", file:
                image = image_part(file)
                self._engine.apply_template([question("", [image])])  # raises if it is unusable
                self._images.append(image)
            case "/save", file:
                self._save(Path(file).expanduser())
            case "/load", file:
                self._messages = read_messages(file)
                _note(f"Loaded {len(self._messages)} messages.")
            case _, "" if re.fullmatch("/[a-z]+", command):
                raise InvalidOptionError(f"There is no command {command}. /help lists them.")
            case _ if line:
                images, self._images = self._images, []
                self._answer([*self._messages, question(line, images)])

    def _retry(self) -> None:
        asked = [i for i, message in enumerate(self._messages) if message.get("role") == "user"]
        if not asked:
            raise InvalidOptionError("There is no question to answer again.")
        self._answer(self._messages[: asked[-1] + 1])

    def _answer(self, messages: list[Json]) -> None:
        """An interrupted answer is kept as it is. After an error the history is unchanged."""
        printer = Printer()
        try:
            with closing(self._engine.stream_chat(messages, **self._request)) as chunks:
                _note(summary(printer.show(chunks)))
        except KeyboardInterrupt:
            _note("\nStopped.")
        answer = {"content": printer.text, "reasoning_content": printer.reasoning}
        self._messages = [*messages, {"role": "assistant"} | answer]

    def _save(self, path: Path) -> None:
        try:
            with replacing(path) as file:
                file.write(json.dumps(self._messages, indent=1, ensure_ascii=False).encode())
        except OSError as error:
            raise InvalidOptionError(f"Cannot write {path}: {error.strerror or error}.") from None
        _note(f"Saved {len(self._messages)} messages.")


def _note(text: str) -> None:
    say(dim(text, sys.stderr))
