"""Examples run, and options.md is current. After changing an option: python -m tests.test_docs"""

import re
import runpy
import shlex
import sys

import pytest

from pyllmtp.cli import main
from pyllmtp.cli.commands import _COMMANDS
from pyllmtp.cli.flags import choices_of, flags_of
from pyllmtp.cli.llama_flags import IGNORED, REFUSED, WORKS
from pyllmtp.cli.server_flags import SERVER_FLAGS
from pyllmtp.models.demo import demo_model
from pyllmtp.options import ChatOptions, EngineOptions, declared
from tests.makers import ROOT
from tests.server.running import client_for, launched

PAGE = ROOT / "docs/reference/options.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md"))]
INTRO = """# Options

Pass engine options to `Engine(...)`, and request options to any call that writes. The flags are
those of the commands; most are also llama-server's. An unknown or invalid option raises
`InvalidOptionError`. A list may be given as one string with commas. Where the model file has
sampling defaults, they replace the ones here.

This page is made from `pyllmtp/options/` and `pyllmtp/cli/` by `python -m tests.test_docs`.
"""


def options_page():
    lines = [INTRO]
    for title, kind in ("Engine", EngineOptions), ("Request", ChatOptions):
        lines += [f"## {title}\n", "| Option | Flags | Default | Meaning |", "|---|---|---|---|"]
        for name, option in declared(kind).items():
            spellings = *flags_of(kind, name), *option.none_flags.split()
            flags = " ".join(f"`{flag}`" for flag in spellings)
            values = choices_of(kind, name) if name != "flash_attn" else []
            choices = f" One of {', '.join(f'`{v}`' for v in values)}." if values else ""
            lines.append(f"| `{name}` | {flags} | `{option.default!r}` | {option.help}{choices} |")
        lines.append("")
    return "\n".join([*lines, *llama_server_flags()])


def llama_server_flags():
    def code(flags):
        return " ".join(f"`{flag}`" for flag in flags.split())

    for title, rows in [
        ("Flags of the server", [(row.flags, row.help) for row in SERVER_FLAGS]),
        ("More of llama-server's flags", [(row.flags, row.help) for row in WORKS]),
        ("Accepted and ignored", [(f"{r.switches} {r.with_values}", r.note) for r in IGNORED]),
        ("Refused", REFUSED),
    ]:
        yield from (f"## {title}\n", "| Flags | Meaning |", "|---|---|")
        yield from (*(f"| {code(flags)} | {text} |" for flags, text in rows), "")


def test_the_options_page_is_current():
    assert PAGE.read_text("utf-8") == options_page()


def test_links_lead_to_a_heading_or_a_file_and_the_readme_has_every_page():
    def links(page):
        found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
        return [((page.parent / (path or page)).resolve(), anchor) for path, anchor in found]

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.M)
        return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]

    for page in PAGES:
        for target, anchor in links(page):
            assert target.exists() and (not anchor or anchor in anchors(target)), page
    assert {*PAGES[1:]} <= {target for target, _ in links(PAGES[0])}


def examples(language):
    blocks = (
        (p, re.findall(rf"```{language}\n(.*?)```", p.read_text("utf-8"), re.S)) for p in PAGES
    )
    return {p.relative_to(ROOT).as_posix(): "\n".join(found) for p, found in blocks if found}


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "return"),
        ("docs/guides/python.md", "(?s)Bern.*name='Ada' age=36.*Rome"),
        ("docs/guides/llama-cpp-python.md", "Paris"),
        ("docs/internals/extending.md", "accepted"),
    ],
)
def test_the_python_examples_run(capsys, page, printed):
    code = re.sub(
        r'\.from_pretrained(\("[^"]+"), "[^"]+", n_gpu_layers=-1', r"\1", examples("python")[page]
    )
    exec(re.sub(r'"unsloth/[^"]+"', repr(str(demo_model())), code), {})
    assert re.search(printed, capsys.readouterr().out)


SCRIPTS = {
    "batch": "Japan is Tokyo",
    "chat": r"(?s)Paris.*Rome.*\([1-9]\d+ prompt tokens were cached",
    "extract": "name='Ada' age=36",
    "from_llama_cpp_python": "Paris",
    "generate": "(?s)return.*tokens a round",
    "logits_processor": r"\A[^eE]{40,}\Z",
}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_the_example_scripts_run(capsys, monkeypatch, script):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script))
    assert re.search(SCRIPTS[script.stem], capsys.readouterr().out)


def commands(text):
    return [shlex.split(line, comments=True)[1:] for line in re.findall(r"^pyllmtp .*", text, re.M)]


def test_the_readmes_commands_run(capsys):
    run, serve, bench = (
        ["demo" if word.startswith("unsloth/") else word for word in command]
        for command in commands(examples("sh")["README.md"])
    )
    assert main([*run, "-n", "8"]) == main([*bench, "--turns", "1", "--workloads", "chat"]) == 0
    assert "adaptive" in capsys.readouterr().out
    with launched(*serve[1:], "-c", 512, "--port", 0) as server, client_for(server.url) as http:
        assert http.get("/health").status_code == 200


def test_the_manuals_commands_parse(monkeypatch):
    parsed, every = [], commands("\n".join(examples("sh").values()))
    for module in _COMMANDS.values():
        monkeypatch.setattr(module, "main", parsed.append)
    assert not any(map(main, every)) and len(parsed) == len(every) > 10


if __name__ == "__main__":
    PAGE.write_text(options_page(), "utf-8")
