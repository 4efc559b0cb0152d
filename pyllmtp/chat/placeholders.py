"""The text that the model sees for a part of the history that it cannot take as it is."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

_UNREADABLE = {"id", "type", "status", "cache_control", "caller", "signature", "image_url"}
_ENCODED_LENGTH = 200  # base64 and the like: this many characters, with no space or other script


def note(what: str, reason: object) -> str:
    return f"[{what} was left out: {str(reason).partition('. ')[0].rstrip('.')}.]"


def call_as_text(function: Mapping[str, Any]) -> str:
    return f"[Tool call] {function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}"


def part_as_text(part: Mapping[str, Any]) -> str:
    """For what a provider's own tools and features leave in a history."""
    text = "; ".join(_readable_values(part, ""))
    return f"[{part['type']}: {text}]" if text else f"[{part['type']} was left out.]"


def _readable_values(value: Any, name: str) -> Iterator[str]:
    if name in _UNREADABLE or name.endswith("_id") or name.startswith("encrypted"):
        return
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _readable_values(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _readable_values(item, name)
    elif value is not None:
        text = str(value)
        is_encoded = len(text) > _ENCODED_LENGTH and text.isascii() and " " not in text
        yield f"{name}={'(left out)' if is_encoded else text}"
