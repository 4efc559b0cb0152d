"""Decode and prefill speed against another version of pyllmtp, each on its defaults."""

import json
import sys
from contextlib import ExitStack
from subprocess import PIPE, Popen

import pytest

from tests.benchmarks.harness import Work, interleaved, other_python, ratio
from tests.makers import synthetic

# It uses only what every version has, and answers each request with its two speeds.
ANSWER_EACH_LINE = """
import json, sys
from pyllmtp import Engine
with Engine(sys.argv[1], **json.loads(sys.argv[2])) as engine:
    for line in sys.stdin:
        stats = engine.generate(**json.loads(line)).stats
        print(stats.decode_tps, stats.prompt_tps, flush=True)
"""


@pytest.mark.parametrize(
    ("shape", "quant"),
    [("0.8b", "q8_0"), ("0.8b", "q4_k"), ("4b", "q8_0"), ("4b", "q4_k"), ("a3b-small", "q4_k")],
)
def test_speed_against_another_version(benchmark, tmp_path, shape, quant):
    pythons = {"ours": sys.executable, "other": other_python()}
    work = Work(synthetic(shape, quant), 80 if shape == "0.8b" else 40, prompt_tokens=64)
    prefill = {name: [] for name in pythons}

    def start(name):
        command = [pythons[name], "-c", ANSWER_EACH_LINE, work.model, json.dumps(work.options())]
        # Outside the checkout, which the other version would import instead of its own.
        process = Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=tmp_path)
        stack.enter_context(process)

        def run(repetition):
            request = {"prompt": work.prompt(repetition), "max_tokens": work.tokens}
            print(json.dumps(request | work.sampling(repetition)), file=process.stdin, flush=True)
            decode_tps, prompt_tps = map(float, process.stdout.readline().split())
            prefill[name].append(prompt_tps)
            return decode_tps

        run(0)  # only to warm it up
        prefill[name].clear()
        return run

    with ExitStack() as stack:
        decode = interleaved(benchmark, 9, **{name: start(name) for name in pythons})
    speeds = {"decode": decode, "prefill": prefill}
    assert min(ratio(benchmark, n, s["ours"], s["other"]) for n, s in speeds.items()) >= 0.98
