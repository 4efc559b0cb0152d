"""llama.cpp with multi-token-prediction speculative decoding, run from Python."""

from pyllmtp.engine import Engine
from pyllmtp.errors import (
    ContextOverflowError,
    DecodeError,
    InvalidOptionError,
    ModelLoadError,
    MTPUnavailableError,
    PyllmtpError,
)
from pyllmtp.results import Chunk, Completion, Stats, TokenLogprob

__all__ = [
    "Chunk",
    "Completion",
    "ContextOverflowError",
    "DecodeError",
    "Engine",
    "InvalidOptionError",
    "MTPUnavailableError",
    "ModelLoadError",
    "PyllmtpError",
    "Stats",
    "TokenLogprob",
]
