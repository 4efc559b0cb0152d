"""What a prefill uploads of the weights in host memory, beside llama-server's defaults."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.makers import ROOT, synthetic
from tests.peer import Peer

PROMPT = random.Random(0).choices(range(1000, 30_000), k=8192)
FLAGS = "--cpu-moe", "-c", "163840", "-ctk", "q8_0", "-ctv", "q8_0"
OPTIONS = {"cpu_moe": True, "n_ctx": 163_840, "cache_type_k": "q8_0", "cache_type_v": "q8_0"}
OPTIONS["moe_cache_mib"] = 0  # which would hold all of so small a model
PREFILL = """
import json, os, sys
from pyllmtp import Engine
with Engine(sys.argv[1], profile=False, **json.loads(sys.argv[2])) as engine:
    open(os.environ["UPLOADS"], "w").close()
    engine.generate(json.load(sys.stdin), max_tokens=1)
"""


def test_a_prefill_uploads_a_third_of_what_llama_server_does(device, tmp_path, monkeypatch):
    if "rpc" in device[0]:
        pytest.skip("a worker computes with no weights but its own")
    library, uploads, model = tmp_path / "count.so", tmp_path / "uploads", synthetic("tiny-moe")
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("count_uploads.c"), "-o", library],
        check=True,
    )
    monkeypatch.setenv("LD_PRELOAD", f"{library} {os.environ.get('LD_PRELOAD', '')}")
    monkeypatch.setenv("UPLOADS", str(uploads))

    def per_token():
        return sum(map(int, uploads.read_text().split())) / len(PROMPT)

    command = [sys.executable, "-c", PREFILL, model, json.dumps(OPTIONS | device[0])]
    subprocess.run(command, input=json.dumps(PROMPT), text=True, cwd=ROOT, check=True)
    ours = per_token()
    with Peer(model, *FLAGS, *device[1]) as peer:
        uploads.write_text("")
        peer.timings(PROMPT, 1)
    print(f"Bytes for each prompt token: {ours:.0f}, and llama-server's {per_token():.0f}")
    assert 0 < ours <= per_token() / 3
