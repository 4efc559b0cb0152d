"""Every option, declared once. Checks, command-line flags and the options page come from here."""

from pyllmtp.options.base import MAX_DEPTH
from pyllmtp.options.checking import declared, resolve
from pyllmtp.options.engine import CacheType, EngineOptions, spec_types
from pyllmtp.options.request import CHAT_ONLY, ChatOptions, RequestOptions

__all__ = [
    "CHAT_ONLY",
    "MAX_DEPTH",
    "CacheType",
    "ChatOptions",
    "EngineOptions",
    "RequestOptions",
    "declared",
    "resolve",
    "spec_types",
]
