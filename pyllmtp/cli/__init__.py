"""The `pyllmtp` command."""

import json
import platform
import sys
from collections.abc import Sequence

from pyllmtp import __version__


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        from pyllmtp.cli.commands import run_command
    except ImportError as error:
        _report_broken_install(argv, error)
        return 1
    return run_command(argv)


def _report_broken_install(argv: Sequence[str], error: ImportError) -> None:
    if list(argv[:1]) != ["doctor"]:
        print(f"pyllmtp: {error}", file=sys.stderr)
        return
    facts = {"pyllmtp": __version__, "python": platform.python_version()}
    facts |= {"system": platform.platform(), "problem": str(error)}
    lines = (f"{name + ':':10} {value}" for name, value in facts.items())
    print(json.dumps(facts, indent=2) if "--json" in argv else "\n".join(lines))
