"""A race: find the peer's best setting, then run it and our defaults in turns on fresh prompts."""

import os
import random
import re
import statistics
import time
import urllib.error
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

from pyllmtp import Engine
from tests.peer import Peer, mtp_flags

THREADS = int(os.environ.get("RACE_THREADS", 2))
TURNS = int(os.environ.get("RACE_TURNS", 5))


class Speed(NamedTuple):
    prompt: float
    decode: float


@dataclass
class Work:
    model: object
    tokens: int
    temperature: float = 0.0
    n_ctx: int = 2048
    cache: str = "f16"
    prompt_tokens: int = 32
    request: dict = field(default_factory=lambda: {"ignore_eos": True})

    def prompt(self, turn):
        return random.Random(turn).choices(range(1000, 30_000), k=self.prompt_tokens)

    def sampling(self, turn):
        """llama-server's defaults are ours, and `cache_prompt=False` keeps the turns apart."""
        return {"temperature": self.temperature, "seed": turn, "cache_prompt": False} | self.request

    def options(self):
        caches = {"cache_type_k": self.cache, "cache_type_v": self.cache}
        return {"n_ctx": self.n_ctx, "n_threads": THREADS} | caches

    def engine(self):
        engine = Engine(self.model, **self.options())
        engine.generate(list(range(500, 508)), max_tokens=32)
        return engine

    def ours(self, engine, turn, **request):
        return engine.generate(
            self.prompt(turn), max_tokens=self.tokens, **self.sampling(turn) | request
        )


class LlamaServer:
    name, binary, always = "llama-server", None, ("--load-mode", "none")

    def __init__(self, work, flags):
        self.work = work
        shape = ["-c", work.n_ctx, "-t", THREADS, "-ctk", work.cache, "-ctv", work.cache]
        self.peer = Peer(work.model, *shape, *self.always, *flags, binary=self.binary)
        self.complete(list(range(500, 508)), 4)

    @staticmethod
    def settings(work, depths=range(5)):
        sampled = ["--spec-draft-sampling", "probabilistic"] if work.temperature else []
        return [mtp_flags(depth) + (sampled if depth else []) for depth in depths]

    def complete(self, prompt, tokens, **request):
        timings = self.peer.complete(prompt, tokens, **request)["timings"]
        return Speed(timings["prompt_per_second"], timings["predicted_per_second"])

    def run(self, turn):
        return self.complete(self.work.prompt(turn), self.work.tokens, **self.work.sampling(turn))

    def close(self):
        self.peer.close()


class IkServer(LlamaServer):
    name, binary, always = "ik_llama.cpp", os.environ.get("IK_LLAMA_SERVER"), ("-rtr",)

    @classmethod
    def settings(cls, work, depths=range(5)):
        if not cls.binary:
            pytest.skip("set IK_LLAMA_SERVER to the path of ik_llama.cpp's llama-server")
        return [["--spec-type", f"mtp:n_max={n},p_min=0.0"] if n else [] for n in depths]

    def complete(self, prompt, tokens, **request):
        """It may refuse to send gibberish, so its timings are read from its log."""
        seen = len(self.peer.log())
        with suppress(urllib.error.HTTPError):
            self.peer.complete(prompt, tokens, **request)
        time.sleep(0.5)
        times = re.findall(r"eval time = +([\d.]+) ms / +(\d+) tokens", self.peer.log()[seen:])
        (prompt_ms, read), (decode_ms, written) = (map(float, pair) for pair in times)
        assert written == tokens
        return Speed(1000 * read / prompt_ms, 1000 * (written - 1) / decode_ms)


def scout(kind, work, settings):
    """The settings from fastest to slowest, each with its decode speed on one prompt."""
    speeds = []
    for flags in settings:
        with closing(kind(work, flags)) as peer:
            speeds.append((round(peer.run(turn=0).decode, 2), flags))
    return sorted(speeds, key=lambda pair: -pair[0])


def in_turns(benchmark, turns=TURNS, **contestants):
    """Each contestant's figure for each turn. They swap order, so that drift favours nobody."""
    figures = {name: [] for name in contestants}

    def take_turn():
        turn = len(next(iter(figures.values()))) + 1
        for name in list(contestants)[:: 1 if turn % 2 else -1]:
            figures[name].append(contestants[name](turn))

    benchmark.pedantic(take_turn, rounds=turns)
    benchmark.extra_info["medians"] = {
        n: round(statistics.median(f), 2) for n, f in figures.items()
    }
    return figures


def ratio(benchmark, name, top, bottom):
    ratios = sorted(a / b for a, b in zip(top, bottom, strict=True))
    middle = statistics.median(ratios)
    benchmark.extra_info[name] = f"{middle:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return middle
