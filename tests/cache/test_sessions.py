import json
import random
import resource
import shutil
import signal

import numpy as np
import pytest

from pyllmtp import SessionError
from tests.cache.test_prefix import GREEDY, read, words
from tests.conftest import assert_same_until_a_near_tie, load, load_family
from tests.makers import synthetic

pytestmark = pytest.mark.usefixtures("cheap_checkpoints")

TALKS = [words(1, 120), words(2, 90)]


def converse(engine):
    """The next prompt of each of two conversations."""
    return [talk + engine.generate(talk, **GREEDY).token_ids + [5, 6] for talk in TALKS]


def outcome(engine, prompt):
    answer = engine.generate(prompt, **GREEDY | {"max_tokens": 32})
    return answer.stats.cached_tokens, answer.token_ids, answer.stats.accepted


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("ma séance") / "a b.session"
    with load() as engine:
        prompts = converse(engine)
        engine.save_session(path)
        return path, prompts, [outcome(engine, prompt) for prompt in prompts]


def rewritten(source, target, change):
    with np.load(source) as file:
        arrays = dict(file)
    manifest = json.loads(arrays["manifest"].tobytes())
    change(manifest, arrays)
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with target.open("wb") as file:
        np.savez(file, **arrays)
    return target


@pytest.mark.parametrize("kind", ["tiny", "demo", "chained"])
@pytest.mark.parametrize("how", ["file", "folder"])
def test_a_restart_keeps_the_count_the_text_and_the_acceptance(tmp_path, kind, how):
    options = {"cache_dir": tmp_path / "é"} if how == "folder" else {}
    with load_family(kind, **options) as engine:
        prompts = converse(engine)
        engine.save_session(tmp_path / "s")
    with load_family(kind) as engine:
        expected = [outcome(engine, prompt) for prompt in converse(engine)]
    with load_family(kind, **options) as engine:
        if how == "file":
            engine.load_session(tmp_path / "s")
        assert [outcome(engine, prompt) for prompt in prompts] == expected
    assert [cached for cached, *_ in expected] == [len(prompt) - 3 for prompt in prompts]


def garble_states(manifest, arrays):
    arrays |= {name: part[:99] for name, part in arrays.items() if name.endswith("/model")}


@pytest.mark.parametrize(
    "change", [garble_states, lambda manifest, _: manifest["origin"].update(layout="another")]
)
def test_a_state_that_llama_cpp_cannot_read_is_rebuilt(saved, tmp_path, change):
    path, prompts, expected = saved
    with load() as engine:
        engine.load_session(rewritten(path, tmp_path / "s", change))
        assert [outcome(engine, p)[:2] for p in prompts] == [e[:2] for e in expected]


@pytest.mark.parametrize(
    "options", [{"spec_type": "none"}, {"n_parallel": 2}, {"flash_attn": False}, {"n_max": 1}]
)
def test_other_settings_lose_nothing(saved, options):
    path, prompts, expected = saved
    with load(**options) as engine:
        engine.load_session(path)
        assert [outcome(engine, p)[0] for p in prompts] == [e[0] for e in expected]


def test_bad_files_leave_the_engine_whole(saved, tmp_path):
    path, prompts, expected = saved
    data, middle = path.read_bytes(), path.stat().st_size // 2
    flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
    newer = rewritten(path, tmp_path / "newer", lambda manifest, _: manifest.update(version=3))
    with load() as engine:
        converse(engine)
        for damaged in b"", b"hello", data[:middle], data[:-30], flipped:
            (tmp_path / "s").write_bytes(damaged)
            with pytest.raises(SessionError, match="cut off, damaged"):
                engine.load_session(tmp_path / "s")
        for other, cause in (newer, "Upgrade"), (tmp_path / "no", "No such"), (7, "must be a str"):
            with pytest.raises(SessionError, match=cause):
                engine.load_session(other)
        assert outcome(engine, prompts[0]) == expected[0]


def test_another_model_or_cache_type_is_refused(saved):
    with load(synthetic(noise=5)) as engine, pytest.raises(SessionError, match="another model"):
        engine.load_session(saved[0])
    with load(cache_type_k="q8_0") as engine, pytest.raises(SessionError, match=r"f16/f16.*q8_0"):
        engine.load_session(saved[0])


