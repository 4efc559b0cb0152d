"""Runs the trials of a GPU's kernels in a child process, once, and stores their results.

The child records each variant as started before it runs it. So one that takes down the child, the
driver or the whole machine is known afterwards, and is never run again.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic

from filelock import FileLock

from pyllmtp.llama.devices import Device, local_devices
from pyllmtp.llama.graphs import Backend
from pyllmtp.llama.trial import STOCK, Result, Trial
from pyllmtp.llama.trial_operations import operation_of
from pyllmtp.load import cost_files
from pyllmtp.load.machine import build

logger = logging.getLogger("pyllmtp")

FORMAT, VERSION = "pyllmtp-kernel-trials", 1
CRASHED, OUT_OF_TIME, OUT_OF_MEMORY = "crashed", "out of time", "out of memory"
_WAITING, _STARTED = "waiting", "started"
_CHILD = ["-P", "-c", f"from {__name__} import main; main()"]
Results = dict[str, dict[str, Result]]  # by signature and variant


def results_file(device: Device) -> Path:
    name = cost_files.digest([device.backend, device.description, build()])
    return cost_files.costs_folder() / "kernels" / f"{name}.json"


def trial_results(
    device: Device, signatures: Sequence[str], seconds: float, afresh: bool = False
) -> Results:
    """Tries what was never tried, in this order. `afresh` tries all again that did not crash."""
    path = results_file(device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # two processes would spoil each other's timings
            results = _read(path)
            for signature in results.keys() & signatures if afresh else ():
                kept = {v: r for v, r in results[signature].items() if r.verdict == CRASHED}
                results[signature] = {STOCK: Result(_WAITING)} | kept
            if _unfinished(results, signatures):
                _try_unfinished(device, path, results, signatures, monotonic() + seconds)
    except OSError as error:
        logger.warning(
            "%s runs ggml's kernels, because faster ones could not be tried: %s. Set "
            "XDG_CACHE_HOME to a folder that can be written.",
            device.name,
            error,
        )
    # Only what is stored counts, so that the next start makes the same choice.
    return _read(path)


def _try_unfinished(
    device: Device, path: Path, results: Results, signatures: Sequence[str], deadline: float
) -> None:
    logger.info("Trying kernels on %s. This happens once.", device.name)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))}
    _write(path, results)
    while (left := _unfinished(results, signatures)) and (seconds := deadline - monotonic()) > 0:
        command = [sys.executable, *_CHILD, device.name, str(path), *left]
        try:
            child = subprocess.run(command, env=environment, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            results = _read(path, if_started=OUT_OF_TIME)
            break
        except KeyboardInterrupt:
            _write(path, _read(path, if_started=_WAITING))
            raise
        before, results = results, _read(path)
        if child.returncode:
            logger.warning(
                "A trial of kernels on %s failed, so that kernel will not be used: %s",
                device.name,
                child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                or f"its process ended with status {child.returncode}",
            )
        if results == before:  # it never reached a kernel, so the next start may try again
            return
        _write(path, results)

    if left := _unfinished(results, signatures):
        logger.info("There was no time to try every kernel. `pyllmtp tune` tries the rest.")
    results = {signature: {STOCK: Result(_WAITING)} for signature in left} | results
    _write(path, _replaced(results, {_WAITING: OUT_OF_TIME}))


def main() -> None:
    """The child. Its arguments are a device, the file of results, and signatures."""
    name, file, *signatures = sys.argv[1:]
    backend = Backend(next(device for device in local_devices() if device.name == name))
    path = Path(file)
    results = _read(path)
    for signature in signatures:
        of_variants, operation = results.setdefault(signature, {}), operation_of(signature)
        try:
            trial = Trial(backend, operation)
            for variant in trial.variants():
                of_variants.setdefault(variant, Result(_WAITING))
            for variant in [v for v, result in of_variants.items() if result.verdict == _WAITING]:
                of_variants[variant] = Result(_STARTED)
                _write(path, results)
                of_variants[variant] = trial.run(variant)
        except MemoryError:
            of_variants.setdefault(STOCK, Result(_WAITING))
            no_room = dict.fromkeys([_STARTED, _WAITING], OUT_OF_MEMORY)
            results |= _replaced({signature: of_variants}, no_room)
        _write(path, results)


def _unfinished(results: Results, signatures: Sequence[str]) -> list[str]:
    """Each variant is timed beside ggml's choice, so none can be tried if that crashes."""

    def is_unfinished(of_variants: Mapping[str, Result]) -> bool:
        verdicts = {variant: result.verdict for variant, result in of_variants.items()}
        return _WAITING in verdicts.values() and verdicts.get(STOCK) != CRASHED

    return [s for s in signatures if s not in results or is_unfinished(results[s])]


def _replaced(results: Results, verdicts: Mapping[str, str]) -> Results:
    return {
        signature: {
            variant: Result(verdicts[result.verdict]) if result.verdict in verdicts else result
            for variant, result in of_variants.items()
        }
        for signature, of_variants in results.items()
    }


def _read(path: Path, if_started: str = CRASHED) -> Results:
    """A variant that was started and never finished gets the verdict `if_started`."""
    state = cost_files.read_state(path, FORMAT, VERSION)[1] or {}
    results = {s: {v: Result(*fields) for v, fields in each.items()} for s, each in state.items()}
    return _replaced(results, {_STARTED: if_started})


def _write(path: Path, results: Results) -> None:
    cost_files.store_state(path, FORMAT, VERSION, results)
