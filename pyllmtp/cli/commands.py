"""Parses the command line, and runs the command that it names."""

import argparse
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from pyllmtp import __version__
from pyllmtp.cli import bench, chat, check, convert, demo, doctor, inspect, run, serve, tune, worker
from pyllmtp.cli.launch import checked_flags
from pyllmtp.cli.log import set_up_log
from pyllmtp.errors import PyllmtpError
from pyllmtp.llama import LLAMA_COMMIT

_COMMANDS = {
    "demo": demo,
    "run": run,
    "chat": chat,
    "serve": serve,
    "bench": bench,
    "tune": tune,
    "inspect": inspect,
    "convert": convert,
    "doctor": doctor,
    "check": check,
    "worker": worker,
}
_VERSION = f"pyllmtp {__version__} (llama.cpp {LLAMA_COMMIT:.7})"


def run_command(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="pyllmtp", description="llama.cpp with MTP drafting.")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {}
    for name, module in _COMMANDS.items():
        parsers[name] = command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.add_argument("-v", "--verbose", action="store_true", help="Show llama.cpp's log.")
        command.add_argument("--usage", action="help", help=argparse.SUPPRESS)
    for each in parser, *parsers.values():
        each.add_argument("--version", action="version", version=_VERSION)
    name, *rest = argv or ["--help"]
    if name not in parsers:
        parser.parse_args([name])  # prints help or an error, and exits
    try:
        args = _parse(parsers[name], _COMMANDS[name], rest)
        set_up_log(args)
        _COMMANDS[name].main(args)
    except PyllmtpError as error:
        print(f"pyllmtp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `pyllmtp run ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parse(
    parser: argparse.ArgumentParser, command: ModuleType, arguments: list[str]
) -> argparse.Namespace:
    command.add_arguments(parser)
    if parser.get_default("takes_launch_line"):
        parser.usage = f"%(prog)s {getattr(command, 'USAGE', 'MODEL')} [flags]"
        arguments = checked_flags(parser, arguments)
    inherited = serve.more_arguments(parser, arguments) if command is serve else []
    given = argparse.Namespace(parser=parser, inherited=inherited, typed=arguments)
    return parser.parse_intermixed_args(inherited + arguments, given)
