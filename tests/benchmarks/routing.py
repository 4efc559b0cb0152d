"""Which experts a model's tokens really use, and what llama.cpp's expert cache makes of that."""

import os
import runpy
import tempfile
from contextlib import closing
from unittest import mock

import numpy as np

from pyllmtp import Engine
from tests.devices.workers import Worker, only
from tests.makers import llama_cpp

WARM_TOKENS = 200  # which fill the cache, and are not counted


def cache_script():
    """llama.cpp's own reader of its traces, and its copy of the cache's rules."""
    return runpy.run_path(str(llama_cpp() / "scripts/moe-cache-tune.py"))


def routes(model, texts):
    """The chosen experts, by layer and token. The cache writes them down, so it needs a device."""
    with tempfile.NamedTemporaryFile() as trace, closing(Worker(threads=2)) as worker:
        options = {"cpu_moe": True, "moe_cache_mib": 8192, "n_ubatch": 32, "spec_type": "none"}
        with (
            mock.patch.dict(os.environ, LLAMA_MOE_CACHE_TRACE=trace.name),
            Engine(model, n_ctx=1024, profile=False, **options, **only(worker)) as engine,
        ):
            for text in texts:
                engine.generate(text, max_tokens=1, cache_prompt=False)
        n_layers, n_used, _, records = cache_script()["read_trace"](trace.name)
    n_tokens = sum(map(len, texts))
    # The load's own passes come first, and the last layer sees only tokens that have logits.
    ids = [[e for at, _, some in records if at == layer for e in some] for layer in range(n_layers)]
    return np.array([np.reshape(some, (-1, n_used))[-n_tokens:] for some in ids[:-2]])


def passes(routes, width):
    n_layers, n_tokens, _ = routes.shape
    return routes[:, : n_tokens // width * width].reshape(n_layers, n_tokens // width, -1)


def distinct_experts(routes, width):
    """Those that a pass of `width` tokens reads, over those of one token."""
    counts = [len(set(ids)) for layer in passes(routes, width) for ids in layer]
    return np.mean(counts) / routes.shape[2]


def hit_rate(routes, n_experts, cached_share, width):
    """The share of a pass's distinct experts that the cache holds."""
    (n_layers, _, n_used), grouped = routes.shape, passes(routes, width)
    n_slots = round(cached_share * n_layers * n_experts)
    cache = cache_script()["ClassLRU"](list(range(n_layers)), n_experts, n_slots)
    n_read = n_uploaded = 0
    for number in range(grouped.shape[1]):
        for layer in range(n_layers):
            ids = grouped[layer, number].tolist()
            uploaded, _ = cache.plan(layer, ids, n_used, 0, lambda n_misses: 0)
            if number * width >= WARM_TOKENS:
                n_read, n_uploaded = n_read + len(set(ids)), n_uploaded + uploaded
    return 1 - n_uploaded / n_read
