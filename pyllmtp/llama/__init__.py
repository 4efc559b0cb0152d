"""The only Python that touches the native module."""

from pyllmtp.llama.native import Floats, flush_log, kernel_sets

__all__ = ["Floats", "flush_log", "kernel_sets"]
