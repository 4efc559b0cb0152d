"""Two real MiniLM models against llama-server: the same results over HTTP, at least as fast."""

import os
import random
import subprocess
from pydoc_data.topics import topics
from time import perf_counter

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from pyllmtp.system.storage import cache_folder
from tests.benchmarks.harness import THREADS, interleaved, ratio
from tests.makers import llama_cpp
from tests.peer import Peer
from tests.server.running import client_for, launched

PARAGRAPHS = [p for text in topics.values() for p in text.split("\n\n") if 80 < len(p) < 900]
FLAGS = "-t", THREADS, "-dev", "none"
CONVERTED = "f16", "q8_0"


def converted(repo, kind):
    """By llama.cpp's own script."""
    path = cache_folder() / f"test-models/{repo.partition('/')[2]}-{kind}.gguf"
    if not path.exists():
        if not (python := os.environ.get("CONVERT_PYTHON")):
            pytest.skip("set CONVERT_PYTHON to an interpreter that has torch and transformers")
        files = ["*.json", "vocab.txt", "model.safetensors"]
        script = [python, llama_cpp() / "convert_hf_to_gguf.py", "--outtype", kind]
        subprocess.check_call(
            [*script, "--outfile", path, snapshot_download(repo, allow_patterns=files)]
        )
    return path


def compare(benchmark, model, flag, path, bodies):
    """Returns the pairs of replies, and our speed over that of the peer's best setting."""
    with (
        launched(model, "--port", 0, flag, *FLAGS) as ours,
        Peer(model, flag, *FLAGS) as one_slot,
        Peer(model, flag, "-np", 8, "--kv-unified", "-c", 4096, *FLAGS) as eight_slots,
    ):
        urls = {"ours": ours.url, "1 slot": one_slot.url, "8 slots": eight_slots.url}
        replies = {name: [] for name in urls}

        def runner(name):
            def run(repetition):
                with client_for(urls[name]) as http:
                    started = perf_counter()
                    raw = [http.post(path, json=body) for body in bodies(random.Random(repetition))]
                    seconds = perf_counter() - started
                replies[name] += [reply.raise_for_status().json() for reply in raw]
                return 1 / seconds

            run(0)
            return run

        speeds = interleaved(benchmark, 7, **{name: runner(name) for name in urls})
    over = [ratio(benchmark, f"over {n}", speeds["ours"], speeds[n]) for n in ("1 slot", "8 slots")]
    return zip(replies["ours"], replies["1 slot"], strict=True), min(over)


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("kind", CONVERTED)
def test_embeddings(benchmark, kind, batch):
    def bodies(rng):
        return [{"input": rng.sample(PARAGRAPHS, batch)} for _ in range(32 // batch)]

    model = converted("sentence-transformers/all-MiniLM-L6-v2", kind)
    pairs, speed = compare(benchmark, model, "--embeddings", "/v1/embeddings", bodies)
    benchmark.extra_info["lowest cosine"] = cosine = min(
        float(np.dot(a["embedding"], b["embedding"]))
        for ours, theirs in pairs
        for a, b in zip(ours["data"], theirs["data"], strict=True)
    )
    assert cosine > 0.999 and speed >= 1


@pytest.mark.parametrize("kind", CONVERTED)
def test_reranking(benchmark, kind):
    def bodies(rng):
        return [{"query": "How are exceptions handled?", "documents": rng.sample(PARAGRAPHS, 32)}]

    model = converted("cross-encoder/ms-marco-MiniLM-L6-v2", kind)
    pairs, speed = compare(benchmark, model, "--reranking", "/v1/rerank", bodies)
    inversions = []  # by how much the peer prefers a document that we put lower
    for ours, theirs in pairs:
        scores = {entry["index"]: entry["relevance_score"] for entry in theirs["results"]}
        in_our_order = np.array([scores[entry["index"]] for entry in ours["results"]])
        inversions.append(float((in_our_order - np.minimum.accumulate(in_our_order)).max()))
        benchmark.extra_info["range of the scores"] = float(np.ptp(in_our_order))
    benchmark.extra_info["largest inversion"] = max(inversions)
    assert max(inversions) < 0.05 and speed >= 1
