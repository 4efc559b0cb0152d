"""The attention kernel for CUDA and HIP, on the CPU."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from pyllmtp.llama import context_params
from pyllmtp.llama.devices import cpu
from pyllmtp.llama.graphs import Backend, Tensors
from pyllmtp.llama.native import ffi, lib
from tests.conftest import assert_same_until_a_near_tie, clear_of_near_ties, load
from tests.gpu.cases import assert_close, random_case, verify_of_27b
from tests.makers import ROOT, families, llama_cpp, made, synthetic
from tests.programs import program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs ucontext")

HARDWARE = {  # its flags, and the shared memory of a block
    "Ampere": ("-DEMULATED_WARP=32 -DMATRIX_NVIDIA", 99 << 10),
    "RDNA 3": ("-DEMULATED_WARP=32 -DMATRIX_RDNA3", 64 << 10),
    "RDNA 4": ("-DEMULATED_WARP=32 -DMATRIX_RDNA4", 64 << 10),
    "MI50": ("-DEMULATED_WARP=64", 64 << 10),
    "RDNA 2": ("-DEMULATED_WARP=32", 64 << 10),
}
CHECKED = "-O1 -fsanitize=address,alignment -fno-sanitize-recover=all"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    builds = {name: f"{flags} {CHECKED}" for name, (flags, _) in HARDWARE.items()}
    builds["fast"] = "-O2 -DEMULATED_WARP=32"
    builds["library"] = "-O2 -DEMULATED_WARP=32 -shared -fPIC"
    folder, here = tmp_path_factory.mktemp("emulator"), ROOT / "tests/gpu"
    includes = [f"-I{p}" for p in (here, ROOT / "pyllmtp/native/gpu", llama_cpp() / "ggml/include")]
    command = [program("g++"), "-std=c++17", "-march=native", "-fno-strict-aliasing", *includes]

    def build(name):
        output = [here / "emulator.cpp", "-o", folder / name]
        subprocess.run([*command, "-ffp-contract=off", *builds[name].split(), *output], check=True)
        return folder / name

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(builds, pool.map(build, builds), strict=True))


def emulate(emulator, cases, n_cores, shared_bytes):
    """Each case's result, and the bytes that it moved."""
    parts, backend = [], Backend(cpu())
    for case in cases:
        node = case.node(tensors := Tensors(backend))
        tensors.allocate()
        for tensor in filter(None, [node, *node.src]):
            size = lib.ggml_nbytes(tensor)
            data = ffi.buffer(tensor.data, size)[:]
            parts += [ffi.buffer(tensor)[:], np.uint64(size).tobytes(), data]
    command = [emulator, str(n_cores), str(shared_bytes)]
    run = subprocess.run(command, input=b"".join(parts), capture_output=True)
    assert not run.returncode, run.stderr.decode()
    layout = [(str(i), [("out", "f4", c.q.shape), ("moved", "u8")]) for i, c in enumerate(cases)]
    return list(np.frombuffer(run.stdout, layout)[0])


@pytest.mark.parametrize("hardware", HARDWARE)
def test_against_float64_and_against_a_token_alone(built, hardware):
    first = 12 * list(HARDWARE).index(hardware)
    cases = [random_case(seed) for seed in range(first, first + 12)]
    tokens = [i % case.q.shape[1] for i, case in enumerate(cases)]
    alone = [case.alone(token) for case, token in zip(cases, tokens, strict=True)]
    results = emulate(built[hardware], cases + alone, 3, HARDWARE[hardware][1])
    for i, (case, token) in enumerate(zip(cases, tokens, strict=True)):
        assert_close(results[i]["out"], case.expected())
        assert results[i]["out"][0, token].tobytes() == results[12 + i]["out"].tobytes()


def test_a_verify_moves_little_more_than_the_cache(built):
    """With as many splits as any card gets. KV heads share nothing, so one stands for all four."""
    case, cache_bytes = verify_of_27b(n_kv_heads=1)
    window = replace(case, mask=np.where(np.arange(76_032) > 72_000, case.mask, -np.inf))
    whole, windowed = emulate(built["fast"], [case, window], 1000, 64 << 10)
    print(f"{whole['moved'] / cache_bytes:.3f} times the cache's bytes")
    assert_close(whole["out"], case.expected())
    assert 1 < whole["moved"] / cache_bytes <= 1.15
    assert windowed["moved"] < 0.25 * cache_bytes


FAMILIES = {  # with heads of a size that the kernel takes: a model, its head, and options
    "qwen35": lambda: (synthetic("tiny-wide-heads"), None, {"n_parallel": 2}),
    "qwen35moe": lambda: (synthetic("tiny-moe-wide-heads"), None, {"kv_unified": True}),
    "qwen3next": lambda: (made(families.write_qwen3next, "tiny-moe-wide-heads"), None, {}),
    "qwen4exp": lambda: (made(families.write_qwen4exp, "tiny-moe-wide-heads"), None, {}),
    "step35": lambda: (made(families.write_step35, shape="tiny-wide-heads"), None, {}),
    "gemma4": lambda: (
        made(families.write_gemma4, shape="tiny-wide-heads"),
        made(families.write_gemma4_assistant, "tiny-wide-heads"),
        {"n_parallel": 2},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_decodes_through_the_emulator(built, monkeypatch, family):
    emulator, real_params = ctypes.CDLL(built["library"]), context_params.context_params
    counts = [ctypes.c_int.in_dll(emulator, name) for name in ("n_emulated", "n_declined")]

    def with_emulator(*arguments):
        params = real_params(*arguments)
        address = ctypes.cast(emulator.replace_attention, ctypes.c_void_p).value
        params.cb_eval = ffi.cast(ffi.typeof(params.cb_eval), address)
        return params

    model, head, options = FAMILIES[family]()
    options |= {"draft_model": head, "cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    request = {"max_tokens": 24, "temperature": 0, "logprobs": 5, "cache_prompt": False}
    with load(model, **options) as engine:
        prompt = clear_of_near_ties(engine, list(range(300, 540)))  # the answer crosses 256 cells
        reference = engine.generate(prompt, **request)

    for module in "context_params", "context":  # the model's context, and its head's
        monkeypatch.setattr(f"pyllmtp.llama.{module}.context_params", with_emulator)
    with load(model, **options) as engine:
        counts[0].value = counts[1].value = 0
        plain = engine.generate(prompt, n_max=0, **request)
        drafted = engine.generate(prompt, n_max=3, adaptive=False, **request)
    assert counts[0].value >= 24 and not counts[1].value
    assert_same_until_a_near_tie(plain, reference)
    assert_same_until_a_near_tie(drafted, plain)
    assert drafted.stats.accepted > 0
