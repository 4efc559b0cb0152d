"""A real engine whose model and drafter follow a script. All else in it is real."""

import functools
import re
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from pyllmtp.decode.drafter import Candidate, Drafter
from pyllmtp.decode.target import ModelTarget
from tests.makers import families, made, synthetic

DEPTH = 4
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city", "days"],
        },
    },
}


@dataclass
class Family:
    model: object
    think: str  # how the model writes reasoning, after the template's opening
    call: str


_QWEN_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n%s\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
CHAT_FAMILIES = {
    "qwen": Family(functools.partial(synthetic, "tiny-tags"), "%s\n</think>\n\n", _QWEN_CALL),
    "qwen with no tag tokens": Family(synthetic, "%s\n</think>\n\n", _QWEN_CALL),
    "gemma": Family(
        functools.partial(made, families.write_gemma4, own_tokenizer=True),
        "<|channel>thought\n%s<channel|>",
        '<|tool_call>call:weather{city:<|"|>%s<|"|>,days:3}<tool_call|>',
    ),
}


def letter_by_letter(engine, text):
    parts = re.findall(r"</?(?:think|tool_call)>|<\|[^<>]+>|<[^<>]+\|>|.", text, re.S)
    return [token for part in parts for token in engine.tokenize(part, add_special=False)]


@contextmanager
def scripted(engine, answer, first_draft=DEPTH):
    """`answer` is text, tokens, or a function of the request. An end of turn follows it.

    Where a constraint forces another token, the model skips to that token's next use.
    """
    end = engine._file.values["tokenizer.ggml.eos_token_id"]
    verify, propose = ModelTarget.verify, Drafter.draft

    def script_for(request):
        said = answer(request) if callable(answer) else answer
        tokens = engine.tokenize(said, add_special=False) if isinstance(said, str) else said
        return [*tokens, *[end] * (DEPTH + 2)]

    def ahead(sequence):
        script, place = script_for(sequence.request), 0
        for token in sequence.tokens[len(sequence.request.prompt) :]:
            place = script.index(token, place) + 1 if token in script[place:] else place
        return [*script[place:], *[end] * (DEPTH + 1)]

    def drafts(self, plan, sequences):
        propose(self, plan, sequences)
        most = min(
            min(s.request.n_max, s.room - 1, DEPTH if s.stats.rounds else first_draft)
            for s in sequences
        )
        return most, [Candidate(ahead(s)[:most], ["script"] * most, []) for s in sequences], []

    def outputs(self, sequences, drafts):
        rows = verify(self, sequences, drafts)
        for sequence, (logits, _) in zip(sequences, rows, strict=True):
            for row, token in zip(logits, ahead(sequence), strict=False):
                row[token] = row.max() + 100
        return rows

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelTarget, "verify", outputs)
        patch.setattr(Drafter, "draft", drafts)
        yield
