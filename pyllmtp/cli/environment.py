"""llama-server's environment variables."""

import argparse
import os

from pyllmtp.cli.launch import REMEDIES
from pyllmtp.cli.llama_flags import VARIABLES
from pyllmtp.errors import InvalidOptionError

_PREFIX = "LLAMA_ARG_"
_OTHERS = {"LLAMA_API_KEY": "--api-key", "MTMD_BACKEND_DEVICE": "--mmproj-device"}
_TRUE, _FALSE = ("1", "true", "on", "enabled"), ("0", "false", "off", "disabled")


def flag_of(variable: str) -> str | None:
    if (name := variable.removeprefix(_PREFIX)) == variable:
        return _OTHERS.get(variable)
    return VARIABLES.get(name, f"--{name.lower().replace('_', '-')}")


def environment_flags(parser: argparse.ArgumentParser, has_model: bool) -> list[str]:
    """The flags that the variables stand for. They go first, so that real flags override them."""
    actions, flags = parser._option_string_actions, []
    for variable, value in sorted(os.environ.items()):
        if not value or not (flag := flag_of(variable)):
            continue
        if (words := flag_words(parser, flag, value)) is None:
            remedy = REMEDIES.get(flag, "Unset it.")
            raise InvalidOptionError(f"serve has no {variable}={value}. {remedy}")
        flags += words * (not (has_model and flag in actions and actions[flag].dest == "models"))
    return flags


def flag_words(parser: argparse.ArgumentParser, flag: str, value: str) -> list[str] | None:
    """A flag with a value as one word, or a switch that is on or off. None if it is not valid."""
    actions = parser._option_string_actions
    action, is_on = actions.get(flag), switch_value(value)
    if action and action.nargs != 0:
        return [f"{flag}={value}"]
    if action and is_on:
        return [flag]
    if is_on is not False or not (action or flag in REMEDIES):
        return None
    spellings = [flag, *(action.option_strings if action else ())]
    name = next((spelling for spelling in spellings if spelling.startswith("--")), flag)
    opposite = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
    return [opposite] * (opposite in actions)


def switch_value(text: str) -> bool | None:
    return True if text.lower() in _TRUE else False if text.lower() in _FALSE else None
