"""Decode on an RPC worker behind a relay that adds a GPU's delay. Both sides use ggml's kernels."""

from contextlib import ExitStack, closing, contextmanager
from time import perf_counter, process_time

from tests.benchmarks.file_edit import WITH_NGRAM_MOD, file_edit
from tests.benchmarks.harness import THREADS, Work, over_the_best_depth
from tests.benchmarks.recorded import judge
from tests.devices.relay import Relay
from tests.devices.workers import Worker, only
from tests.makers import synthetic

DELAY = 0.0002  # seconds for each reply


def new_relay(stack):
    """A worker serves one process, so each engine gets its own."""
    worker = stack.enter_context(closing(Worker(threads=THREADS)))
    return stack.enter_context(closing(Relay(worker, DELAY)))


def compare(benchmark, work, peer_flags=(), **keywords):
    @contextmanager
    def start_peer(depth):
        with ExitStack() as stack:
            flags = "--rpc", new_relay(stack).endpoint, "-dev", "RPC0", *peer_flags
            yield stack.enter_context(work.theirs(depth, *flags))

    with ExitStack() as stack:
        ours = stack.enter_context(work.ours(**only(new_relay(stack))))
        return over_the_best_depth(benchmark, work, ours, start_peer, **keywords)[1]


def test_decode_over_a_relay(benchmark):
    judge(benchmark, compare(benchmark, Work(synthetic("0.8b"), 80, prompt_tokens=8)), at_least=1.3)


def test_a_file_edit(benchmark):
    work = file_edit("0.8b", "q8_0", 300)
    assert compare(benchmark, work, WITH_NGRAM_MOD, depths=("2", "3")) > 1


def test_the_host_rests_while_the_device_decodes(benchmark):
    """The relay's own time is included, since it runs in this process."""
    work = Work(synthetic("0.8b"), 80, prompt_tokens=8)
    with ExitStack() as stack:
        ours = stack.enter_context(work.ours(**only(new_relay(stack))))
        started, used = perf_counter(), process_time()
        benchmark.pedantic(work.run, args=[ours, 1])
        cores = (process_time() - used) / (perf_counter() - started)
    benchmark.extra_info["cores busy on the host"] = round(cores, 2)
    assert cores < 0.25
