"""Show how a model would be placed and whether it fits, without loading or downloading it."""

import argparse
import json
import os
import re
import shlex
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from pyllmtp.bench.report import for_terminal
from pyllmtp.cli.flags import as_flags, listed
from pyllmtp.cli.launch import add_launch_flags, launch_of, without_secrets
from pyllmtp.cli.log import each_message_once
from pyllmtp.errors import InvalidOptionError, ModelLoadError
from pyllmtp.llama.model import choose_kernels
from pyllmtp.load.attempts import load_what_works
from pyllmtp.load.engine_files import find_with_profile, wants_head
from pyllmtp.load.free_memory import Described
from pyllmtp.load.kernel_coverage import KernelCoverage
from pyllmtp.load.plan import LoadPlan, make_plan
from pyllmtp.load.plan_messages import (
    decisions,
    free_bytes,
    gib,
    plan_warnings,
    verdict,
    why_it_cannot_fit,
)
from pyllmtp.models.choice import model_names
from pyllmtp.models.file import ModelFile
from pyllmtp.models.locate import HubName, parse_name
from pyllmtp.models.repository import Repository
from pyllmtp.options import EngineOptions, resolve

Facts = dict[str, Any]
_PARTS = "weights", "cache", "compute", "head", "other"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_own_flags(parser)
    add_launch_flags(parser)


def _add_own_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON, with sizes in bytes.")
    parser.add_argument(
        "--device-memory",
        type=lambda text: [*map(_size, listed(text) or [text])],
        default=[],
        metavar="SIZES",
        help="Plan for cards with this much free, such as 8G or 32G,32G, in place of those here. "
        "For owner/repo, also list which of its quants fit.",
    )
    parser.add_argument("--host-memory", type=_size, metavar="SIZE", help="The same for the host.")


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([MGT])(?:i?B)?", text, re.IGNORECASE)
    if not found or float(found[1]) < 0.01:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it like 8G or 7000M.")
    return int(float(found[1]) * 2 ** {"M": 20, "G": 30, "T": 40}[found[2].upper()])


@each_message_once()
def main(args: argparse.Namespace) -> None:
    launch = launch_of(args, uses=())
    described = Described(args.device_memory, args.host_memory)
    if len(described.cards) > 16:
        raise InvalidOptionError("--device-memory takes at most 16 cards.")
    quants, facts = _quants(launch.model(), launch.engine, described), Facts()
    try:
        plan, facts = _inspected(launch.model(), launch.engine, described)
    except ModelLoadError:
        if not quants:  # otherwise it only lacks a default quant
            raise
    else:
        facts["launch_line"] = _launch_line(args.typed, facts["chosen"])
    if args.json:
        print(json.dumps(facts | ({"quants": quants} if quants else {}), indent=2))
        return
    sections = _sections(plan, facts) if facts else []
    print(*sections, *[_quant_table(quants)] * bool(quants), sep="\n\n")


def _inspected(model: str, flagged: Facts, described: Described) -> tuple[LoadPlan, Facts]:
    with tempfile.TemporaryDirectory() as folder:
        stand_ins = None if flagged.get("update") else Path(folder)
        found, given = find_with_profile(model, flagged, stand_ins)
        planner = partial(make_plan, given=given, described=described)
        plan, _ = load_what_works(found, planner, lambda plan: None)

    def name_of(file: ModelFile | None) -> str | None:
        """One that is not downloaded has its name on the hub."""
        return str(file.path).removeprefix(folder + os.sep) if file else None

    files, problem = plan.files, why_it_cannot_fit(plan)
    why_no_head = None if files.head else files.model.why_no_head
    if not wants_head(plan.options):
        why_no_head = "the context needs its room" if found.head else "spec_type leaves it out"
    memory = {
        name: {part: plan.memory[name][part] for part in _PARTS}
        | {"total": plan.memory[name].total(), "free": free}
        for name, free in free_bytes(plan).items()
    }
    n_gpu_layers = plan.placement.n_gpu_layers if plan.free.cards else 0
    coverage = KernelCoverage.of(files.model, choose_kernels(plan.options["kernels"]))
    return plan, {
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
        "n_ubatch": plan.settings.n_ubatch,
        "n_gpu_layers": n_gpu_layers,
        "n_host_expert_layers": plan.n_host_expert_layers,
        "moe_cache_mib": plan.options["moe_cache_mib"],
        "chosen": {k: v for k, v in given.items() if k not in flagged} | plan.chosen,
        "memory": memory,
        "fits": not problem,
        "lacks_memory": bool(problem) or plan.lacks_memory,
        "verdict": verdict(plan),
        "warnings": [*plan.warnings, problem] if problem else plan_warnings(plan),
    }


def _launch_line(arguments: list[str], chosen: Facts) -> str:
    _add_own_flags(own := argparse.ArgumentParser(add_help=False, allow_abbrev=False))
    others = own.parse_known_args(without_secrets(arguments))[1]
    return shlex.join(["pyllmtp", "serve", *others, *as_flags(chosen)])


def _sections(plan: LoadPlan, facts: Facts) -> list[str]:
    files, decided = plan.files, decisions(plan)
    no_head = f"none: {facts['head_problem'] or facts['why_no_head']}"
    lines = {
        "model": f"{facts['model']} ({facts['architecture']})",
        "MTP head": "usable, in the file" if files.head_inside else facts["head"] or no_head,
        "drafter": files.drafter and f"{facts['drafter']} ({files.drafter.spec_type})",
        "mmproj": facts["mmproj"],
        "kernels": KernelCoverage.of(files.model, facts["kernels"]),
        "context": decided["context"],
        "weights": decided["weights"],
        "verdict": facts["verdict"],
    }
    memory = [[name, *map(gib, sizes.values())] for name, sizes in facts["memory"].items()]
    return [
        "\n".join(f"{title + ':':9} {text}" for title, text in lines.items() if text),
        for_terminal([["device", *facts["memory"]["CPU"]], *memory]),
        *facts["warnings"],
        *[f"The plan as a launch line:\n{facts['launch_line']}"] * facts["fits"],
    ]


def _quants(model: str, flagged: Facts, described: Described) -> list[Facts]:
    """If memory is described, and a repository is named with no quant: each model in it."""
    name, options = parse_name(model), resolve(EngineOptions, flagged)
    if not any(described) or not isinstance(name, HubName) or name.quant or name.file:
        return []
    repository = Repository(
        name.repo, options["revision"], update=False, offline=options["offline"]
    )
    quants = []
    for each in model_names(repository):
        try:
            plan, facts = _inspected(each, flagged | {"update": False}, described)
            shown = "fits", "verdict", "n_ctx", "n_host_expert_layers"
            size = sum(plan.files.model.tensor_bytes.values())
            quants.append({"name": each, "bytes": size} | {key: facts[key] for key in shown})
        except ModelLoadError as error:
            quants.append({"name": each, "bytes": 0, "fits": False, "verdict": str(error)})
    return sorted(quants, key=lambda quant: quant["bytes"])


def _quant_table(quants: list[Facts]) -> str:
    rows = [
        [q["name"], gib(q["bytes"]), str(q["n_ctx"]) if q["fits"] else "", q["verdict"]]
        for q in quants
    ]
    return for_terminal([["model", "size", "context", "verdict"], *rows])
