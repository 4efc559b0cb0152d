"""The only Python that touches the native module."""

from pyllmtp.llama.native import Floats, flush_log, is_portable, kernel_sets

__all__ = ["Floats", "flush_log", "is_portable", "kernel_sets"]