def test_a_full_disk_leaves_the_old_file(tiny, tmp_path):
    (tmp_path / "s").write_bytes(b"old")
    converse(tiny)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(SessionError, match="Free some space"):
            tiny.save_session(tmp_path / "s")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("s", b"old")]
    assert read(tiny.generate(TALKS[1], max_tokens=1)) == 1


def test_the_folder_is_bounded_and_survives_damage(tmp_path, caplog):
    options = {"cache_dir": tmp_path, "cache_dir_mib": 4, "cache_ram_mib": 1}
    with load(**options) as engine:
        for seed in range(8):
            engine.generate(words(seed, 200), max_tokens=1)
        assert read(engine.generate(words(6, 200), max_tokens=1)) == 1
    files = sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert 1 < len(files) < 8 and sum(file.stat().st_size for file in files) <= 4 << 20
    with load(**options) as engine:
        files[-1].write_bytes(b"damaged")
        assert read(engine.generate(words(6, 200), max_tokens=1)) == 200
    assert "Ignoring a file" in caplog.text


@pytest.mark.parametrize(
    ("kind", "slots", "seed"),
    [("tiny", 1, 0), ("tiny", 3, 1), ("gemma4", 2, 2), ("qwen3next", 2, 3), ("demo", 2, 4)],
)
def test_any_history_gives_a_fresh_engines_text(tmp_path, kind, slots, seed):
    rng, talks, streams, reused = random.Random(seed), [words(seed, 40)], [], 0
    options = {"n_ctx": 512 * slots, "n_parallel": slots, "n_ubatch": 64, "cache_ram_mib": 24}
    with load_family(kind, **options) as engine, load_family(kind, spec_type="none") as fresh:
        engine.save_session(tmp_path / "s")

        def check(prompt, request, answer):
            reference = fresh.generate(prompt, cache_prompt=False, **request)
            assert_same_until_a_near_tie(answer, reference, 0.02)

        for _ in range(40):
            talk = rng.choice(talks)
            action = rng.choice(
                ["go on", "go on", "edit", "fork", "open", "cancel", "save", "load"]
            )
            request = GREEDY | {"max_tokens": rng.randint(1, 9), "n_max": rng.choice([0, 2, 7])}
            if action in ("save", "load"):
                getattr(engine, f"{action}_session")(tmp_path / "s")
                continue
            if action == "fork":
                talks.append(talk := list(talk))
            if action in ("edit", "fork") or len(talk) > 300:
                del talk[rng.randrange(len(talk)) :]
            talk += words(rng.random(), rng.randint(1, 20))
            if action in ("open", "cancel"):
                stream = engine.stream(talk, **request)
                streams += [(list(talk), request, [next(stream)], stream)] * (action == "open")
                continue
            answer = engine.generate(talk, **request)
            check(talk, request, answer)
            talk += answer.token_ids
            reused += answer.stats.cached_tokens
        for prompt, request, begun, stream in streams:
            check(prompt, request, type(answer).of([*begun, *stream]))
    assert reused > 100


def test_relative_paths_outlast_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with load(cache_dir="conversations") as engine:
        engine.generate("Hello there", max_tokens=4)
        monkeypatch.chdir(tmp_path.parent)
    assert len(list((tmp_path / "conversations").iterdir())) == 1


def test_a_session_keeps_the_identity_that_the_model_had_at_load(tmp_path, tiny):
    shutil.copy(tiny.path, tmp_path / "m.gguf")
    with load(tmp_path / "m.gguf", profile=False) as engine:
        engine.generate("Hello there", max_tokens=4)
        shutil.copy(synthetic("tiny", "q4_k"), tmp_path / "new")
        (tmp_path / "new").replace(engine.path)
        engine.save_session(tmp_path / "s")
    tiny.load_session(tmp_path / "s")
    with load(tmp_path / "m.gguf") as other, pytest.raises(SessionError, match="another model"):
        other.load_session(tmp_path / "s")
