"""llama.cpp with multi-token-prediction speculative decoding, run from Python."""

from importlib.metadata import version
from typing import TYPE_CHECKING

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
    UnsatisfiableError,
    UnsupportedError,
)
from pyllmtp.results import Chunk, Completion, RenderedChat, Slot, Stats, TokenLogprob, ToolCall

if TYPE_CHECKING:
    from pyllmtp.engine import Engine
else:

    def __getattr__(name: str) -> type:
        """The compiled part loads on first use, so that `pyllmtp doctor` runs when it cannot."""
        if name != "Engine":
            raise AttributeError(f"module 'pyllmtp' has no attribute {name!r}")
        from pyllmtp.engine import Engine

        return Engine


__version__ = version("pyllmtp")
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
    "Slot",
    "Stats",
    "TokenLogprob",
    "ToolCall",
    "UnsatisfiableError",
    "UnsupportedError",
    "__version__",
]
