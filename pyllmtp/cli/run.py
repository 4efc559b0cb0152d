"""Answer one prompt, then print speed and acceptance."""

import argparse
import sys

from pyllmtp.cli.flags import add_flags, given
from pyllmtp.cli.terminal import print_stream, read_text, summary
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.options import EngineOptions, RequestOptions, resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="A GGUF file, or owner/repo[:quant] on Hugging Face.")
    parser.add_argument("prompt", nargs="?", help="Default: standard input.")
    parser.add_argument("-f", "--file", help="Read the prompt from this file.")
    parser.add_argument("--raw", action="store_true", help="Continue the text; no chat template.")
    add_flags(parser, RequestOptions, "request")
    add_flags(parser, EngineOptions, "engine")


def main(args: argparse.Namespace) -> None:
    text, request = _prompt(args), given(args, RequestOptions)
    resolve(RequestOptions, request)  # before a load that may take minutes
    with Engine(args.model, progress=True, **given(args, EngineOptions)) as engine:
        prompt = text if args.raw else engine._question(text)
        _, stats = print_stream(engine.stream(prompt, **request))
    print(summary(stats), file=sys.stderr)


def _prompt(args: argparse.Namespace) -> str:
    if args.prompt and args.file:
        raise InvalidOptionError("Give the prompt as an argument or with --file, not both.")
    if args.prompt is None and not args.file and sys.stdin.isatty():
        raise InvalidOptionError("Give a prompt: as an argument, with --file, or through a pipe.")
    text: str = read_text(args.file or "-") if args.prompt in (None, "-") else args.prompt
    if not text.strip():
        raise InvalidOptionError("The prompt is empty. Give some text.")
    return text
