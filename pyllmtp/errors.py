"""The errors that pyllmtp raises. After any of them an open engine still works."""


class PyllmtpError(Exception):
    """The base of all our errors."""


class ModelLoadError(PyllmtpError):
    """A model could not be found, read or placed in memory."""


class MTPUnavailableError(PyllmtpError):
    """Drafting with a head was asked for, and there is no head that can run."""


class ContextOverflowError(PyllmtpError):
    """A prompt leaves no room in the context for an answer."""


class DecodeError(PyllmtpError):
    """llama.cpp failed while it ran a request."""


class PlacementWarning(UserWarning):
    """Work that was meant for a GPU runs elsewhere, or by a slow path."""


class InvalidOptionError(PyllmtpError, ValueError):
    """An option or a prompt is not valid."""
