"""Download a small model, and answer a prompt without drafts and with them."""

import argparse

from pyllmtp.cli.launch import add_launch_flags, launch_of
from pyllmtp.cli.terminal import Printer, summary
from pyllmtp.engine import Engine

USAGE = "[PROMPT]"
_PROMPT = "Write a Python function that checks whether a number is prime, and explain it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=_PROMPT)
    add_launch_flags(
        parser, "A model of your own, in place of the demo model.", is_positional=False
    )


def main(args: argparse.Namespace) -> None:
    from pyllmtp.models.demo import REPO  # slow imports that no other command needs

    launch = launch_of(args, uses=())
    if not launch.models:
        print(f"The demo model is {REPO}. The first run downloads 270 MB.\n")
    print(f"> {args.prompt}")
    launch.engine.setdefault("n_ctx", 2048)
    with Engine(launch.model("demo"), progress=True, **launch.engine) as engine:
        engine.generate("Once upon a time", max_tokens=32)  # so that neither run starts cold
        messages = [{"role": "user", "content": args.prompt}]
        runs = []
        for title, n_max in ("With drafts", None), ("Without drafts", 0):
            print(f"\n--- {title} ---")
            chunks = engine.stream_chat(messages, max_tokens=200, temperature=0, n_max=n_max)
            stats = (printer := Printer()).show(chunks)
            runs.append((printer.text, stats))
            print(f"\n{summary(stats)}")
    (drafted_text, drafted), (plain_text, plain) = runs
    differs = "another text. `pyllmtp check` tells whether only rounding is the cause"
    verdict = "the same text" if drafted_text == plain_text else differs
    print(f"\nDrafting gave {drafted.decode_tps / plain.decode_tps:.2f}x the speed, and {verdict}.")
