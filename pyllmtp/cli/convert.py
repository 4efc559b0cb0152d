"""Turn a model in safetensors into a GGUF file, with its MTP head."""

import argparse
from pathlib import Path

from pyllmtp.cli.extras import needs_extra
from pyllmtp.cli.signals import on_termination, unwind
from pyllmtp.models.conversion import QUANTS, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="owner/repo on Hugging Face, or a folder.")
    add(
        "--quant",
        type=str.upper,
        choices=QUANTS,
        default="Q4_K_M",
        metavar="TYPE",
        help=f"One of {', '.join(QUANTS)}. Default: Q4_K_M.",
    )
    add("--out", type=Path, default=Path(), help="A folder or a .gguf file. Default: this folder.")
    add("--revision", help="A branch, tag or commit of the repository.")


def main(args: argparse.Namespace) -> None:
    needs_extra("convert", "torch", "transformers", "sentencepiece")
    on_termination(unwind)
    print(convert(args.model, args.quant, args.out, args.revision))
