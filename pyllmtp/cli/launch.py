"""A launch line: a model and llama-server's flags. Each command that loads a model takes one."""

import argparse
import os
import re
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

from pyllmtp.cli.flags import add_flags, given
from pyllmtp.cli.llama_flags import IGNORED, REFUSED, WORKS, Works
from pyllmtp.cli.server_flags import SERVER_DEFAULTS, SERVER_FLAGS
from pyllmtp.cli.vllm import is_vllms, translation
from pyllmtp.errors import InvalidOptionError
from pyllmtp.llama.devices import local_devices
from pyllmtp.models.locate import HubName, parse_name
from pyllmtp.options import MAX_DEPTH, EngineOptions, RequestOptions, resolve

MODEL_HELP = "A GGUF file, owner/repo[:quant] on Hugging Face, or `demo`."
REMEDIES = {flag: row.remedy for row in REFUSED for flag in row.flags.split()}
_SECRET_FLAGS = "--api-key", "-hft", "--hf-token"
_MODEL_FLAGS = "-m", "--model", "-hf", "-hfr", "--hf-repo"


class Launch(NamedTuple):
    models: list[str]
    engine: dict[str, Any]  # the options that were given
    request: dict[str, Any]

    def model(self, default: str = "") -> str:
        if len(self.models) > 1:
            raise InvalidOptionError(
                f"{' and '.join(self.models)} were both given. Give one model. To serve several, "
                "use --models-dir or --models-preset."
            )
        if not (model := next(iter(self.models), default)):
            raise InvalidOptionError("Give a model: as an argument, with -m, or with -hf.")
        return model


def add_launch_flags(
    parser: argparse.ArgumentParser, model_help: str = MODEL_HELP, *, is_positional: bool = True
) -> None:
    """The flags of a server show only in the help of `serve`."""
    serves = parser.prog.endswith(" serve")
    parser.set_defaults(takes_launch_line=True)
    if is_positional:
        parser.add_argument("name", nargs="?", metavar="MODEL", help=model_help)
    how: dict[str, Any] = {"action": "append", "default": [], "metavar": "MODEL"}
    parser.add_argument(
        *_MODEL_FLAGS, dest="models", help="The same." if is_positional else model_help, **how
    )
    _add_rows(parser, "server", SERVER_FLAGS, serves)
    add_flags(parser, RequestOptions, "defaults of a request" if serves else "request")
    add_flags(parser, EngineOptions, "engine")
    _add_rows(parser, "more of llama-server's flags", WORKS, True)
    add = parser.add_argument_group("accepted and ignored, with a note").add_argument
    for row in IGNORED:
        for flags, nargs in (row.switches, 0), (row.with_values, None):
            if flags:
                text = row.note if serves else argparse.SUPPRESS
                add(*flags.split(), action=_Note, nargs=nargs, const=row.note, help=text)


def checked_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> list[str]:
    """Exit with the name of any flag that we lack. argparse would read -nkvo as -n with a value."""
    known, spelled, lacking = parser._option_string_actions, [], []
    for i, word in enumerate(arguments):
        flag = re.fullmatch(r"(--[a-zA-Z][\w.-]*|-[a-zA-Z][a-zA-Z_-]*)(=.*)?", word, re.DOTALL)
        if flag and "--" not in arguments[:i]:
            name = flag[1].replace("_", "-")
            word = name + (flag[2] or "")
            lacking += [name] * (name not in known)
        spelled.append(word)
    if is_vllms(lacking):
        parser.exit(2, f"pyllmtp: {translation(spelled, known)}\n")
    if lacking:
        unknown = [flag for flag in lacking if flag not in REMEDIES]
        lines = [
            f"{flag} is not supported. {REMEDIES[flag]}" for flag in lacking if flag in REMEDIES
        ]
        command = parser.prog.partition(" ")[2]
        lines += [f"{command} has no {', '.join(unknown)}. See `{parser.prog} --help`."] * bool(
            unknown
        )
        parser.exit(2, "".join(f"pyllmtp: {line}\n" for line in lines))
    return spelled


