"""What Linux says of the hardware."""

from pathlib import Path


def system_value(path: Path) -> str:
    """A file of /sys or /proc. It is empty where the system lacks or hides it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cgroup_folders(root: Path, controller: str = "") -> list[Path]:
    """This process's cgroup and those above it. Only version 1 has a tree for each `controller`."""
    lines = (line.split(":", 2) for line in system_value(root / "proc/self/cgroup").splitlines())
    own = Path(next((path[1:] for _, name, path in lines if name == controller), ""))
    return [root / "sys/fs/cgroup" / controller / group for group in (own, *own.parents)]
