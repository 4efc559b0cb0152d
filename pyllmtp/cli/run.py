"""Answer one prompt, then print speed and acceptance."""

import argparse
import os
import stat
import sys
from contextlib import suppress

from pyllmtp.cli.conversation import (
    REQUEST_OPTIONS,
    add_conversation_flags,
    image_part,
    opening_messages,
    question,
)
from pyllmtp.cli.launch import add_launch_flags, launch_of
from pyllmtp.cli.signals import on_termination, unwind
from pyllmtp.cli.terminal import Printer, summary
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.system.text_files import read_text

USAGE = "MODEL [PROMPT]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", help="Read the prompt from this file.")
    parser.add_argument("--raw", action="store_true", help="Continue the text; no chat template.")
    add_conversation_flags(parser)
    add_launch_flags(parser)
    parser.add_argument("prompt", nargs="?", help="It follows any text from standard input.")


def main(args: argparse.Namespace) -> None:
    if args.models and args.prompt is None:
        args.name, args.prompt = None, args.name
    launch, messages = launch_of(args, REQUEST_OPTIONS), opening_messages(args)
    model, request, images = launch.model(), launch.request, [*map(image_part, args.image)]
    if args.raw and (messages or images):
        raise InvalidOptionError("--raw takes only text. Leave out --raw, or the messages.")
    text = "" if args.messages and not (args.prompt or args.file) else _prompt(args)
    messages += [question(text, images)] if text or images else []
    on_termination(unwind)
    with Engine(model, progress=True, **launch.engine) as engine:
        if args.raw:
            stats = Printer().show(engine.stream(text, **request))
        else:
            stats = Printer().show(engine.stream_chat(messages, **request))
    print(summary(stats), file=sys.stderr)


def _prompt(args: argparse.Namespace) -> str:
    if args.prompt and args.file:
        raise InvalidOptionError("Give the prompt as an argument or with --file, not both.")
    if args.prompt is None and not args.file and sys.stdin.isatty():
        raise InvalidOptionError("Give a prompt: as an argument, with --file, or through a pipe.")
    text: str = read_text(args.file or "-") if args.prompt in (None, "-") else args.prompt
    if args.file != "-" and (args.file or args.prompt not in (None, "-")) and _has_piped_input():
        text = "\n\n".join(filter(None, [read_text("-").rstrip("\n"), text]))
    if not text.strip():
        raise InvalidOptionError("The prompt is empty. Give some text.")
    return text if args.raw else text.rstrip()  # how a file or a pipe ends is not part of a message


def _has_piped_input() -> bool:
    """False for a terminal or a socket, which a supervisor may leave open and silent."""
    with suppress(OSError, ValueError):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False
