"""Lend this machine's devices to an engine elsewhere, which names it in `rpc`."""

import argparse
import signal
import sys

from pyllmtp.errors import InvalidOptionError
from pyllmtp.llama.cores import usable_cores
from pyllmtp.llama.devices import choose_devices, cpu, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="Default: loopback only.")
    parser.add_argument("--port", type=int, default=50052)
    parser.add_argument(
        "-dev", "--device", help="Names with commas. Default: the GPUs, or the CPU."
    )
    parser.add_argument("-t", "--threads", type=int, default=usable_cores())


def main(args: argparse.Namespace) -> None:
    if not 0 < args.port < 65536 or not 0 < args.threads <= 512:
        raise InvalidOptionError("Give a port from 1 to 65535, and from 1 to 512 threads.")
    devices = choose_devices(args.device and args.device.split(","), None) or [cpu()]
    host = "127.0.0.1" if args.host == "localhost" else args.host
    if not host.startswith("127."):
        print(
            "Warning: the RPC protocol has no authentication. Anyone who reaches this port can "
            "take over this machine. Use a private network or a tunnel.",
            file=sys.stderr,
        )
    print(f"Serving {', '.join(d.name for d in devices)} on {host}:{args.port}", flush=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the call below never returns to Python
    serve(f"{host}:{args.port}", args.threads, devices)
