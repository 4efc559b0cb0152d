"""A progress bar on the terminal, for work that turns out to be slow."""

from typing import Never

from tqdm import tqdm

_DELAY = 0.5  # seconds


def progress_bar(title: str, total: int, is_wanted: bool, unit: str = "") -> "tqdm[Never]":
    """With no `unit` it shows only the share that is done."""
    return tqdm(
        desc=title,
        total=total,
        unit=unit,
        bar_format=None if unit else "{l_bar}{bar}| {elapsed}",
        disable=not is_wanted,
        delay=_DELAY,
        leave=False,
    )


def byte_counter(title: str) -> "tqdm[Never]":
    """It shows only on a terminal."""
    return tqdm(desc=title, unit="B", unit_scale=True, disable=None, leave=False)
