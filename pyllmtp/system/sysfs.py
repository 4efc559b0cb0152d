"""What Linux says of the hardware."""

from pathlib import Path


def system_value(path: Path) -> str:
    """A file of /sys or /proc. It is empty where the system lacks or hides it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
