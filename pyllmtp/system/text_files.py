"""Reading the text files that people save."""

import json
import sys
from pathlib import Path

from pyllmtp.errors import InvalidOptionError


def read_text(path: str) -> str:
    """A text file, or standard input for "-", whatever its byte-order mark and line ends."""
    name = "Standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InvalidOptionError(f"Cannot read {name}: {error.strerror}.") from None
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidOptionError(
            f"{name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InvalidOptionError(f"{name} holds NUL bytes. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
