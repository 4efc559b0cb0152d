"""llama.cpp's converter and its quantizer, as commands. Neither can be interrupted in a thread."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from pyllmtp.errors import PyllmtpError
from pyllmtp.llama.cores import usable_threads
from pyllmtp.llama.native import failure, lib


def convert_command(checkpoint: Path, target: Path, *flags: str) -> list[str]:
    native = find_spec("_pyllmtp_native")
    assert native and native.origin
    script = Path(native.origin).with_name("_pyllmtp_converter") / "convert_hf_to_gguf.py"
    return [sys.executable, str(script), str(checkpoint), f"--outfile={target}", *flags]


def quantize_command(source: Path, target: Path, file_type: int) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, str(source), str(target), str(file_type)]


if __name__ == "__main__":
    paths = map(os.fsencode, sys.argv[1:3])
    if not lib.mtp_quantize(*paths, int(sys.argv[3]), usable_threads(None)):
        sys.exit(str(failure(PyllmtpError, "llama.cpp could not quantize it")))
