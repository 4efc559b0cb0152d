"""Drafts that cost nothing: what a grammar forces, a prediction, and lookup during an edit."""

import json
import logging
import sched
from pathlib import Path

import numpy as np
import pytest

from pyllmtp import Completion, InvalidOptionError
from pyllmtp.chat.call_formats import answer_grammar
from pyllmtp.decode.target import ModelTarget
from pyllmtp.draft.numbered_lines import unnumbered_blocks
from pyllmtp.llama.sampler import Rules, Sampler
from pyllmtp.options import RequestOptions, resolve
from tests.chat.scripted import CHAT_FAMILIES, WEATHER
from tests.conftest import PROMPT, load, needs_our_kernels, user

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "home": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "zip": {"type": "integer"}},
            "required": ["city", "zip"],
            "additionalProperties": False,
        },
        "is_member": {"type": "boolean"},
    },
    "required": ["name", "age", "home", "is_member"],
    "additionalProperties": False,
}
ANN = {"name": 'Ann "A, B": {', "age": 31, "home": {"city": "Bern", "zip": 3}, "is_member": True}
CODE = "".join(Path(sched.__file__).read_text("utf-8").splitlines(keepends=True)[30:130])


@pytest.fixture
def writes(monkeypatch):
    """Makes the model write a text, while the real sources and policy draft."""

    def script(engine, text):
        end = engine._file.values["tokenizer.ggml.eos_token_id"]
        tokens = [*engine.tokenize(text, add_special=False), end]

        def verify(target, sequences, drafts):
            outputs = real(target, sequences, drafts)
            for sequence, (logits, _) in zip(sequences, outputs, strict=True):
                ahead = tokens[len(sequence.tokens) - len(sequence.request.prompt) :]
                for row, token in zip(logits, ahead, strict=False):
                    row[token] = row.max() + 100
            return outputs

        monkeypatch.setattr(ModelTarget, "verify", verify)

    real = ModelTarget.verify
    return script


@pytest.fixture
def headless(gpu_costs):
    with load("headless", n_ctx=4096) as engine:
        yield engine


def sampler_after(engine, text):
    model, options = engine._model, resolve(RequestOptions, {"temperature": 0})
    sampler = Sampler(model, options, [], Rules(grammar=answer_grammar(PERSON)))
    for position, token in enumerate(engine.tokenize(text, add_special=False)):
        assert sampler.sample(np.eye(1, model.n_vocab, token, np.float32)[0], position) == token
    return sampler


@pytest.mark.parametrize(
    ("so_far", "forced"),
    [
        ("", '{"name": "'),
        ('{\n  "name": "Ann', ""),
        ('{\n  "name": "Ann, \\"A\\"",', '\n  "age": '),
        ('{\n  "name": "Ann",\n  "age": 31,\n', '  "home": {\n    "city": "'),
        (
            '{\n "name": "",\n "age": 1,\n "home": {\n  "city": "",\n  "zip": 3\n }',
            ',\n "is_member": ',
        ),
        ('{"name":"Ann",', ' "age":'),
        ('{"name":"Ann","age":31,', '"home":{"city":"'),
        ('{"name": "", "age": 1, "home": {"city": "", "zip": 3}, "is_member": t', "rue}"),
    ],
)
def test_forced_text_keeps_to_the_layout_so_far(tiny, so_far, forced):
    assert tiny.detokenize(sampler_after(tiny, so_far).forced_tokens([])) == forced


def test_forced_text_after_a_draft(tiny):
    sampler, draft = sampler_after(tiny, '{"name": "A'), tiny.tokenize('nn",', add_special=False)
    assert tiny.detokenize(sampler.forced_tokens(draft)) == ' "age": '
    assert sampler.forced_tokens(draft + draft) == []  # the grammar rejects that


def test_a_heads_guesses_obey_the_grammar(tiny):
    sampler = sampler_after(tiny, '{"')
    name, wrong, colon = (tiny.tokenize(text, add_special=False)[0] for text in ("name", "x", '":'))
    logits = np.zeros(tiny._model.n_vocab, np.float32)
    logits[[wrong, name, colon]] = 9, 8, 7
    for _ in range(2):  # each draft starts from the text so far
        assert [sampler.sample_draft(logits, position).token for position in (1, 2)] == [
            name,
            colon,
        ]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_schemas_keys_are_drafted(headless, writes, indent):
    writes(headless, text := json.dumps(ANN, indent=indent))
    answer = headless.generate(PROMPT, json_schema=PERSON, temperature=0)
    assert answer.text == text
    assert answer.stats.accepted_by_source["grammar"] > 0.4 * answer.stats.completion_tokens


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_a_tool_calls_tags_are_drafted(gpu_costs, writes, family):
    markup = CHAT_FAMILIES[family]
    with load(markup.model(), spec_type="ngram") as engine:
        writes(engine, markup.think % "So." + markup.call % "Bern")
        answer = engine.chat([user("Weather?")], [WEATHER], temperature=0, max_tokens=60)
    assert json.loads(answer.tool_calls[0].arguments) == {"city": "Bern", "days": 3}
    assert answer.stats.accepted_by_source["grammar"] >= 4


