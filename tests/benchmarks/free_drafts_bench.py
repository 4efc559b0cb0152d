"""Drafts that cost nothing, on real models: a grammar, a prediction, and lookup in an edit."""

import difflib
import inspect
import json
import shlex
import subprocess
import sys

import pytest

from pyllmtp.bench.engines import OFF
from pyllmtp.models.demo import demo_model
from tests.benchmarks import constrained_rounds
from tests.benchmarks.harness import (
    THREADS,
    Questions,
    best_depth,
    interleaved,
    other_python,
    ratio,
    smollm2,
)
from tests.conftest import user

TEXT, NUMBER, TRUTH = ({"type": kind} for kind in ("string", "integer", "boolean"))
RECORDS = {
    "a novel": {
        **dict.fromkeys(["title", "author_name", "publisher", "language", "main_genre"], TEXT),
        **dict.fromkeys(["year_published", "page_count", "price_in_cents"], NUMBER),
        **dict.fromkeys(["is_hardcover", "in_stock"], TRUTH),
    },
    "a flight": {
        **dict.fromkeys(["airline", "flight_number", "origin_city", "destination_city"], TEXT),
        **dict.fromkeys(["gate", "duration_minutes", "seats_left", "bags_allowed"], NUMBER),
        **dict.fromkeys(["meal_included", "is_refundable"], TRUTH),
    },
    "an employee": {
        **dict.fromkeys(["first_name", "last_name", "job_title", "department", "city"], TEXT),
        **dict.fromkeys(["age", "annual_salary", "years_of_service"], NUMBER),
        **dict.fromkeys(["works_remotely", "is_manager"], TRUTH),
    },
}
# The demo model calls a tool only after examples. These call another, so that none can be copied.
EARLIER_CALLS = [
    message
    for city in ("Oslo", "Lima")
    for call in [{"name": "weather", "arguments": json.dumps({"place": city})}]
    for message in (
        user(f"Get the weather of {city}."),
        {"role": "assistant", "tool_calls": [{"id": city, "type": "function", "function": call}]},
    )
]


def constrained_request(what, fields, as_tool):
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    schema["additionalProperties"] = False
    request = {"temperature": 0, "max_tokens": 200, "cache_prompt": False}
    if not as_tool:
        return request | {"messages": [user(f"Describe {what} in JSON.")], "json_schema": schema}
    tool = {"type": "function", "function": {"name": "save_record", "parameters": schema}}
    messages = [*EARLIER_CALLS, user(f"Save the record of {what}.")]
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    return request | {"messages": messages, "tools": [tool]}


@pytest.mark.parametrize("as_tool", [False, True], ids=["json", "tool call"])
def test_tokens_a_round_under_a_grammar(benchmark, as_tool):
    requests = [constrained_request(*record, as_tool) for record in RECORDS.items()]
    job = json.dumps([str(demo_model()), {"n_ctx": 1024, "n_threads": THREADS}, requests])

    def counter(python):
        def tokens_a_round(_repetition):
            command = [python, constrained_rounds.__file__]
            output = subprocess.check_output(command, input=job, text=True)
            tokens, rounds = map(sum, zip(*json.loads(output), strict=True))
            return tokens / rounds

        return tokens_a_round

    counts = interleaved(benchmark, ours=counter(sys.executable), other=counter(other_python()))
    assert ratio(benchmark, "over the other version", counts["ours"], counts["other"]) >= 0.95


ESSAYS = [
    f"Write a long essay on {topic}."
    for topic in ("lighthouses", "the printing press", "honey bees", "railways", "deserts")
]


