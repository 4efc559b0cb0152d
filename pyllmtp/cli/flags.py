"""Command-line flags, made from the declarations in options/. Values are checked there too."""

import argparse
import functools
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pyllmtp.errors import InvalidOptionError
from pyllmtp.options import ChatOptions, EngineOptions, RequestOptions, declared
from pyllmtp.options.base import Option
from pyllmtp.system.text_files import read_text

# A request's n_max and adaptive need no flags, since the engine's flags of those names serve.
_NO_REQUEST_FLAGS = """n_max adaptive logprobs post_sampling_probs logits_processor
stopping_criteria lora_scales id_slot cache_salt""".split()
_NOT_FLAGS = {EngineOptions: {"progress", "draft_sources"}, RequestOptions: {*_NO_REQUEST_FLAGS}}
_NOT_FLAGS[ChatOptions] = _NOT_FLAGS[RequestOptions] | {*declared(ChatOptions)} - {
    *declared(RequestOptions)
}
_ALSO_FROM_FILE = "chat_template", "grammar", "json_schema", "prediction"
_WORD_FOR_NONE = {
    "draft_vocab": "all",
    "draft_window": "all",
    "reasoning_effort": "default",
    "n_threads": "-1",
    "n_threads_batch": "-1",
    "n_gpu_layers": "auto",
    "n_gpu_layers_draft": "auto",
}

_hints = functools.cache(get_type_hints)


def listed(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def _bias(text: str) -> tuple[int, float]:
    cut = next((i for i, char in enumerate(text) if char in "+-"), 0)
    try:
        return int(text[:cut]), float(text[cut:])
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 15043+1 or 15043-inf") from None


def _breakers(text: str) -> list[str]:
    return [] if text == "none" else [text.replace(r"\n", "\n").replace(r"\t", "\t")]


_HOW: dict[str, dict[str, Any]] = {
    "fit": {"choices": ["on", "off"]},
    "stop": {"action": "append", "metavar": "TEXT"},
    "logit_bias": {"action": "append", "metavar": "ID(+/-)BIAS", "type": _bias},
    "dry_sequence_breakers": {"action": "extend", "metavar": "TEXT", "type": _breakers},
    "override_tensor": {"action": "extend", "metavar": "RULES", "type": listed},
    "override_kv": {"action": "extend", "metavar": "KEY=TYPE:VALUE", "type": listed},
    "lora": {"action": "extend", "metavar": "FILES", "type": listed},
}


def flags_of(kind: type, name: str) -> list[str]:
    if name in _NOT_FLAGS[kind]:
        return []
    return list(dict.fromkeys([*declared(kind)[name].flags.split(), f"--{name.replace('_', '-')}"]))


def choices_of(kind: type, name: str) -> list[str]:
    """The words that an option takes, if it takes only some."""
    hint = _hints(kind)[name]
    if name == "flash_attn":
        return ["on", "off", "auto"]
    members = get_args(hint) if get_origin(hint) is Union else [hint]
    literals = [member for member in members if member is not NoneType]
    is_closed = all(get_origin(member) is Literal for member in literals)
    return [word for member in literals for word in get_args(member)] if is_closed else []


def _is_switch(name: str, option: Option) -> bool:
    return name not in _HOW and isinstance(option.default, bool)


def add_flags(parser: argparse.ArgumentParser, kind: type, title: str) -> None:
    group = parser.add_argument_group(title)
    for name, option in declared(kind).items():
        how = _HOW.get(name, {"metavar": "X"})
        if _is_switch(name, option):
            how = {"action": argparse.BooleanOptionalAction}
        elif choices := choices_of(kind, name):
            how = {"metavar": "{" + ",".join(choices) + "}"}
        shown = ";".join(option.default) if isinstance(option.default, tuple) else option.default
        is_obvious = option.default is None or option.default is False
        text = option.help.replace("None is all", "or `all`") + f" Default: {shown}." * (
            not is_obvious
        )
        if flags := flags_of(kind, name):
            group.add_argument(*flags, dest=name, default=argparse.SUPPRESS, help=text, **how)
        if option.none_flags:
            group.add_argument(
                *option.none_flags.split(),
                dest=name,
                action="store_const",
                const=None,
                default=argparse.SUPPRESS,
                help=f"Turn {flags[-1]} off.",
            )
        if name in _ALSO_FROM_FILE:
            short = ["-jf"] * (name == "json_schema")
            group.add_argument(
                *short, f"{flags[-1]}-file", metavar="FILE", help="The same, from a file."
            )


def given(args: argparse.Namespace, kind: type) -> dict[str, Any]:
    """The options of this kind that were on the command line."""
    values = {
        name: None if name in _WORD_FOR_NONE and value == _WORD_FOR_NONE[name] else value
        for name, value in vars(args).items()
        if name in declared(kind) and name not in _NOT_FLAGS[kind]
    }
    for name in _ALSO_FROM_FILE:
        if name in declared(kind) and (path := getattr(args, f"{name}_file", None)):
            if not (text := read_text(path)).strip() and name != "prediction":
                raise InvalidOptionError(f"{path} is empty. Put the {name} in it.")
            values[name] = text
    if "logit_bias" in values:
        values["logit_bias"] = dict(values["logit_bias"] or ())
    for name in "n_gpu_layers", "n_gpu_layers_draft":
        if values.get(name) == "all":
            values[name] = -1
    return values


def as_flags(options: dict[str, Any]) -> list[str]:
    words = {True: "on", False: "off"}
    flags = []
    for name, value in options.items():
        text = words[value] if isinstance(value, bool) else value
        flag = next(flag for flag in flags_of(EngineOptions, name) if flag.startswith("--"))
        if _is_switch(name, declared(EngineOptions)[name]):
            flags.append(flag if value else flag.replace("--", "--no-"))
        else:
            flags += [flag, ",".join(map(str, text)) if isinstance(text, list) else str(text)]
    return flags
