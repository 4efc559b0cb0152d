"""Show a model's head and projector, and the memory they would take, without loading them."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from pyllmtp.cli.launch import add_launch_flags, launch_of
from pyllmtp.llama.model import choose_kernels
from pyllmtp.load.attempts import load_what_works
from pyllmtp.load.engine_files import find_with_options, wants_head
from pyllmtp.load.kernel_coverage import KernelCoverage
from pyllmtp.load.plan import free_memory, gib, why_it_cannot_fit
from pyllmtp.models.file import ModelFile

_PARTS = "weights", "cache", "compute", "head", "other"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON, with sizes in bytes.")
    add_launch_flags(parser)


def main(args: argparse.Namespace) -> None:
    launch = launch_of(args, uses=())
    with tempfile.TemporaryDirectory() as folder:
        stand_ins = None if launch.engine.get("update") else Path(folder)
        found, options = find_with_options(launch.model(), launch.engine, stand_ins)
        files, plan, _ = load_what_works(found, options, lambda files, plan: None)

    def name_of(file: ModelFile | None) -> str | None:
        """One that is not downloaded has its name on the hub."""
        return str(file.path).removeprefix(folder + os.sep) if file else None

    problem = why_it_cannot_fit(plan, options)
    why_no_head = None if files.head else files.model.why_no_head
    if not wants_head(options):
        why_no_head = "spec_type leaves it out"
    memory = {
        name: {part: plan.memory[name][part] for part in _PARTS}
        | {"total": plan.memory[name].total(), "free": free}
        for name, free in free_memory(plan.placement).items()
    }
    coverage = KernelCoverage.of(files.model, choose_kernels(options["kernels"]))
    facts = {
        "model": name_of(files.model),
        "architecture": files.model.architecture,
        "head": name_of(files.head),
        "why_no_head": why_no_head,
        "head_problem": files.head_problem,
        "drafter": name_of(files.drafter),
        "mmproj": name_of(files.projector),
        "kernels": coverage.kernels,
        "kernel_share": coverage.share,
        "n_ctx": plan.n_ctx,
        "n_gpu_layers": plan.placement.n_gpu_layers if plan.placement.devices else 0,
        "memory": memory,
        "fits": not problem,
        "warnings": [*plan.warnings, *filter(None, [problem])],
    }
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    no_head = f"none: {files.head_problem or why_no_head}"
    head = "usable, in the file" if files.head_inside else facts["head"] or no_head
    print(f"model:    {facts['model']} ({files.model.architecture})\nMTP head: {head}")
    if files.drafter:
        print(f"drafter:  {facts['drafter']} ({files.drafter.spec_type})")
    if files.projector:
        print(f"mmproj:   {facts['mmproj']}")
    print(f"kernels:  {coverage}")
    print(f"context:  {plan.n_ctx} tokens, {options['cache_type_k']}/{options['cache_type_v']}\n")
    print(f"{'device':9}", *(f"{part:>10}" for part in memory["CPU"]))
    for name, sizes in memory.items():
        print(f"{name:9}", *(f"{gib(size):>10}" for size in sizes.values()))
    for warning in filter(None, [*plan.warnings, problem]):
        print(f"\n{warning}")
