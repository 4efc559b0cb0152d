"""What the router is told of one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ModelEntry:
    name: str
    source: Literal["cache", "models_dir", "preset"]
    arguments: Sequence[str]  # its launch line
    environment: Mapping[str, str] = field(default_factory=dict)  # of its process
    aliases: Sequence[str] = ()
    tags: Sequence[str] = ()
    is_listed: bool = True
    loads_on_startup: bool = False
    sleep_after: float | None = None  # idle seconds
    stop_timeout: float = 60  # seconds in which to save its conversations and exit
