"""The errors that pyllmtp raises. After any of them an open engine still works."""

from collections.abc import Sequence
from typing import Any


class PyllmtpError(Exception):
    """The base of all our errors."""

    row: int | None = None  # in a batch, the one that failed
    results: Sequence[Any] = ()  # if a batch raised it: each row's Completion or error


class ModelLoadError(PyllmtpError):
    """A model could not be found, read or placed in memory."""


class MTPUnavailableError(PyllmtpError):
    """Drafting with a head was asked for, and there is no head that can run."""


class ContextOverflowError(PyllmtpError, ValueError):
    """A prompt leaves no room in the context for an answer."""

    def __init__(self, message: str, prompt_tokens: int = 0, n_ctx: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens, self.n_ctx = prompt_tokens, n_ctx


class SessionError(PyllmtpError):
    """A session file could not be written, or is damaged, or belongs to another model."""


class DecodeError(PyllmtpError):
    """llama.cpp failed while it ran a request."""


class PlacementWarning(UserWarning):
    """Memory is short, or work that was meant for a GPU runs elsewhere or by a slow path."""


class ProfileWarning(UserWarning):
    """A tuning profile is stale or damaged, and was not used."""


class InvalidOptionError(PyllmtpError, ValueError):
    """An option or a prompt is not valid."""


class UnsatisfiableError(DecodeError, InvalidOptionError):
    """A request ran, and its own settings leave no valid answer."""


class UnsupportedError(InvalidOptionError):
    """The loaded model cannot do this at all, as an embedding model cannot write text."""
