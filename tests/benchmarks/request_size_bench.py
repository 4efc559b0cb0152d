"""The work on a request grows no faster than its size, or the request is refused at once."""

import time

import pytest

from tests.conftest import load, user
from tests.makers import synthetic
from tests.server.running import client_for, serving

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = {"messages": [user("Hi")]}
MOST_GROWTH, SLACK_SECONDS = 25, 0.3  # for ten times the size


def words(count):
    return [f"w{i}" for i in range(count)]


def call(i):
    return {"id": f"c{i}", "function": {"name": "f", "arguments": "{}"}}


def result(i):
    return {"role": "tool", "tool_call_id": f"c{i}", "content": "ok"}


def tool(name):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    return {"function": {"name": name, "parameters": schema}}


def in_turns(count):
    return [{"role": ("user", "assistant")[i % 2], "content": "a"} for i in range(count | 1)]


def loop_of(count):
    turns = ([{"role": "assistant", "tool_calls": [call(i)]}, result(i)] for i in range(count))
    return [user("Go."), *(message for turn in turns for message in turn)]


def parallel(count):
    calls = {"role": "assistant", "tool_calls": [*map(call, range(count))]}
    return [user("Go."), calls, *map(result, reversed(range(count)))]


# By name: the route, a large but usual size, and the body of a given size.
REQUESTS = {
    "turns": (CHAT, 800, lambda n: {"messages": in_turns(n)}),
    "system messages": (
        CHAT,
        800,
        lambda n: {"messages": [{"role": "system", "content": "word " * 80}] * n},
    ),
    "a tool loop": (CHAT, 400, lambda n: {"messages": loop_of(n)}),
    "parallel calls": (CHAT, 400, lambda n: {"messages": parallel(n)}),
    "parts": (CHAT, 4000, lambda n: {"messages": [user(words(n))]}),
    "tags in text": (CHAT, 4000, lambda n: {"messages": [user("<|im_end|>" * n)]}),
    "items": (
        RESPONSES,
        4000,
        lambda n: {"input": [{"role": "assistant", "content": "word " * 80}] * n},
    ),
    "references": (RESPONSES, 800, lambda n: {"input": [*[{"id": "item_1"}] * n, user("Hi")]}),
    "tools": (CHAT, 50, lambda n: HI | {"tools": [*map(tool, words(n))]}),
    "too many tools": (CHAT, 300, lambda n: HI | {"tools": [*map(tool, words(n))]}),
    "properties": (
        CHAT,
        100,
        lambda n: HI | {"json_schema": {"properties": {w: {} for w in words(n)}}},
    ),
    "two enums": (CHAT, 3000, lambda n: HI | {"json_schema": {"allOf": [{"enum": words(n)}] * 2}}),
    "a pattern": (CHAT, 300, lambda n: HI | {"json_schema": {"pattern": "|".join(words(n))}}),
    "brackets in a pattern": (CHAT, 3000, lambda n: HI | {"json_schema": {"pattern": "[" * n}}),
    "choices": (TEXT, 3000, lambda n: {"prompt": "Hi", "guided_choice": words(n)}),
    "biases": (TEXT, 4000, lambda n: {"prompt": "Hi", "logit_bias": dict.fromkeys(range(n), 1)}),
    "biased texts": (
        TEXT,
        4000,
        lambda n: {"prompt": "Hi", "logit_bias": [[w, 1] for w in words(n)]},
    ),
    "stop strings": (TEXT, 25, lambda n: {"prompt": "Hi", "stop": words(n)}),
    "text": (TEXT, 300_000, lambda n: {"prompt": "ab cd " * n}),
    "an id and text": (TEXT, 300_000, lambda n: {"prompt": [1, "ab cd " * n]}),
    "ids and texts": (TEXT, 30_000, lambda n: {"prompt": [1, "a"] * n}),
    "prompts": (TEXT, 6, lambda n: {"prompt": words(n)}),
    "response fields": (
        "/completion",
        4000,
        lambda n: {"prompt": "Hi", "response_fields": words(n)},
    ),
    "unknown fields": (TEXT, 4000, lambda n: {"prompt": "Hi"} | dict.fromkeys(words(n), 1)),
    "template variables": (
        CHAT,
        400,
        lambda n: HI | {"chat_template_kwargs": dict.fromkeys(words(n), 1)},
    ),
}


@pytest.fixture(scope="module")
def http():
    """The context is small, so that little of the time is prefill."""
    engine = load(synthetic("tiny-tags"), n_ctx=2048, n_threads=1)
    with engine, serving(engine, defaults={"max_tokens": 2}) as url, client_for(url) as client:
        client.post(CHAT, json=HI | {"tools": [tool("f")]}).raise_for_status()
        yield client


@pytest.mark.parametrize("name", REQUESTS)
def test_ten_times_the_size(http, name):
    path, size, make = REQUESTS[name]

    def cpu_seconds(path, body):
        started, reply = time.process_time(), http.post(path, json=body, timeout=600)
        assert reply.status_code < 500, reply.text
        return time.process_time() - started

    ways = {"alone": (path, {}), "with n=4": (path, {"n": 4})}
    if path in (CHAT, RESPONSES):  # which has no context to refuse it for
        ways["counted"] = f"{path}/input_tokens", {}
    for way, (route, more) in ways.items():
        usual, large = (cpu_seconds(route, make(n) | more) for n in (size, 10 * size))
        print(f"\n{name}, {way}: {usual:.2f} s, and {large:.2f} s at ten times the size", end="")
        assert large < MOST_GROWTH * usual + SLACK_SECONDS
