"""The models of a router, each with its launch line: from the cache, a folder and presets."""

import argparse
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pyllmtp.cli.environment import flag_of
from pyllmtp.cli.launch import say
from pyllmtp.cli.presets import EVERY_MODEL, Preset, read_presets
from pyllmtp.cli.server_flags import SERVER_DEFAULTS
from pyllmtp.errors import InvalidOptionError
from pyllmtp.models.listing import cached_models, models_in
from pyllmtp.models.locate import HubName, parse_name
from pyllmtp.router.entry import ModelEntry

Flags = dict[str, list[str]]  # the words of each flag, by its name in the parser
Source = Literal["cache", "models_dir", "preset"]

_NO_PRESET = Preset([], {})
_OF_A_PROCESS = {"max_queue", "sse_ping_interval", "slot_save_path", "slots", "embd_normalize"}
_OF_AN_ENTRY = {"alias", "tags", "sleep_idle_seconds", "hf_token"}
_ROUTERS_OWN = {*SERVER_DEFAULTS, "log_file", "timestamps"} - _OF_A_PROCESS - _OF_AN_ENTRY


def read_catalog(args: argparse.Namespace) -> list[ModelEntry]:
    """A preset overrides the environment, and the command line overrides both."""
    parser, cached = args.parser, cached_models()
    found: dict[str, tuple[Source, str]] = {name: ("cache", name) for name in cached}
    in_folder = models_in(Path(args.models_dir).expanduser().absolute()) if args.models_dir else {}
    found |= {name: ("models_dir", str(path)) for name, path in in_folder.items()}
    presets = read_presets(args.models_preset, parser) if args.models_preset else {}
    for name, preset in presets.items():
        _check_routers_own(name, _by_name(parser, preset.words))
    common = presets.pop(EVERY_MODEL, _NO_PRESET)

    entries, hidden = [], set[str]()
    for name in dict.fromkeys([*presets, *sorted(found)]):
        preset, (source, model) = presets.get(name, _NO_PRESET), found.get(name, ("preset", ""))
        flags: Flags = {"models": [f"--model={model or name}"]}
        for words in args.inherited, common.words, preset.words, args.typed:
            flags |= _by_name(parser, words)
        if not (model or "models" in _by_name(parser, preset.words) or _is_on_hub(name)):
            raise InvalidOptionError(
                f"[{name}] of {args.models_preset} names no model. Add `model = FILE` or "
                "`hf-repo = owner/repo` to it."
            )
        settings = common.settings | preset.settings
        entries.append(_entry(parser, name, source, flags, settings))
        if name in presets and settings.get("dedup-cache-models"):
            hidden |= _copies_used(parser.parse_args(entries[-1].arguments), cached) - {*presets}
    _check_names(entries, args.models_max)
    return [replace(entry, is_listed=entry.name not in hidden) for entry in entries]


def _by_name(parser: argparse.ArgumentParser, words: Iterable[str]) -> Flags:
    flags, rest = Flags(), iter(words)
    for word in filter("--".__ne__, rest):
        flag, equals, _ = word.partition("=")
        action = parser._option_string_actions.get(flag) or parser._option_string_actions[flag[:2]]
        takes_next = action.nargs != 0 and not equals and flag in action.option_strings
        flags.setdefault(action.dest, []).append(f"{word}={next(rest)}" if takes_next else word)
    return flags


def _entry(
    parser: argparse.ArgumentParser,
    name: str,
    source: Source,
    flags: Flags,
    settings: dict[str, Any],
) -> ModelEntry:
    own = parser.parse_args([word for key in _OF_AN_ENTRY for word in flags.get(key, ())])
    passed_on = (words for key, words in flags.items() if key not in _ROUTERS_OWN | _OF_AN_ENTRY)
    environment = {key: value for key, value in os.environ.items() if not flag_of(key)}
    return ModelEntry(
        name,
        source,
        [word for words in passed_on for word in words],
        environment | ({"HF_TOKEN": own.hf_token} if "hf_token" in own else {}),
        own.alias,
        own.tags,
        loads_on_startup=settings.get("load-on-startup", False),
        sleep_after=own.sleep_idle_seconds if own.sleep_idle_seconds > 0 else None,
        stop_timeout=settings.get("stop-timeout", ModelEntry.stop_timeout),
    )


def _is_on_hub(name: str) -> bool:
    return isinstance(parse_name(name), HubName)


def _copies_used(launch: argparse.Namespace, cached: Iterable[str]) -> set[str]:
    """A name with no quant stands for any of its repository's."""
    used = {name.lower() for name in [*launch.models, getattr(launch, "draft_model", "")]}
    return {name for name in cached if used & {name.lower(), name.lower().partition(":")[0]}}


def _check_routers_own(section: str, flags: Flags) -> None:
    for key in sorted(flags.keys() & _ROUTERS_OWN):
        problem = f"{flags[key][0].partition('=')[0]} in [{section}] holds for the whole router"
        if key.startswith(("api_key", "ssl")):
            raise InvalidOptionError(f"{problem}. Move it to the command line.")
        say(f"pyllmtp: {problem}, so it is ignored there. Move it to the command line.")


def _check_names(entries: list[ModelEntry], max_loaded: int) -> None:
    owners = {entry.name: entry.name for entry in entries}
    for entry in entries:
        for alias in entry.aliases:
            if owners.setdefault(alias, entry.name) != entry.name:
                raise InvalidOptionError(
                    f"{owners[alias]} and {entry.name} are both called {alias}. Give each model "
                    "its own alias, in its section of --models-preset."
                )
    if 0 < max_loaded < sum(entry.loads_on_startup for entry in entries):
        raise InvalidOptionError(
            f"More than {max_loaded} models have load-on-startup. Raise --models-max."
        )
