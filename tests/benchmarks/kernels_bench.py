"""Our CPU kernels against ggml's: the experts' matmuls alone, and a real model's perplexity."""

import statistics
import subprocess
from pydoc_data.topics import topics
from time import perf_counter

import numpy as np
import pytest

from pyllmtp import Engine
from pyllmtp.llama.context import Span
from pyllmtp.llama.native import lib
from pyllmtp.load.kernel_coverage import KernelCoverage
from pyllmtp.models.file import ModelFile
from pyllmtp.plan.choice import MIN_GAIN
from tests.benchmarks.harness import KERNELS, THREADS, interleaved, ratio, smollm2
from tests.benchmarks.memory_limit import bytes_a_second
from tests.benchmarks.recorded import judge
from tests.conftest import needs_our_kernels, user
from tests.makers.synthetic import SHAPES
from tests.native.graph import QUANTIZED_TYPES, Graph
from tests.peer import llama_server

pytestmark = needs_our_kernels
A3B = SHAPES["a3b"]
# Each timed run starts its own threads, which take some milliseconds to get a core each.
TOKEN_LAYERS = 72
DISTINCT_LAYERS = 3  # their experts are many times the size of a CPU cache
TARGETS = dict.fromkeys(["Q4_K", "Q5_K", "Q8_0", "IQ4_XS", "MXFP4"], 1.15)  # over a plain read
TARGETS |= dict.fromkeys(["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XXS"], 1.6)


class ExpertLayers(Graph):
    """The gate, up and down matmuls of a3b's routed experts."""

    def __init__(self, kind, form):
        """`form` is "file", "ours" for our repacked one, or "ggml" for that of ggml's kernels."""
        super().__init__(2**31)
        up, down = (A3B.experts, A3B.ffn, A3B.width), (A3B.experts, A3B.width, A3B.ffn)
        self.layers = [
            [self.random_quantized(shape, kind) for shape in (up, up, down)]
            for _ in range(DISTINCT_LAYERS)
        ]
        self.matrices = [matrix for layer in self.layers for matrix in layer]
        self.buffers = [lib.mtp_repack_for_ggml(m) for m in self.matrices if form == "ggml"]
        for matrix in self.matrices if form == "ours" else ():
            self.repack(matrix, kind, KERNELS)

    def close(self):
        for buffer in self.buffers:
            lib.ggml_backend_buffer_free(buffer)
        super().close()

    def milliseconds(self, routes, kernels):
        """`routes` holds the experts of each token in each layer."""
        c, tokens = self.context, routes.shape[1]
        x, total = self.tensor(self.random(tokens, 1, A3B.width)), None
        for layer, route in enumerate(routes):
            (gate, up, down), ids = self.layers[layer % DISTINCT_LAYERS], self.tensor(route, "I32")
            gated, raised = (lib.ggml_mul_mat_id(c, matrix, x, ids) for matrix in (gate, up))
            hidden = lib.ggml_add(c, gated, raised)
            out = lib.ggml_mul_mat_id(c, down, hidden, ids)
            total = lib.ggml_add(c, total, out) if total else out
            for result in gated, raised, hidden, out, total:
                self.bytes_of(result)[:] = 0  # so that no page fault is timed
        started = perf_counter()
        assert lib.mtp_compute(c, total, kernels.encode(), THREADS)
        return 1000 * (perf_counter() - started)

    def milliseconds_to_read(self, routes):
        """The memory limit: a plain read of as many bytes as the routes need."""
        size = lib.ggml_nbytes(self.matrices[0])
        needed = sum(3 * len(np.unique(route)) for route in routes) * size / A3B.experts
        return 1000 * needed / bytes_a_second(THREADS, [*map(self.bytes_of, self.matrices)])


@pytest.fixture(scope="module", params=QUANTIZED_TYPES)
def experts(request):
    forms = ["file", "ggml", *["ours"] * request.param.startswith(("IQ2", "IQ3"))]
    layers = {form: ExpertLayers(request.param, form) for form in forms}
    yield request.param, layers
    for each in layers.values():
        each.close()


