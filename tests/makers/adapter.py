"""A synthetic LoRA adapter for a tiny model, strong enough to change its greedy text."""

import gguf
import numpy as np

from tests.makers.synthetic import SHAPES, finish_file, floats


def write_adapter(
    path, llama_cpp, seed=0, rank=8, architecture="qwen35", experts=False, invocation=()
):
    """`experts` is for a model of the shape tiny-moe, whose shared experts it then adapts."""
    rng, shape = np.random.default_rng(seed), SHAPES["tiny-moe" if experts else "tiny"]
    w = gguf.GGUFWriter(path, architecture)
    w.add_type("adapter")
    w.add_string("adapter.type", "lora")
    w.add_float32("adapter.lora.alpha", rank)
    w.add_array("adapter.alora.invocation_tokens", invocation)  # left out if it is empty
    matrix = "ffn_down_shexp" if experts else "ffn_down"
    tensors = [
        floats(
            f"blk.{layer}.{matrix}.weight.{name}", rng.standard_normal(dims) / dims[1] ** 0.5 / 2
        )
        for layer in range(shape.layers)
        for name, dims in [("lora_a", (rank, shape.ffn)), ("lora_b", (shape.width, rank))]
    ]
    finish_file(w, tensors)
