"""Each kernel against ggml's and against float64, and each token against itself alone."""

import functools

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from pyllmtp.llama.native import kernel_sets, lib
from tests.native.graph import FLOAT_TYPES, QUANTIZED_TYPES, Graph

pytestmark = pytest.mark.parametrize("kernels", kernel_sets())


@pytest.fixture
def g():
    graph = Graph()
    yield graph
    graph.close()


def error(got, wanted):
    return np.abs(got - wanted).max() / np.sqrt(np.mean(np.square(wanted)))


def exactly_quantizable(rng, count, width, kind):
    """Activations that lose nothing as bytes, so that any fault in a kernel stands out.

    Each group of 16 reaches 127 once, and is otherwise too small to risk a 16-bit overflow. The
    magnitude changes only between spans that share no activation scale.
    """
    pairs = rng.integers(-15, 16, (count * width // 16, 8, 2)).astype(np.float32)
    peaks = rng.choice([-127, 127], (len(pairs), 1)) * np.eye(2)[rng.integers(0, 2, len(pairs))]
    pairs[np.arange(len(pairs)), rng.integers(0, 8, len(pairs))] = peaks
    span = 128 if gguf.GGML_QUANT_SIZES[Q[kind]][0] == 256 else 32
    magnitudes = np.float32(2.0 ** rng.integers(-3, 3, (count, width // span)))
    return pairs.reshape(count, width) * magnitudes.repeat(span, 1)


@pytest.mark.parametrize("kind", QUANTIZED_TYPES + FLOAT_TYPES)
@pytest.mark.parametrize("rows", [1, 7, 16, 24, 33, 100])
def test_matmul(g, kernels, kind, rows):
    # Rows shorter than a superblock, with part of one at the end, and cut into chunks.
    # A LoRA adapter's rank, which can be any number, is the width of one of its matrices.
    widths = [1, 8, 20, 32, 96, 256, 576, 704, 768] + [13_568, 13_600] * (rows == 7)
    for width in (w for w in widths if w % gguf.GGML_QUANT_SIZES[Q[kind]][0] == 0):
        weights, held = g.weights((rows, width), kind)
        x = g.random(41, width) if width % 32 else exactly_quantizable(g.rng, 41, width, kind)
        whole = g.run("mul_mat", weights, g.tensor(x), kernels=kernels)[0, 0]
        assert error(whole, x @ held.T) < 1e-4

        for count in [*range(1, 19), 23, 25]:
            part = g.run("mul_mat", weights, g.tensor(x[-count:]), kernels=kernels, threads=1)
            assert np.array_equal(part[0, 0], whole[-count:])

        x = g.tensor(g.random(41, width))
        ours, stock = (g.run("mul_mat", weights, x, kernels=k) for k in (kernels, "stock"))
        norms = np.linalg.norm(held, axis=1)  # random rows differ in size
        assert error(ours / norms, stock / norms) < 0.08


@pytest.mark.parametrize("kind", FLOAT_TYPES)
def test_a_token_gets_the_same_bits_in_a_prefill(g, kernels, kind):
    weights, x = g.weights((40, 256), kind)[0], g.random(512, 256)
    whole, alone = (g.run("mul_mat", weights, g.tensor(v), kernels=kernels) for v in (x, x[-1:]))
    assert np.array_equal(whole[0, 0, -1:], alone[0, 0])


@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
def test_extreme_values_do_not_saturate(g, kernels, kind):
    signs = np.sign(g.random(16, 256))
    signs[0], signs[1] = 1, -1
    weights, held = g.stored(signs, kind)
    x = np.vstack([signs, np.zeros((1, 256), np.float32)])
    got = g.run("mul_mat", weights, g.tensor(x), kernels=kernels)[0, 0]
    # Such activations may get as few as 31 steps. One overflow would cost 5% of the largest sum.
    assert np.abs(got - x @ held.T).max() < 0.02 * 256


@pytest.mark.parametrize("kind", ["Q8_0", "F16"])
def test_matmul_broadcasts_over_heads(g, kernels, kind):
    weights, held = g.stored(g.random(2, 3, 20, 64), kind)
    x = exactly_quantizable(g.rng, 60, 64, kind).reshape(2, 6, 5, 64)
    got = g.run("mul_mat", weights, g.tensor(x), kernels=kernels)
    assert error(got, x @ held.repeat(2, 1).swapaxes(-1, -2)) < 1e-4


@pytest.mark.parametrize("kind", [*QUANTIZED_TYPES, "BF16"])
@pytest.mark.parametrize("inputs_per_token", [1, 3])
def test_experts(g, kernels, kind, inputs_per_token):
    weights, held = g.weights((6, 40, 256), kind)
    x = exactly_quantizable(g.rng, 50 * inputs_per_token, 256, kind).reshape(50, -1, 256)
    ids = np.array([g.rng.permutation(6)[:3] for _ in x], np.int32)
    ids[7, 1] = -1  # a skipped slot

    def run(count, kernels):
        inputs = g.tensor(x[:count]), g.tensor(ids[:count], "I32")
        return g.run("mul_mat_id", weights, *inputs, kernels=kernels)[0]

    whole = run(50, kernels)
    assert error(whole, (held[ids] @ x[..., None])[..., 0] * (ids >= 0)[..., None]) < 1e-4
    sizes = np.linalg.norm(held, axis=-1)[ids] * np.linalg.norm(x, axis=-1, keepdims=True)
    assert error(whole / sizes, run(50, "stock") / sizes) < 0.08
    for count in (1, 2, 4, 9, 17):
        assert np.array_equal(run(count, kernels), whole[:count])

    is_repacked = g.repack(weights, kind, kernels)
    assert is_repacked == kind.startswith(("IQ2", "IQ3"))
    if is_repacked:
        g.bytes_of(weights)[:] = 0
        assert all(np.array_equal(run(count, kernels), whole[:count]) for count in (1, 4, 50))


@pytest.mark.parametrize(("tokens", "most_barriers"), [(1, 6), (4, 7), (40, 13)])
def test_a_layer_of_experts(g, kernels, tokens, most_barriers):
    """As llama.cpp builds it, in 23 steps. Threads that run ahead would give other results."""
    width, ffn, n_experts, n_used = 2048, 512, 128, 8
    router = g.tensor(g.random(n_experts, width) / 30)
    gate, up = (g.random_quantized((16, ffn, width), "Q8_0") for _ in range(2))
    down, x = g.random_quantized((16, width, ffn), "Q8_0"), g.tensor(g.random(tokens, width) / 30)
    for matrix in gate, up, down:  # the experts overlap, to save memory
        matrix.ne[2], matrix.nb[2] = n_experts, 32 * matrix.nb[1]

    probabilities = g.node("soft_max", g.node("mul_mat", router, x))
    ids = g.node("argsort_top_k", probabilities, n_used)
    chosen = g.node("get_rows", g.node("reshape_3d", probabilities, 1, n_experts, tokens), ids)
    chosen = g.node("reshape_3d", chosen, n_used, tokens, 1)
    shares = g.node("div", chosen, g.node("clamp", g.node("sum_rows", chosen), 1e-4, np.inf))
    inputs = g.node("reshape_3d", x, width, 1, tokens)
    hidden = g.node("swiglu_split", *(g.node("mul_mat_id", m, inputs, ids) for m in (gate, up)))
    results = g.node("mul_mat_id", down, hidden, ids)
    weighted = g.node("mul", results, g.node("reshape_3d", shares, 1, n_used, tokens))
    rows = [
        g.node("view_2d", weighted, width, tokens, weighted.nb[2], i * weighted.nb[1])
        for i in range(n_used)
    ]
    total = functools.reduce(functools.partial(g.node, "add"), rows)

    before = lib.mtp_kernels_barriers()
    alone = g.compute(total, kernels, threads=1).copy()
    print(f"{(barriers := lib.mtp_kernels_barriers() - before)} barriers")
    assert barriers <= most_barriers
    for threads in 2, 2, 5:
        for stale in probabilities, shares, hidden, results:
            g.bytes_of(stale)[:] = 0
        assert np.array_equal(g.compute(total, kernels, threads), alone)
    assert error(alone, g.compute(total, "stock")) < 0.15


@pytest.mark.parametrize("width", [20, 128, 2560])
def test_rms_norm(g, kernels, width):
    x, weights = 3 * g.random(2, 3, 5, width), g.random(3, 1, width)
    normed = x / np.sqrt(np.mean(np.float64(x) ** 2, axis=-1, keepdims=True) + 0.1)
    assert error(g.run("rms_norm", g.tensor(x), 0.1, kernels=kernels), normed) < 1e-5

    def with_weights(multiply):
        norm = lib.ggml_rms_norm(g.context, g.tensor(x), 0.1)
        return g.run(multiply, norm, g.tensor(weights), kernels=kernels)

    fused = with_weights("mul_inplace")
    assert error(fused, normed * weights) < 1e-5
    assert np.array_equal(fused, with_weights("mul"))


def test_a_factor_for_each_row(g, kernels):
    x, factors = g.random(2, 3, 5, 64), g.random(3, 5, 1)
    got = g.run("mul", g.tensor(x), g.tensor(factors), kernels=kernels)
    assert np.array_equal(got, x * factors)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "BF16"])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(8, 2, 256), (9, 3, 64), (2, 2, 128)])
def test_attention(g, kernels, kind, heads, kv_heads, width):
    cells, tokens, first = 2304, 40, 2030  # the batch crosses the end of a span
    keys, values = g.random(kv_heads, cells, width), g.random(kv_heads, cells, width)
    q = 2 * g.random(heads, tokens, width)
    distance = first + np.arange(tokens)[:, None] - np.arange(cells)
    mask = np.where((distance >= 0) & (distance < 1900), 0, -np.inf).astype(np.float32)

    def run(start, end, kernels, cells=cells, threads=2):
        cache = (g.tensor(x[:, :cells], kind) for x in (keys, values))
        inputs = g.tensor(q[:, start:end]), *cache, g.tensor(mask[start:end, :cells], "F16")
        settings = width**-0.5, 0, 0
        return g.run("flash_attn_ext", *inputs, *settings, kernels=kernels, threads=threads)[0]

    k, v = (g.stored(x, kind)[1].repeat(heads // kv_heads, 0) for x in (keys, values))
    weights = np.exp(q @ k.swapaxes(1, 2) * width**-0.5 + mask)
    whole = run(0, tokens, kernels)
    assert error(whole, (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1)) < 1e-4
    assert error(whole, run(0, tokens, "stock")) < 0.3  # ggml rounds queries and sums to 8-16 bits
    assert np.array_equal(run(0, 1, kernels, cells=2048, threads=1), whole[:1])
    for start, end in (39, 40), (16, 20), (10, 26):
        assert np.array_equal(run(start, end, kernels), whole[start:end])


@pytest.mark.parametrize(("soft_cap", "has_sinks"), [(2.0, False), (50.0, False), (0, True)])
def test_attention_with_a_soft_cap_or_sinks(g, kernels, soft_cap, has_sinks):
    heads, tokens, cells, width = 6, 40, 1280, 64
    (keys, k), (values, v) = (g.stored(g.random(2, cells, width), "F16") for _ in range(2))
    q, sinks = 3 * g.random(heads, tokens, width), np.float32([-20, 0, 5, 9, 12, 30])
    mask = np.float32(np.where(np.arange(cells) <= 1000 + np.arange(tokens)[:, None], 0, -np.inf))

    def run(start, end, kernels=kernels):
        inputs = g.tensor(q[:, start:end]), keys, values, g.tensor(mask[start:end], "F16")
        node = g.node("flash_attn_ext", *inputs, width**-0.5, 0, soft_cap)
        if has_sinks:
            lib.ggml_flash_attn_ext_add_sinks(node, g.tensor(sinks))
        return g.compute(node, kernels)[0]

    scores = q @ k.repeat(3, 0).swapaxes(1, 2) * width**-0.5
    weights = np.exp((soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + mask)
    total = weights.sum(-1, keepdims=True) + has_sinks * np.exp(np.float64(sinks))[:, None, None]
    whole = run(0, tokens)
    assert error(whole, (weights @ v.repeat(3, 0) / total).swapaxes(0, 1)) < 1e-4
    assert error(whole, run(0, tokens, "stock")) < 0.1
    for start, end in (0, 1), (22, 26):
        assert np.array_equal(run(start, end), whole[start:end])


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("tokens", "snapshots"), [(1, 1), (3, 5), (5, 5), (9, 3)])
def test_delta_net(g, kernels, size, tokens, snapshots):
    q, k = (g.random(2, tokens, 2, size) / size**0.5 for _ in range(2))
    v, state = g.random(2, tokens, 4, size), g.random(2, 4, size, size)
    decay, beta = -np.abs(g.random(2, tokens, 4, 1)), np.abs(np.tanh(g.random(2, tokens, 4, 1)))
    inputs = [g.tensor(x) for x in (q, k, v, decay, beta, state)]
    written = v.size + min(tokens, snapshots) * state.size
    ours, stock = (
        g.run("gated_delta_net", *inputs, snapshots, kernels=k).ravel()[:written]
        for k in (kernels, "stock")
    )
    assert error(ours[: v.size], stock[: v.size]) < 1e-4
    assert error(ours[v.size :], stock[v.size :]) < 1e-4