@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
def test_expert_matmuls(benchmark, experts, tokens):
    """Each side's weights are repacked where a load would repack them."""
    kind, layers = experts

    def routes(repetition):
        scores = np.random.default_rng(repetition).random(
            (TOKEN_LAYERS // tokens, tokens, A3B.experts)
        )
        return np.int32(scores.argsort()[..., : A3B.experts_used])

    def timer(form):
        kernels = "stock" if form == "ggml" else KERNELS
        return lambda repetition: layers[form].milliseconds(routes(repetition), kernels)

    timers = {form: timer(form) for form in layers}
    timers["read"] = lambda repetition: layers["file"].milliseconds_to_read(routes(repetition))
    times = interleaved(benchmark, 9, **timers)
    form, over_read = "file", ratio(benchmark, "over a plain read", times["file"], times["read"])
    if "ours" in times:
        repacked = ratio(benchmark, "repacked, over a plain read", times["ours"], times["read"])
        if over_read > MIN_GAIN * repacked:
            form, over_read = "ours", repacked
    assert ratio(benchmark, "of ggml's time", times[form], times["ggml"]) <= 1 or over_read <= 1.15
    if kind in TARGETS:
        judge(benchmark, over_read, at_most=TARGETS[kind], name=f"test_expert_matmuls[{kind}]")


def quantized_smollm(quant):
    """llama.cpp's own tool makes it from our Q8_0 conversion."""
    source = smollm2("1.7B")
    path = source.with_stem(f"{source.stem}-{quant}")
    if not path.exists():
        tool, partial = llama_server().with_name("llama-quantize"), path.with_suffix(".part")
        command = [tool, "--allow-requantize", source, partial, quant]
        subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def losses(path, kernels):
    """Each token's negative log-likelihood, over pages of Python's language reference."""
    length, batch, found = 384, 16, []
    with Engine(path, n_ctx=length, n_threads=THREADS, kernels=kernels, devices="none") as engine:
        context = engine._loaded.resources.context
        for topic in "execmodel", "objects", "exceptions", "specialnames":
            tokens = engine.tokenize(" ".join(topics[topic].split()))[: length + 1]
            context.remove(0, 0)
            for start in range(0, length, batch):
                rows, _ = context.verify([Span(0, start, tokens[start : start + batch], batch)])
                logits = np.float64([*rows])
                chosen = logits[np.arange(batch), tokens[start + 1 : start + batch + 1]]
                found.extend(np.logaddexp.reduce(logits, axis=1) - chosen)
    return np.array(found)


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q3_K_M"])
def test_a_real_model(benchmark, quant):
    path = quantized_smollm(quant)
    assert KernelCoverage.of(ModelFile.read(path), KERNELS).share == 1

    question = "Copy this text exactly: " + " ".join(topics["objects"].split()[:40])
    request = {"max_tokens": 48, "temperature": 0, "logprobs": 1, "cache_prompt": False}
    with Engine(path, n_ctx=512, n_threads=THREADS, devices="none") as engine:
        plain = engine.chat([user(question)], n_max=0, **request)
        drafted = engine.chat([user(question)], **request)
    benchmark.extra_info["answer"] = drafted.text
    benchmark.extra_info["draft tokens accepted"] = drafted.stats.accepted
    assert drafted.stats.accepted > 0
    assert (drafted.text, drafted.logprobs) == (plain.text, plain.logprobs)

    ours = benchmark.pedantic(losses, (path, "auto"))
    stock = losses(path, "stock")
    change = np.expm1(np.mean(ours - stock))
    error = statistics.stdev(ours - stock) / len(ours) ** 0.5
    benchmark.extra_info["perplexity"] = (
        f"{np.exp(ours.mean()):.3f}, and {np.exp(stock.mean()):.3f} with ggml's kernels: "
        f"{change:+.2%}, with a standard error of {error:.2%}"
    )
    assert change <= 0.005
