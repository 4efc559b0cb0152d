"""docs/options.md follows options.py. After changing an option: python -m tests.test_docs"""

import re
from typing import Literal, get_args, get_origin, get_type_hints

from pyllmtp.cli.flags import flags_of
from pyllmtp.models.demo import demo_model
from pyllmtp.options import ChatOptions, EngineOptions, declared
from tests.makers import ROOT

PAGE = ROOT / "docs/options.md"
INTRO = """# Options

Pass engine options to `Engine(...)`, and request options to any call that writes. The flags are
those of `pyllmtp run`; most are also llama-server's. An unknown or invalid option raises
`InvalidOptionError`. A list may be given as one string with commas. Where the model file has
sampling defaults, they replace the ones here.

This page is made from `pyllmtp/options.py` by `python -m tests.test_docs`.
"""


def options_page():
    lines = [INTRO]
    for title, kind in ("Engine", EngineOptions), ("Request", ChatOptions):
        lines += [f"## {title}\n", "| Option | Flags | Default | Meaning |", "|---|---|---|---|"]
        for name, option in declared(kind).items():
            flags = " ".join(f"`{flag}`" for flag in flags_of(kind, name))
            hint = get_type_hints(kind)[name]
            values = get_args(hint) if get_origin(hint) is Literal else ()
            choices = f" One of {', '.join(f'`{v}`' for v in values)}." if values else ""
            lines.append(f"| `{name}` | {flags} | `{option.default!r}` | {option.help}{choices} |")
        lines.append("")
    return "\n".join(lines)


def test_the_options_page_is_current():
    assert PAGE.read_text("utf-8") == options_page()


def test_the_readmes_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    exec(re.sub(r'"unsloth/[^"]+"', repr(str(demo_model())), example))
    assert "return" in capsys.readouterr().out


if __name__ == "__main__":
    PAGE.write_text(options_page(), "utf-8")
