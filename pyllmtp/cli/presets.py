"""llama-server's presets: an INI file with a section of flags for each model."""

import argparse
import configparser
from typing import Any, NamedTuple

from pyllmtp.cli.environment import flag_of, flag_words, switch_value
from pyllmtp.cli.launch import REMEDIES
from pyllmtp.errors import InvalidOptionError
from pyllmtp.system.text_files import read_text

EVERY_MODEL = "*"
_TOP = "\0"  # the name of the lines before any section; read_text lets no file have it
_SWITCHES = "load-on-startup", "dedup-cache-models"


class Preset(NamedTuple):
    words: list[str]
    settings: dict[str, Any]  # those that are no flags


def read_presets(path: str, parser: argparse.ArgumentParser) -> dict[str, Preset]:
    ini = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes=(";", "#"), strict=False, interpolation=None
    )
    ini.optionxform = str  # type: ignore[assignment, method-assign]  # -c is not -C
    lines = [f"[{_TOP}]", *map(str.strip, read_text(path).split("\n"))]
    try:
        ini.read_file(lines)
    except configparser.ParsingError as error:
        raise InvalidOptionError(
            f"Line {error.errors[0][0] - 1} of {path} is neither [name] nor key = value."
        ) from None
    if dict(ini[_TOP]) not in ({}, {"version": "1"}):
        raise InvalidOptionError(
            f"Only `version = 1` may come before the first section of {path}. Put what holds for "
            f"every model under [{EVERY_MODEL}]."
        )
    sections = (name for name in ini.sections() if name != _TOP)
    return {name: _preset(ini[name], parser, f"[{name}] of {path}") for name in sections}


def _preset(
    section: configparser.SectionProxy, parser: argparse.ArgumentParser, place: str
) -> Preset:
    preset = Preset([], {})
    for key, value in section.items():
        name = key.lstrip("-").replace("_", "-")
        flags = [flag_of(key), f"--{name}", f"-{name}"]
        flag = next((f for f in flags if f in {*parser._option_string_actions, *REMEDIES}), None)
        if name in _SWITCHES and (is_on := switch_value(value)) is not None:
            preset.settings[name] = is_on
        elif name == "stop-timeout" and value.isdecimal():
            preset.settings[name] = int(value)
        elif flag and (words := flag_words(parser, flag, value)) is not None:
            preset.words.extend(words)
        else:
            remedy = "A key is a flag of `pyllmtp serve --help`, and a switch takes true or false."
            raise InvalidOptionError(
                f"`{key} = {value:.40}` in {place} is not valid. {REMEDIES.get(flag or '', remedy)}"
            )
    return preset