@needs_our_kernels
def test_forced_text_goes_on_from_the_heads_draft_and_the_text_stays_the_same(gpu_costs):
    request = {"json_schema": PERSON, "temperature": 0.5, "max_tokens": 80}
    request["cache_prompt"] = False  # or lookup would copy the first answer
    question, sources = [user("Describe a person in JSON.")], []
    with load("demo") as engine:
        for seed in range(3):  # a new engine's first rounds verify nothing, to time a plain one
            plain = engine.chat(question, n_max=0, seed=seed, **request)
            chunks = list(engine.stream_chat(question, seed=seed, **request))
            drafted = Completion.of(chunks)
            assert drafted.token_ids == plain.token_ids
            assert drafted.stats.accepted_by_source["grammar"] > 5
            sources += [set(chunk.sources) for chunk in chunks]
    assert any({"head", "grammar"} <= each for each in sources)


def edited(code):
    """Five scattered edits: changed words, an inserted line and a deleted one."""
    lines = code.splitlines(keepends=True)
    assert len(lines) == 100
    for index, (old, new) in zip([21, 48, 85], [("self", "this")] * 3, strict=True):
        index = next(i for i in range(index, 100) if old in lines[i])
        lines[index] = lines[index].replace(old, new, 1)
    del lines[70]
    lines.insert(35, "        log.debug('entering at %s with priority %s', time, priority)\n")
    return "".join(lines)


@pytest.mark.parametrize("number", ["", "{:6}\t", "{}: ", "{:05}| ", "{:4}→"])
def test_a_file_is_rewritten_with_long_drafts(headless, writes, number):
    """With no head, each of the inserted line's 18 tokens takes a round."""
    shown = "".join(number.format(i) + line for i, line in enumerate(CODE.splitlines(True), 1))
    writes(headless, text := edited(CODE))
    answer = headless.generate(f"The file:\n{shown}\nAgain, with some changes:\n", temperature=0)
    assert answer.text == text
    assert answer.stats.acceptance_length > 15
    assert len(answer.stats.rounds_per_depth) == 65


def test_only_runs_of_numbered_lines_are_taken():
    text = "1: one\n2: two\nprose\n" + "".join(f" {i}\t\tx = {i}\n" for i in range(7, 11)) + "end"
    assert list(unnumbered_blocks(text)) == ["\tx = 7\n\tx = 8\n\tx = 9\n\tx = 10\n"]


def test_a_prediction_is_followed_through_its_mistakes(headless, writes):
    writes(headless, text := edited(CODE))
    parts = [{"type": "text", "text": part} for part in (CODE[:50], CODE[50:])]
    for prediction in CODE, {"type": "content", "content": parts}:
        answer = headless.generate(PROMPT, prediction=prediction, temperature=0, cache_prompt=False)
        stats = answer.stats
        assert answer.text == text and stats.acceptance_length > 15
        assert stats.drafted_by_source["prediction"] - stats.accepted_by_source["prediction"] > 0
        assert sum(stats.accepted_by_source.values()) == stats.accepted
    without = headless.generate(PROMPT, temperature=0, max_tokens=40, cache_prompt=False)
    assert "prediction" not in without.stats.drafted_by_source


def test_a_useless_prediction_is_soon_dropped(headless):
    stats = headless.generate(PROMPT, prediction=CODE, max_tokens=100, temperature=0).stats
    assert sum(stats.rounds_per_depth[1:]) <= 3


def test_a_prediction_that_cannot_be_used(tiny, caplog):
    caplog.set_level(logging.INFO, "pyllmtp")
    tiny.generate(PROMPT, prediction="text", n_max=0, max_tokens=1)
    assert "prediction is ignored" in caplog.text
    for bad in 5, {"type": "content"}, {"type": "content", "content": [{"type": "image"}]}:
        with pytest.raises(InvalidOptionError, match="prediction"):
            tiny.generate(PROMPT, prediction=bad)


@needs_our_kernels
def test_each_sequence_of_a_batch_has_its_own_source(gpu_costs):
    request = {"max_tokens": 120, "temperature": 0, "ignore_eos": True}
    with load(n_parallel=2) as engine:
        plain = [engine.generate(p, n_max=0, cache_prompt=False, **request) for p in (PROMPT, "Hi")]
        generation, request = engine._generation, request | {"cache_prompt": False}
        predicted = generation.text(PROMPT, request | {"prediction": plain[0].text}, False)
        with generation.submitted([predicted, generation.text("Hi", request, False)]) as answers:
            batch = [*map(Completion.of, answers)]
    assert [answer.token_ids for answer in batch] == [answer.token_ids for answer in plain]
    assert batch[0].stats.accepted_by_source["prediction"] > 40
    assert batch[1].stats.accepted_by_source["head"] > 40


def test_spec_type_draft_mtp_says_what_it_leaves_out(caplog):
    caplog.set_level(logging.INFO, "pyllmtp")
    for spec_type, names in (
        ("draft-mtp", ["head", "prediction"]),
        ("draft-mtp,ngram-mod", ["head", "lookup", "prediction", "grammar"]),
    ):
        with load(spec_type=spec_type) as engine:
            assert [source.name for source in engine._loaded.resources.draft_sources] == names
    assert caplog.text.count("Leave it out to add") == 1
