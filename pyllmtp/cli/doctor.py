"""Show how pyllmtp was built, and the devices and kernels that it can use here."""

import argparse
import json
from typing import Any

from pyllmtp.llama.devices import backend_features, local_devices
from pyllmtp.llama.missing_gpu import gpu_problems, why_no_gpu
from pyllmtp.load.machine import build, hardware
from pyllmtp.load.plan_messages import gib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def main(args: argparse.Namespace) -> None:
    devices: list[dict[str, Any]] = [
        {"name": d.name, "kind": d.kind, "backend": d.backend, "description": d.description}
        | dict(zip(("free_bytes", "total_bytes"), d.memory(), strict=True))
        for d in local_devices()
    ]
    facts = build() | hardware()
    del facts["devices"]
    if args.json:
        facts |= {"backends": backend_features(), "devices": devices, "problems": gpu_problems()}
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        print(f"{name + ':':10} {value}")
    print("back ends, with their build flags:")
    for backend, features in backend_features().items():
        flags = (name if value == "1" else f"{name}={value}" for name, value in features.items())
        print(f"  {backend:8} {' '.join(flags)}".rstrip())
    print("devices:")
    for d in devices:
        free, total = gib(d["free_bytes"]), gib(d["total_bytes"])
        print(f"  {d['name']:8} {d['description']}: {free} free of {total}")
    if problems := gpu_problems():
        print(*problems.values(), sep="\n")
    elif not any("GPU" in device["kind"] for device in devices):
        print(why_no_gpu())
