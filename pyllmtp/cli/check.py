"""Check each device's results and speed, and print a report to paste into a bug report."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pyllmtp.bench.check import Finding, check_device
from pyllmtp.bench.kernel_table import HEADINGS, kernel_rows
from pyllmtp.cli.launch import MODEL_HELP, add_launch_flags, launch_of
from pyllmtp.cli.log import each_message_once
from pyllmtp.errors import PyllmtpError
from pyllmtp.llama.devices import Device, choose_devices, cpu
from pyllmtp.llama.missing_gpu import why_no_gpu
from pyllmtp.load.engine_files import find_with_profile, named_model
from pyllmtp.load.kernel_choice import KernelChoice
from pyllmtp.load.machine import machine
from pyllmtp.load.plan_messages import gib
from pyllmtp.options import EngineOptions, resolve

_SECONDS = 90  # for all the devices together, not counting loads
_DEFAULTS = {"n_ctx": 2048, "mmproj": None}
_PRIVATE_OPTIONS = "chat_template", "cache_dir", "rpc", "lora"  # only their names are shown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_flags(parser, f"{MODEL_HELP} Default: demo, which is downloaded.")


def main(args: argparse.Namespace) -> None:
    launch = launch_of(args, uses=())
    model, flags = str(named_model(launch.model("demo"))), launch.engine
    options: dict[str, Any] = _DEFAULTS | flags | {"cache_dir": None}
    files, tuned = find_with_profile(model, options)
    groups = _device_groups(resolve(EngineOptions, tuned))

    head = "inside it" if files.head_inside else files.head.path.name if files.head else "none"
    shown = (name if name in _PRIVATE_OPTIONS else f"{name}={v}" for name, v in flags.items())
    facts = {name: value for name, value in machine().items() if name != "devices"} | {
        "model": f"{files.model.path.name} ({files.model.architecture})",
        "head": head,
        "other drafter": files.drafter.path.name if files.drafter else "none",
        "options": ", ".join(shown) or "the defaults",
    }
    lines = ["### pyllmtp check", "", *(f"- {name}: {value}" for name, value in facts.items())]
    if not groups[0] and "devices" not in flags:
        lines.append(f"- GPU: {why_no_gpu()}")

    findings: list[Finding] = []
    with each_message_once():
        for devices in groups:
            names = [device.name for device in devices] or ["none"]
            lines += ["", f"#### {' and '.join(map(_title, devices or [cpu()]))}", ""]
            print(f"Checking {', '.join(names) if devices else 'the CPU'}...", file=sys.stderr)
            found = [*check_device(model, options | {"devices": names}, _SECONDS / len(groups))]
            findings += (rows := [item for item in found if isinstance(item, Finding)])
            lines += _table(("Check", "Result", "Detail"), rows)
            if kernels := [item for item in found if isinstance(item, KernelChoice)]:
                lines += ["", *_table(HEADINGS, kernel_rows(kernels))]

    paths = [file.path for file in (files.model, files.head, files.drafter) if file]
    print(without_folders("\n".join(lines), paths))
    if failed := [finding.check for finding in findings if finding.verdict == "FAILED"]:
        raise PyllmtpError(
            f"These checks failed: {', '.join(failed)}. Please paste the report into a bug report."
        )


def without_folders(text: str, paths: list[Path]) -> str:
    """Keep only the last part of each path, since a folder's name may be the user's."""
    for folder in [*(path.parent for path in paths), Path.home()]:
        if folder.name:  # these are known, so they may hold spaces
            text = text.replace(str(folder), "/folder")
    return re.sub(r"(?<![\w/])(?:[A-Za-z]:)?(?:[/\\][^\s/\\|]+)+[/\\]", "", text)


def _device_groups(options: EngineOptions) -> list[list[Device]]:
    """Devices that were named are checked together. Otherwise each is checked alone."""
    devices = choose_devices(options["devices"], options["rpc"])
    if options["devices"] or options["tensor_split"] or not devices:
        return [devices]
    return [[device] for device in devices]


def _title(device: Device) -> str:
    description = "an RPC worker" if device.endpoint else device.description.strip()
    free, total = map(gib, device.memory())
    return f"{device.name}: {description}, {free} free of {total}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    first, *rest = (f"| {' | '.join(map(_cell, row))} |" for row in (headings, *rows))
    return [first, "|" + "---|" * len(headings), *rest]


def _cell(text: str) -> str:
    return " ".join(text.replace("|", r"\|").split())
