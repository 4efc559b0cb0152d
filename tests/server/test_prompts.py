"""Every piece of text that is sent is in the prompt, whole and in its role, or it is refused."""

import itertools
import random
import re

import pytest

from pyllmtp.apis.requests.anthropic import MessagesBody
from pyllmtp.apis.requests.openai import ChatBody
from pyllmtp.apis.requests.responses import ResponsesBody
from tests.chat.scripted import CHAT_FAMILIES
from tests.conftest import load
from tests.server.test_fields import prompt_of

AWKWARD = [
    *"<think> </think> <tool_call> </tool_response> <|im_end|> <turn|> <|channel>".split(),
    "%PDF- é🦙",
    *("\n</think>\nthen", "\n```\n<think>\na\n</think>\n\nb\n```\n", "{{ x }}", "word " * 900),
]
TURN = re.compile(r"(?:<\|im_start\|>|<\|turn>)(system|user|assistant|model)\n")


class Conversation:
    """Random turns, as (kind, ...) for each API to spell. `texts` has the role of each text."""

    def __init__(self, rng):
        self._rng, self._numbers, self.texts = rng, itertools.count(), {}
        self.turns = [("system", self._parts("system")) for _ in range(rng.randrange(3))]
        self.pairs = []  # a call's argument, and its result
        for _ in range(rng.randint(1, 3)):
            self.turns += [("user", self._parts("user")) for _ in range(rng.randint(1, 2))]
            for _ in range(rng.randrange(3)):
                self._add_calls()
            self.turns += [
                ("assistant", self._parts("assistant")) for _ in range(rng.randint(1, 2))
            ]
        self.turns.append(("user", self._parts("user")))

    def _text(self, role):
        number = next(self._numbers)
        self.texts[text := f"<{number}>: {self._rng.choice(AWKWARD)} end {number}."] = role
        return text

    def _parts(self, role):
        return [self._text(role) for _ in range(self._rng.randint(1, 2))]

    def _add_calls(self):
        calls = {
            f"c{next(self._numbers)}": self._text("assistant")
            for _ in range(self._rng.randint(1, 3))
        }
        results = [(call_id, self._text("tool")) for call_id in calls]
        self.pairs += zip(calls.values(), (text for _, text in results), strict=True)
        self._rng.shuffle(results)
        self.turns += [("calls", self._parts("assistant"), calls), ("results", results)]


def parts(texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def as_chat(kind, content, calls=None):
    if kind == "results":
        return [{"role": "tool", "tool_call_id": i, "content": text} for i, text in content]
    tool_calls = [
        {"id": i, "function": {"name": "f", "arguments": {"a": a}}}
        for i, a in (calls or {}).items()
    ]
    listed = parts(content[:1]) + parts(content[1:], "input_text")
    return [{"role": "assistant" if calls else kind, "content": listed, "tool_calls": tool_calls}]


def as_messages(kind, content, calls=None):
    if kind == "results":
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": text} for i, text in content]
        return [{"role": "user", "content": blocks}]
    uses = [
        {"type": "tool_use", "id": i, "name": "f", "input": {"a": a}}
        for i, a in (calls or {}).items()
    ]
    return [{"role": "assistant" if calls else kind, "content": parts(content) + uses}]


def as_responses(kind, content, calls=None):
    if kind == "results":
        return [
            {"type": "function_call_output", "call_id": i, "output": text} for i, text in content
        ]
    role = "assistant" if calls else kind
    message = {
        "role": role,
        "content": parts(content, "output_text" if role == "assistant" else "input_text"),
    }
    items = ({"call_id": i, "name": "f", "arguments": {"a": a}} for i, a in (calls or {}).items())
    return [message, *({"type": "function_call"} | item for item in items)]


@pytest.fixture(scope="module", params=["qwen", "gemma"])
def engine(request):
    with load(CHAT_FAMILIES[request.param].model()) as engine:
        yield engine


@pytest.mark.parametrize(
    ("kind", "field", "spell"),
    [
        (ChatBody, "messages", as_chat),
        (MessagesBody, "messages", as_messages),
        (ResponsesBody, "input", as_responses),
    ],
)
def test_random_conversations(engine, kind, field, spell):
    is_gemma = "<|turn>" in engine.chat_template
    for seed in range(25):
        sent = Conversation(random.Random(seed))
        prompt = prompt_of(engine, kind, {field: [m for turn in sent.turns for m in spell(*turn)]})
        for text, role in sent.texts.items():
            assert prompt.count(text) == 1, (seed, text[:60])
            opened_by = TURN.findall(prompt, 0, prompt.index(text))[-1].replace(
                "model", "assistant"
            )
            assert opened_by == role.replace("tool", "assistant" if is_gemma else "user"), seed
        by_call, by_result = (
            sorted(sent.pairs, key=lambda p, i=i: prompt.index(p[i])) for i in (0, 1)
        )
        assert by_call == by_result, seed
