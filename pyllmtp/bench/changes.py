"""What differs from a baseline, in words."""

from collections.abc import Iterator, Mapping
from typing import Any


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    if changes := list(_changes(before, now)):
        return f"Changed since the baseline: {'; '.join(changes)}."
    return "Nothing that the baseline records of the build, the placement or the options differs."


def _changes(
    before: Mapping[str, Any], now: Mapping[str, Any], whole: bool = False
) -> Iterator[str]:
    """Unless `whole`, a name that the baseline lacks is one that its version did not record."""
    for name in {**before, **now} if whole else before.keys() & now.keys():
        old, new = before.get(name, "not given"), now.get(name, "not given")
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from _changes(old, new, whole=True)
        elif str(old) != str(new):
            yield f"{name} was {old} and is {new}"
