import math

import numpy as np
import pytest

from pyllmtp.llama.logits import Logits
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import ffi
from pyllmtp.llama.placement import Placement
from pyllmtp.llama.sampler import Sampler
from pyllmtp.options import EngineOptions, RequestOptions, resolve
from tests.makers import synthetic

TOKENS = [5, 70_000, 12, 151_000, 640, 9, 33_333, 2]
LOGITS = np.array([3.0, 2.6, 2.1, 1.5, 1.2, 0.4, 0.1, -1.0], np.float32)
OPEN = {"temperature": 1, "top_k": 8, "top_p": 1, "min_p": 0, "seed": 0}


@pytest.fixture(scope="module")
def model():
    model = Model(synthetic(), resolve(EngineOptions, {}), Placement())
    yield model
    model.close()


@pytest.fixture
def logits(model):
    logits = np.random.default_rng(0).uniform(-40, -30, model.n_vocab).astype(np.float32)
    logits[TOKENS] = LOGITS
    return logits


def sampler(model, prompt=(), **request):
    return Sampler(model, resolve(RequestOptions, OPEN | request), prompt)


def chi_square(draws, logits):
    expected = len(draws) * np.exp(logits) / np.exp(logits).sum()
    counts = np.array([draws.count(token) for token in TOKENS[: len(logits)]])
    assert counts.sum() == len(draws)
    return ((counts - expected) ** 2 / expected).sum()


@pytest.mark.parametrize(
    ("request_", "kept"),
    [({}, 8), ({"temperature": 0.6, "top_k": 5}, 5), ({"top_p": 0.8}, 4), ({"min_p": 0.3}, 3)],
    ids=str,
)
def test_the_draw_has_the_models_distribution(model, logits, request_, kept):
    one = sampler(model, **request_)
    by_position = [one.sample(logits, position) for position in range(6000)]
    by_seed = [sampler(model, **request_, seed=seed).sample(logits, 7) for seed in range(6000)]
    wanted = LOGITS[:kept] / request_.get("temperature", 1)
    for draws in by_position, by_seed:
        assert chi_square(draws, wanted) < 24.3  # p = 0.001 at 7 degrees of freedom
        assert chi_square(draws, wanted * 1.2) > 24.3  # so the test can tell


def test_a_perfect_head_guesses_every_draw(model, logits):
    one = sampler(model, seed=11)
    for position in range(200):
        guess = one.sample_draft(logits, position)
        assert guess.token == one.sample(logits, position)
    assert guess.confidence == pytest.approx(np.exp(LOGITS[0]) / np.exp(LOGITS).sum())


def test_requests_with_no_seed_differ(model, logits):
    first, second = (sampler(model, seed=None) for _ in range(2))
    assert any(first.sample(logits, i) != second.sample(logits, i) for i in range(100))


@pytest.mark.parametrize(
    ("prompt", "request_", "expected"),
    [
        ([], {}, [5, 5, 5]),
        ([], {"logit_bias": {5: -math.inf, 70_000: -1}}, [12, 12, 12]),
        ([], {"logit_bias": {777: 100}}, [777] * 3),
        ([5], {"presence_penalty": 1}, [70_000, 12, 5]),
        ([], {"frequency_penalty": 0.3}, [5, 5, 70_000]),
        ([5, 70_000], {"repeat_penalty": 3}, [12, 151_000, 640]),
        ([5, 70_000], {"repeat_penalty": 3, "repeat_last_n": 1}, [5, 70_000, 5]),
        ([777], {"presence_penalty": -100}, [777] * 3),
    ],
)
def test_biases_and_penalties(model, logits, prompt, request_, expected):
    for likeliest in {"temperature": 0}, {"top_k": 1}, {"top_k": 0, "temperature": 1e-3}:
        one = sampler(model, prompt, **request_ | likeliest)
        assert [one.sample(logits, position) for position in range(3)] == expected


def test_ignore_eos(model, logits):
    end = model.tokenize("<|im_end|>", False, True)[0]
    logits[end] = 50
    assert sampler(model, temperature=0).sample(logits, 0) == end
    assert sampler(model, temperature=0, ignore_eos=True).sample(logits, 0) == 5


@pytest.mark.parametrize("seed", range(40))
def test_the_best_logits_give_the_same_draw_as_all(model, seed):
    """Logits are rounded, so that ties fall on the cuts too."""
    rng = np.random.default_rng(seed)
    choices = {
        "temperature": [0, 0.7, 5],
        "top_k": [1, 20, 20, 64, 200],
        "top_p": [0.9, 1],
        "presence_penalty": [0, 1.5, 1.5, 1.5, -3],
        "repeat_penalty": [1, 1.3],
        "logit_bias": [None, None, {7: -math.inf, 8: -2}, {3000: 6}],
    }
    request = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    can_lift = request["presence_penalty"] < 0 or 3000 in (request["logit_bias"] or ())
    from_all, from_best = (sampler(model, range(40), **request, seed=seed) for _ in range(2))
    fetches = []
    for position in range(30):
        logits = rng.normal(size=model.n_vocab).astype(np.float32).round(1 + seed % 3)
        logits[:60] += 4
        tokens = rng.permutation(np.argpartition(-logits, 128)[:128]).astype(np.int32)
        arrays = ffi.from_buffer("int32_t[]", tokens), ffi.from_buffer("float[]", logits[tokens])
        best = Logits(arrays[1], 1, 128, arrays[0], lambda _, row=logits: fetches.append(1) or row)
        assert from_best.sample(best, position) == from_all.sample(logits, position)
    if can_lift or (request["temperature"] and request["top_k"] == 200):
        assert len(fetches) == 30
    elif request["top_k"] <= 20:
        assert not fetches
