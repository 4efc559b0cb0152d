import signal
from collections import Counter
from contextlib import closing

import pytest

from pyllmtp import DecodeError, InvalidOptionError, ModelLoadError
from pyllmtp.bench.peer import free_port
from tests.conftest import PROMPT, assert_same_until_a_near_tie, clear_of_near_ties, load
from tests.devices.test_offload import GREEDY
from tests.devices.workers import Worker, only


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"tensor_split": "1,1"}, [3, 2]),
        ({"tensor_split": [1, 5]}, [1, 4]),
        ({"split_mode": "none"}, [5, 0]),
    ],
    ids=str,
)
def test_mtp_across_two_workers(workers, tiny, options, blocks):
    placement, prompt = only(*workers), clear_of_near_ties(tiny, PROMPT)
    with load(**placement, **options) as engine:
        places = Counter(d for name, d in engine.tensor_devices().items() if "ffn_up" in name)
        assert [places[name] for name in placement["devices"]] == blocks
        out = engine.generate(prompt, **GREEDY)
        pipelined = options.get("split_mode") != "none"
        assert engine._loaded.resources.context.n_batch == (1024 if pipelined else 512)
    assert_same_until_a_near_tie(out, tiny.generate(prompt, **GREEDY))
    assert out.stats.acceptance_length > 2


def test_other_engines_do_not_see_the_workers(workers):
    with load(**only(workers[0])), load(devices=None) as local:
        assert not any(place.startswith("RPC") for place in local.tensor_devices().values())


def test_a_worker_that_cannot_be_reached():
    with pytest.raises(ModelLoadError, match=r"Cannot reach the worker.*pyllmtp worker"):
        load(rpc=f"127.0.0.1:{free_port()}")
    with pytest.raises(InvalidOptionError, match="HOST:PORT"):
        load(rpc="127.0.0.1")


def test_a_worker_that_dies():
    with closing(Worker()) as worker, load(**only(worker)) as engine:
        expected = engine.generate(PROMPT, **GREEDY).token_ids
        stream = engine.stream(PROMPT, ignore_eos=True)
        next(stream)
        worker.close()
        for attempt in lambda: list(stream), lambda: engine.generate(PROMPT):
            with pytest.raises(DecodeError, match=f"{worker.endpoint} went away"):
                attempt()
    with closing(Worker(worker.port)) as again, load(**only(again)) as engine:
        assert engine.generate(PROMPT, **GREEDY).token_ids == expected


def test_a_lost_worker_shows_in_the_health_and_loses_no_stored_conversation(tmp_path):
    prompts = [[1000 * number + i for i in range(40)] for number in range(1, 5)]
    with closing(Worker()) as worker, load(cache_dir=tmp_path, **only(worker)) as engine:
        for prompt in prompts:
            engine.generate(prompt, max_tokens=1)
        worker.close()
        for prompt in prompts:
            with pytest.raises(DecodeError):
                engine.generate(prompt, max_tokens=1)
        with pytest.raises(DecodeError, match="went away"):
            engine.check_health()
    assert len(list(tmp_path.iterdir())) >= 3  # the last one was only on the worker


def test_a_silent_worker_times_out(monkeypatch):
    monkeypatch.setenv("PYLLMTP_RPC_TIMEOUT", "3")
    with closing(Worker()) as worker, load(**only(worker)) as engine:
        worker.process.send_signal(signal.SIGSTOP)
        with pytest.raises(DecodeError, match="silent for too long"):
            engine.generate(PROMPT)
