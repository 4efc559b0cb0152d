"""Single ggml operations on NumPy data, run on a chosen set of kernels."""

import functools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

from pyllmtp.llama.native import ffi, lib

FLOAT_TYPES = ["F16", "BF16", "F32"]
QUANTIZED_TYPES = """Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 IQ4_NL MXFP4 Q6_K Q5_K Q4_K Q3_K Q2_K IQ4_XS
    IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS""".split()


@functools.cache
def random_blocks(kind):
    """Blocks of random bits, so that every field takes every value, with weights of about 1."""
    size = gguf.GGML_QUANT_SIZES[Q[kind]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (20_000, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, Q[kind])).max(axis=1)
    return blocks[(largest > 0.25) & (largest < 4)]


class Graph:
    def __init__(self, size=2**28):
        self.context = lib.ggml_init((size, ffi.NULL, False))
        self.rng = np.random.default_rng(0)
        self._copies = []

    def close(self):
        for copy in self._copies:
            lib.mtp_repacked_free(copy)
        lib.ggml_free(self.context)

    def repack(self, experts, kind, kernels):
        """Returns false if these kernels have no other form of the type."""
        if has_form := lib.mtp_repacked_bytes(kernels.encode(), Q[kind], lib.ggml_nbytes(experts)):
            self._copies.append(lib.mtp_repacked_new(experts, kernels.encode(), 2))
        return bool(has_form)

    def node(self, operation, *arguments):
        return getattr(lib, f"ggml_{operation}")(self.context, *arguments)

    def random(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def tensor(self, values, kind="F32"):
        tensor = lib.ggml_new_tensor(self.context, Q[kind], values.ndim, values.shape[::-1])
        source = ffi.from_buffer(np.ascontiguousarray(values))
        if kind in ("F32", "I32"):
            ffi.memmove(tensor.data, source, len(source))
        else:
            width = values.shape[-1]
            floats = ffi.cast("float *", source)
            importance = [1.0] * width if kind.startswith("IQ2") else ffi.NULL  # these require it
            lib.ggml_quantize_chunk(
                Q[kind], floats, tensor.data, 0, values.size // width, width, importance
            )
        return tensor

    def bytes_of(self, tensor):
        return np.frombuffer(ffi.buffer(tensor.data, lib.ggml_nbytes(tensor)), np.uint8)

    def stored(self, values, kind):
        """A tensor, and the values that it really holds."""
        tensor = self.tensor(values, kind)
        rows = self.bytes_of(tensor).reshape(*values.shape[:-1], -1)
        return tensor, gguf.dequantize(rows, Q[kind]).astype(np.float64)

    def random_quantized(self, shape, kind):
        count = np.prod(shape) // gguf.GGML_QUANT_SIZES[Q[kind]][0]
        tensor = lib.ggml_new_tensor(self.context, Q[kind], len(shape), shape[::-1])
        self.bytes_of(tensor)[:] = self.rng.choice(random_blocks(kind), count).ravel()
        return tensor

    def weights(self, shape, kind):
        """A random tensor, and the values that it holds."""
        if kind in FLOAT_TYPES:
            return self.stored(self.random(*shape), kind)
        tensor = self.random_quantized(shape, kind)
        rows = self.bytes_of(tensor).reshape(*shape[:-1], -1)
        return tensor, gguf.dequantize(rows, Q[kind]).astype(np.float64)

    def run(self, operation, *arguments, kernels, threads=2):
        return self.compute(self.node(operation, *arguments), kernels, threads)

    def compute(self, result, kernels, threads=2):
        self.bytes_of(result)[:] = 0xFF  # NaN wherever a kernel forgets to write
        assert lib.mtp_compute(self.context, result, kernels.encode(), threads)
        return self.bytes_of(result).view(np.float32).reshape(list(result.ne)[::-1])
