"""Reading a prompt, and decoding after a long one."""

import shutil
from contextlib import closing

import pytest

from tests.benchmarks.race import LlamaServer, Work, in_turns, ratio, scout
from tests.makers import synthetic


@pytest.mark.parametrize(
    ("shape", "quant", "length", "turns", "target"),
    [("4b", "q8_0", 512, 2, 0.95), ("4b", "q4_k", 512, 2, 0.95), ("0.8b", "q8_0", 8192, 1, 0.97)],
)
def test_prefill(benchmark, shape, quant, length, turns, target):
    """Our head is on, and llama-server's is off."""
    work = Work(synthetic(shape, quant), 2, n_ctx=length + 256, prompt_tokens=length)
    with closing(LlamaServer(work, [])) as peer, work.engine() as engine:
        speeds = in_turns(
            benchmark,
            turns,
            ours=lambda turn: work.ours(engine, turn).stats.prompt_tps,
            peer=lambda turn: peer.run(turn).prompt,
        )
    assert ratio(benchmark, "over llama-server", speeds["ours"], speeds["peer"]) >= target


class LongWork(Work):
    """One long prompt with a different ending each turn."""

    def prompt(self, turn):
        return super().prompt(0) + [2000 + turn] * 8


def test_decode_at_16k(benchmark, tmp_path):
    work = LongWork(synthetic("0.8b"), 96, n_ctx=16_896, cache="q8_0", prompt_tokens=16_384)

    class Restoring(LlamaServer):
        """llama-server takes minutes over this prompt, so it reads it once and saves its state."""

        def __init__(self, work, flags):
            super().__init__(work, [*flags, "--slot-save-path", tmp_path])

        def run(self, turn):
            self.peer.post("/slots/0?action=restore", filename="long")
            prompt, request = work.prompt(turn), work.sampling(turn) | {"cache_prompt": True}
            return self.complete(prompt, work.tokens, **request)

    settings = LlamaServer.settings(work)
    with closing(Restoring(work, settings[-1])) as first:
        first.peer.complete(work.prompt(0)[:-8], 1, cache_prompt=True)
        first.peer.post("/slots/0?action=save", filename="long")
    scouted = benchmark.extra_info["scouted"] = scout(Restoring, work, settings)

    with closing(Restoring(work, scouted[0][1])) as peer, work.engine() as engine:
        speeds = in_turns(
            benchmark,
            2,
            ours=lambda turn: work.ours(engine, turn).stats.decode_tps,
            peer=lambda turn: peer.run(turn).decode,
        )
    shutil.rmtree(tmp_path)
    assert ratio(benchmark, "over llama-server", speeds["ours"], speeds["peer"]) >= 2.0
