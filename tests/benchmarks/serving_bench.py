"""Several requests at once, and the cost of HTTP."""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import pytest

from pyllmtp.bench.remote import Remote
from pyllmtp.bench.repetitions import Spread
from tests.benchmarks.harness import THREADS, Work, best_depth, interleaved, ratio
from tests.benchmarks.recorded import judge
from tests.conftest import user
from tests.makers import synthetic
from tests.peer import Peer
from tests.server.running import client_for, launched

DRAFT_3 = "--spec-draft-n-max", 3, "--no-adaptive"


def test_four_parallel_requests(benchmark):
    work = Work(synthetic("0.8b"), 96, n_ctx=4096, more_options={"n_parallel": 4})

    def throughput(engine, repetition=0):
        started = perf_counter()
        with ThreadPoolExecutor(4) as pool:
            samples = list(pool.map(lambda i: work.run(engine, 4 * repetition + i), range(4)))
        return sum(sample.completion_tokens for sample in samples) / (perf_counter() - started)

    with work.theirs(best_depth(benchmark, work.theirs, throughput)) as peer, work.ours() as ours:
        speeds = interleaved(
            benchmark,
            ours=lambda repetition: throughput(ours, repetition),
            peer=lambda repetition: throughput(peer, repetition),
        )
    assert ratio(benchmark, "over llama-server", speeds["ours"], speeds["peer"]) >= 1.3


def test_decode_over_http(benchmark):
    """Streamed, and timed by the client. Both draft 3, so that only HTTP differs."""
    model, tokens = synthetic("0.8b"), 64

    def over_http(repetition):
        exchange = remote.ask([user(f"Story {repetition}")], tokens)
        return 1 / (exchange.arrivals[-1] - exchange.arrivals[0])

    def in_process(repetition):
        request = {"max_tokens": tokens, "temperature": 0, "n_max": 3, "adaptive": False}
        times = [
            perf_counter()
            for _ in ours.engine.stream_chat([user(f"Story {repetition}")], **request)
        ]
        return 1 / (times[-1] - times[0])

    with launched(model, "-c", 2048, "-t", THREADS, "--port", 0, *DRAFT_3) as server:
        remote = Remote(server.url, None, None, 0)
        with Work(model, tokens).ours(n_max=3) as ours:
            speeds = interleaved(benchmark, 21, http=over_http, library=in_process)
    assert ratio(benchmark, "of the library's speed", speeds["http"], speeds["library"]) >= 0.97


def test_launch_to_first_token(benchmark):
    work, body = Work(synthetic("0.8b"), 1), {"messages": [user("Hello")], "max_tokens": 1}

    def timed(start, url_of):
        def run(_):
            started = perf_counter()
            with start() as server:
                http.post(f"{url_of(server)}/v1/chat/completions", json=body).raise_for_status()
                return perf_counter() - started

        return run

    flags = "-c", 2048, "-t", THREADS
    ours = timed(lambda: launched(work.model, *flags, "--port", 0), lambda server: server.url)
    with client_for("") as http:
        seconds = interleaved(
            benchmark, ours=ours, peer=timed(lambda: Peer(work.model, *flags), lambda p: p.url)
        )
    later = Spread.of([a - b for a, b in zip(seconds["ours"], seconds["peer"], strict=True)])
    benchmark.extra_info["seconds later"] = format(later)
    assert later.median <= 1


@pytest.mark.parametrize(
    ("shape", "quant", "spare_cores"), [("0.8b", "q8_0", 1), ("0.8b", "q8_0", 0), ("4b", "q4_k", 0)]
)
def test_decode_through_the_router(benchmark, tmp_path, shape, quant, spare_cores):
    """Streamed, and timed by the client. Both draft 3, so that only the router differs.

    Beside a GPU the router has a core to spare. With none, each chunk interrupts the model.
    """
    (model := tmp_path / "model.gguf").symlink_to(synthetic(shape, quant))
    flags = "-c", 2048, "-t", THREADS - spare_cores, "--port", 0, *DRAFT_3

    def speed_of(url):
        def run(repetition):
            arrivals = remote.ask([user(f"Story {repetition}")], 64).arrivals
            return 1 / (arrivals[-1] - arrivals[0])

        remote = Remote(url, "model", None, 0)
        run(0)
        return run

    with launched(model, *flags) as alone, launched("--models-dir", tmp_path, *flags) as router:
        speeds = interleaved(benchmark, 41, router=speed_of(router.url), alone=speed_of(alone.url))
    share = ratio(benchmark, "of one server's speed", speeds["router"], speeds["alone"])
    benchmark.extra_info["time added"] = f"{1 / share - 1:.1%}"
    judge(benchmark, share, at_least=0.98, tolerance=1.02)