def test_a_prediction_that_is_wrong_in_three_places(benchmark):
    work = Questions(smollm2("1.7B"), 300, n_ctx=512).ask(ESSAYS)
    plain, lengths = {}, []

    def without(repetition):
        plain[repetition] = answer = work.answer(ours, repetition, n_max=0)
        return answer.stats.decode_tps

    def predicted(repetition):
        if repetition not in plain:
            without(repetition)
        words = plain[repetition].text.split(" ")
        quarter = len(words) // 4
        words[3 * quarter : 3 * quarter] = "as we shall see below".split()
        del words[2 * quarter : 2 * quarter + 4]
        words[quarter] = "purple"
        answer = work.answer(ours, repetition, prediction=" ".join(words))
        assert answer.token_ids == plain[repetition].token_ids
        lengths.append(round(answer.stats.acceptance_length, 1))
        return answer.stats.decode_tps

    with work.ours() as ours:
        speeds = interleaved(benchmark, 3, plain=without, predicted=predicted)
    ratio(benchmark, "over plain", speeds["predicted"], speeds["plain"])
    benchmark.extra_info["tokens a round"] = lengths
    assert min(lengths) >= 6


def test_a_useless_prediction(benchmark):
    """It is the answer to another question, so that it has many short matches."""
    work = Questions(demo_model(), 300, 0.6, n_ctx=512).ask(ESSAYS)

    def runner(engine, **request):
        return lambda repetition: work.answer(engine, repetition, **request).stats.decode_tps

    with work.ours() as first, work.ours() as second:
        other = Questions(demo_model(), 300, 0.6).ask(["Explain inflation."]).answer(first, 0).text
        runners = {"useless": runner(first, prediction=other), "none": runner(second)}
        speeds = interleaved(benchmark, 15, **runners)
    assert ratio(benchmark, "of the speed with none", speeds["useless"], speeds["none"]) >= 0.97


def file_edit():
    """100 lines of real code, and a rename that changes five of them."""
    code = "".join(inspect.getsourcelines(shlex.shlex)[0][:100])
    question = (
        f"```python\n{code}```\nRename the attribute `self.debug` to `self.verbosity` everywhere. "
        "Reply with the whole file, and nothing else."
    )
    return code, Questions(smollm2("1.7B"), 1300, n_ctx=4096, request={}).ask([question])


def changed_lines(code, answer):
    changes = difflib.ndiff(code.splitlines(), answer.splitlines())
    return sum(line.startswith("- ") for line in changes)


def test_tokens_a_round_in_an_edit_with_a_gpus_costs(benchmark, gpu_costs):
    code, work = file_edit()

    def tokens_a_round(sample):
        return sample.completion_tokens / sample.rounds

    def ours(repetition):
        with work.ours() as engine:
            answer = work.answer(engine, repetition)
        benchmark.extra_info["lines changed"] = changed_lines(code, answer.text)
        return answer.stats.acceptance_length

    def peer(repetition):
        with work.theirs(OFF, "--spec-type", "ngram-mod") as server:
            return tokens_a_round(work.run(server, repetition))

    lengths = interleaved(benchmark, 1, ours=ours, peer=peer)
    assert ratio(benchmark, "over ngram-mod", lengths["ours"], lengths["peer"]) > 1
    assert lengths["ours"][0] >= 20


def test_the_speed_of_an_edit(benchmark):
    _, work = file_edit()
    texts = set()

    def start(kind):
        return work.theirs(OFF, "--spec-type", kind)

    def ours(repetition, **request):
        texts.add((answer := work.answer(engine, repetition, **request)).text)
        return answer.stats.decode_tps

    def peer(repetition):
        with start(kind) as server:  # a new process, since its n-gram tables outlast a request
            return work.run(server, repetition).decode_tps

    kinds = "ngram-simple", "ngram-map-k", "ngram-mod"
    kind = best_depth(benchmark, start, lambda peer: work.run(peer, 0).decode_tps, kinds)
    with work.ours() as engine:
        speeds = interleaved(benchmark, 1, ours=ours, peer=peer, plain=lambda t: ours(t, n_max=0))
    ahead = ratio(benchmark, "over llama-server", speeds["ours"], speeds["peer"])
    assert ratio(benchmark, "over plain", speeds["ours"], speeds["plain"]) >= 3
    assert ahead > 1
    assert len(texts) == 1
