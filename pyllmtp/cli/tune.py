"""Find this machine's best settings for a model, and save them for every later load."""

import argparse
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from pyllmtp.bench.tuning import Settings, Trial, candidates, search
from pyllmtp.cli.flags import as_flags, listed
from pyllmtp.cli.launch import MODEL_HELP, add_launch_flags, launch_of
from pyllmtp.cli.log import each_message_once
from pyllmtp.errors import InvalidOptionError
from pyllmtp.load.cost_table import forget_tables
from pyllmtp.load.engine_files import EngineFiles, named_model
from pyllmtp.load.kernel_choice import FIRST_LOAD_SECONDS, choose_gpu_kernels
from pyllmtp.load.plan import make_plan
from pyllmtp.load.profile import overruled, save_profile
from pyllmtp.options import EngineOptions, resolve
from pyllmtp.system.storage import cache_folder

_TRIALS_A_CHANGE = 5  # most changes lose their first comparison; the rest is for loading
_IN_WORDS = {
    "devices": "The model runs on these devices, where none means the CPU: {}.",
    "n_cpu_moe": "The experts of {} layers stay in host memory, at this context size.",
    "moe_cache_mib": "The expert cache has {} MiB, at this context size.",
    "n_threads": "Decoding uses {} threads.",
    "n_threads_batch": "Prefill uses {} threads.",
    "n_ubatch": "Prefill takes {} tokens in one pass.",
    "spec_type": "The MTP head is not loaded at this context size, since it gained nothing.",
    "flash_attn": "Flash attention is off.",
    "cache_type_k": "The K cache is {}, which can change answers.",
    "cache_type_v": "The V cache is {}, which can change answers.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", type=float, default=300, metavar="SECONDS", help="Default: 300.")
    add(
        "--cache-types",
        type=listed,
        default=[],
        metavar="TYPES",
        help="Also try these, such as q8_0. They affect quality.",
    )
    add_launch_flags(parser, f"{MODEL_HELP} The flags that you give are held fixed.")


@each_message_once()
def main(args: argparse.Namespace) -> None:
    if not args.budget > 0:
        raise InvalidOptionError("--budget must be above 0 seconds.")
    for kind in args.cache_types:
        resolve(EngineOptions, {"cache_type_k": kind})
    launch = launch_of(args, uses=())
    model, fixed = named_model(launch.model()), launch.engine
    files = EngineFiles.find(model, options := resolve(EngineOptions, fixed))
    forget_tables(files.model)  # each trial then measures its own
    plan = make_plan(files, fixed)
    if options["kernels"] != "stock":
        seconds = max(FIRST_LOAD_SECONDS, args.budget / 4)
        choose_gpu_kernels(plan.placement.devices, plan.operations, seconds, afresh=True)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_folder()) as folder:  # /tmp may be in memory
        best, path = _tuned(Trial(files, fixed, plan, Path(folder)), args.cache_types, args.budget)
    print(f"\nBest flags: {shlex.join(as_flags(best)) or 'none; the defaults are best'}")
    for name, value in best.items():
        print(f"- {_IN_WORDS[name].format(','.join(value) if isinstance(value, list) else value)}")
    print(f"Saved as {path}, which every load of this model now uses.")
    print("To undo this, delete that file. To skip it for one load, pass --no-profile.")


def _tuned(trial: Trial, cache_types: list[str], budget: float) -> tuple[Settings, Path]:
    """The best settings, and the profile that holds them."""

    def changes() -> list[Settings]:
        every = candidates(trial, cache_types)
        return [change for change in every if not any(overruled(n, trial.fixed) for n in change)]

    def report(change: Settings, outcome: str) -> None:
        print(f"{shlex.join(as_flags(change))}: {outcome}", flush=True)

    def save(best: Settings) -> Path:
        return save_profile(trial.files.model, best, trial.fixed, trial.fills_context)

    if trial.history_tokens:
        print(f"Prefilling {trial.history_tokens} tokens, before the budget starts.", flush=True)
    trial({}, 0)
    deadline = perf_counter() + budget
    print(f"Defaults: prefill {trial.last.prompt_tps:.0f}/s, decode {trial.last.decode_tps:.1f}/s")
    trial.fit_into(budget / (_TRIALS_A_CHANGE * (len(changes()) + 3)))
    best: Settings = {}
    for best in search(trial, changes(), deadline, report):
        save(best)  # so that Ctrl-C keeps what was found
    return best, save(best)
