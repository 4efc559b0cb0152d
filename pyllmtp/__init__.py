"""llama.cpp with multi-token-prediction speculative decoding, run from Python."""

from pyllmtp.engine import Engine
from pyllmtp.errors import (
    ContextOverflowError,
    DecodeError,
    InvalidOptionError,
    ModelLoadError,
    MTPUnavailableError,
    PlacementWarning,
    ProfileWarning,
    PyllmtpError,
    SessionError,
)
from pyllmtp.results import Chunk, Completion, RenderedChat, Stats, TokenLogprob, ToolCall

__all__ = [
    "Chunk",
    "Completion",
    "ContextOverflowError",
    "DecodeError",
    "Engine",
    "InvalidOptionError",
    "MTPUnavailableError",
    "ModelLoadError",
    "PlacementWarning",
    "ProfileWarning",
    "PyllmtpError",
    "RenderedChat",
    "SessionError",
    "Stats",
    "TokenLogprob",
    "ToolCall",
]
