"""The only Python that touches the native module."""

from pyllmtp.llama.native import (
    LLAMA_COMMIT,
    Floats,
    expert_matmuls,
    flush_log,
    is_portable,
    kernel_sets,
    multiplied_types,
    repacked_bytes,
)

__all__ = [
    "LLAMA_COMMIT",
    "Floats",
    "expert_matmuls",
    "flush_log",
    "is_portable",
    "kernel_sets",
    "multiplied_types",
    "repacked_bytes",
]
