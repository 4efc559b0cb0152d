"""Limits on JSON, patterns and grammars. llama.cpp parses them recursively, and could overflow."""

import math
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from pyllmtp.errors import InvalidOptionError

MAX_NESTING = 64
_MAX_RULES = 4096
_LITERALS = re.compile(r'\\.|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*+\]?|#.*')
_ESCAPES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?")


def checked_json(value: Any, what: str, depth: int = 0) -> Any:
    """Check `value`, and return a copy made of plain lists and dicts."""
    if depth > MAX_NESTING:
        raise InvalidOptionError(f"{what} is nested over {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        if isinstance(pattern := value.get("pattern"), str):
            _check_groups(_ESCAPES.sub("", pattern), f"A pattern in {what.lower()}")
        if depth < 2 and sum(len(v) for v in value.values() if isinstance(v, Mapping)) > _MAX_RULES:
            raise InvalidOptionError(f"{what} has over {_MAX_RULES} entries. Shorten it.")
        return {key: checked_json(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [checked_json(item, what, depth + 1) for item in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InvalidOptionError(f"{what} holds {value!r:.60}, which is not JSON.")


def checked_grammar(grammar: str) -> str:
    bare = _LITERALS.sub("", grammar)
    _check_groups(bare, "The grammar")
    if "\0" in grammar or bare.count("::=") > _MAX_RULES:
        raise InvalidOptionError(f"A grammar may have {_MAX_RULES} rules, and no NUL character.")
    return grammar


def _check_groups(text: str, what: str) -> None:
    steps = (1 if bracket == "(" else -1 for bracket in re.findall(r"[()]", text))
    if max(accumulate(steps, lambda depth, step: max(0, depth + step)), default=0) > MAX_NESTING:
        raise InvalidOptionError(f"{what} is nested over {MAX_NESTING} deep. Flatten it.")