def launch_of(args: argparse.Namespace, uses: Collection[str] | None = None) -> Launch:
    """`uses` are the request and server options that the command takes, if it is not all."""
    values = vars(args)
    if values.get("list_devices"):
        print("\n".join(f"{d.name}: {d.description.strip()}" for d in local_devices()))
        sys.exit(0)
    if token := values.get("hf_token"):
        os.environ["HF_TOKEN"] = token
    if folder := values.get("video_ffmpeg_dir"):
        os.environ["PATH"] = folder + os.pathsep + os.environ.get("PATH", "")
    launch = Launch(_models(args), _engine_options(args), _request_options(args))
    resolve(EngineOptions, launch.engine)  # before a load that may take minutes
    if uses is not None:
        others = [*(values.keys() & SERVER_DEFAULTS), *launch.request]
        if unused := sorted(name.replace("_", "-") for name in others if name not in uses):
            say(f"pyllmtp: this command does not use --{', --'.join(unused)}.")
    return launch


def without_secrets(arguments: list[str]) -> list[str]:
    words = list(arguments)
    for i, word in enumerate(arguments):
        flag, equals, _ = word.partition("=")
        if flag.replace("_", "-") in _SECRET_FLAGS:
            words[i + (not equals)] = f"{flag}=KEY" if equals else "KEY"
    return words


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class _Note(argparse.Action):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords.update(default=argparse.SUPPRESS, metavar="X")
        super().__init__(*arguments, **keywords)

    def __call__(self, *arguments: Any) -> None:
        say(f"pyllmtp: {arguments[-1]} is accepted and ignored. {self.const}")


def _add_rows(parser: argparse.ArgumentParser, title: str, rows: list[Works], shown: bool) -> None:
    add = parser.add_argument_group(title).add_argument
    for flags, text, how in rows:
        add(
            *flags.split(),
            default=argparse.SUPPRESS,
            help=text if shown else argparse.SUPPRESS,
            **how,
        )


def _models(args: argparse.Namespace) -> list[str]:
    models = list(dict.fromkeys(filter(None, [getattr(args, "name", None), *args.models])))
    if not (file := getattr(args, "hf_file", None)) or not models:
        return models
    name = parse_name(models[-1])
    if not isinstance(name, HubName) or name.file:
        raise InvalidOptionError("--hf-file needs a repository. Give it with -hf owner/repo.")
    return [*models[:-1], f"{name.repo}/{file}"]


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    options, mmap = given(args, EngineOptions), getattr(args, "mmap", None)
    if "mlock" in args:
        options["load_mode"] = "mlock" if mmap is False else "mmap+mlock"
    elif mmap is not None:
        options["load_mode"] = "mmap" if mmap else "none"
    if options.get("n_parallel") == "-1":
        del options["n_parallel"]
    if str(depth := options.get("n_max")).isdigit() and int(str(depth)) > MAX_DEPTH:
        say(f"pyllmtp: a drafter proposes at most {MAX_DEPTH} tokens, and not {depth}.")
        options["n_max"] = MAX_DEPTH
    if "lora_off" in args:
        entries = options.get("lora", ())
        options["lora"] = [(entry if isinstance(entry, str) else entry[0], 0) for entry in entries]
    return options


def _request_options(args: argparse.Namespace) -> dict[str, Any]:
    flagged = given(args, RequestOptions)
    options = {k: v for k, v in resolve(RequestOptions, flagged).items() if k in flagged}
    variables = {"preserve_reasoning": args.preserves} if "preserves" in args else {}
    if getattr(args, "reasoning", "auto") != "auto":
        variables["enable_thinking"] = args.reasoning == "on"
    if variables:
        own: Any = options.get("chat_template_kwargs") or {}
        options["chat_template_kwargs"] = variables | own
    if not getattr(args, "prefills", True):
        options["continue_final_message"] = False
    return options
