"""Sampling a request's tokens, and sampling drafts with the same noise."""

import secrets
from collections.abc import Sequence
from typing import Protocol, TypedDict

from pyllmtp.errors import DecodeError, InvalidOptionError, UnsatisfiableError
from pyllmtp.llama.logits import Logits
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import Floats, Resource, check, failure, ffi, lib, to_json
from pyllmtp.llama.sampler_chain import make_chain
from pyllmtp.options import RequestOptions, resolve
from pyllmtp.results import TokenLogprob

_FOR_DRAFTS = "top_k", "top_p", "min_p", "repeat_penalty", "frequency_penalty", "presence_penalty"


class DraftToken(Protocol):
    token: int
    confidence: float  # the probability of the head's best token among its best ten


class Rules(TypedDict, total=False):
    """The constraints on an answer, as native/sampling/constraint.cpp reads them."""

    grammar: str
    usual_grammar: str  # a narrower one that the model will probably keep to, for drafts
    lazy: bool  # the grammar waits for one of the triggers, which are patterns or tokens
    triggers: list[str | int]
    knows_markup: bool  # the grammar covers the opening and the reasoning too
    opening: str  # the end of the prompt that belongs to the answer's turn
    reasoning_start: str
    reasoning_ends: list[str]
    reasoning_budget: int
    reasoning_budget_message: str
    is_advanced_by_caller: bool  # with `Sampler.advance`, and not by each sample


class Sampler(Resource):
    def __init__(
        self,
        model: Model,
        request: RequestOptions,
        prompt: Sequence[int],
        rules: Rules | None = None,
    ) -> None:
        seed, chain = request["seed"], make_chain(request)
        biases = ffi.new("struct llama_logit_bias[]", _token_biases(model, request))
        settings = chain._asdict() | {name: request.get(name) for name in _FOR_DRAFTS}
        settings |= {
            "seed": secrets.randbits(64) if seed in (None, -1) else seed,
            "chain": ffi.new("char[]", to_json(settings.pop("steps"))),
            "ignore_eos": request["ignore_eos"],
            "checks_logits": not request["logits_processor"],  # which may make them all equal
            "biases": biases,
            "bias_count": len(biases),
        }
        recent = list(prompt[max(0, len(prompt) - max(chain.penalty_window, chain.dry_window)) :])
        handle = lib.mtp_sampler_new(model.handle, [settings], recent, len(recent))
        super().__init__(
            check(handle, InvalidOptionError, "Bad sampling"), lib.mtp_sampler_free, model
        )
        is_greedy = not chain.temperature or request["top_k"] == 1
        self.is_deterministic = is_greedy or seed not in (None, -1)
        self._model_path = model.path
        self.has_grammar = bool(rules and rules.get("grammar"))
        self._is_constrained = bool(rules)
        if rules:
            done = lib.mtp_sampler_constrain(handle, model.handle, to_json(rules))
            remedy = "A grammar is GBNF with a rule named root."
            check(done, InvalidOptionError, "The grammar or schema is not valid", remedy)

    def sample(self, logits: Logits | Floats, position: int, row: int = 0) -> int:
        """Sample the token at `position`. It then counts toward penalties and the grammar."""
        rows = logits if isinstance(logits, Logits) else Logits.of(logits)
        token: int = lib.mtp_sampler_sample(self.handle, *rows.pointers(row), position)
        if token >= 0:
            return token
        if token == lib.MTP_NEEDS_ALL_LOGITS:
            return self.sample(rows[row], position)
        if token == lib.MTP_BAD_LOGITS:
            raise DecodeError(
                f"The model's logits are not numbers, or are all equal. {self._model_path} is "
                "probably damaged, or was only partly downloaded. Download it again."
            )
        raise failure(UnsatisfiableError, "No token could be drawn")

    def allows(self, tokens: list[int]) -> bool:
        """Whether the rules would take these next."""
        return not self._is_constrained or lib.mtp_sampler_allows(self.handle, tokens, len(tokens))

    def advance(self, tokens: list[int], then_wait: bool) -> None:
        """Give tokens to the rules. With `then_wait` they allow any token until the next call."""
        if self._is_constrained and not lib.mtp_sampler_advance(
            self.handle, tokens, len(tokens), then_wait
        ):
            raise failure(UnsatisfiableError, "The grammar cannot go on")

    def logprob_after_chain(self, token: int, alternatives: int) -> TokenLogprob:
        """For the token that was just sampled."""
        size = alternatives + 1
        tokens, scores = ffi.new("int32_t[]", size), ffi.new("float[]", size)
        count = lib.mtp_sampler_logprobs(self.handle, token, tokens, scores, size)
        return TokenLogprob(token, scores[0], {tokens[i]: scores[i] for i in range(1, count)})

    def sample_draft(self, logits: Logits | Floats, position: int, row: int = 0) -> DraftToken:
        """What `sample` would give for a draft model's logits. It does not change later samples.

        Calls at consecutive positions make one draft, which keeps to the grammar.
        """
        rows = logits if isinstance(logits, Logits) else Logits.of(logits)
        drafted: DraftToken = lib.mtp_sampler_sample_draft(
            self.handle, *rows.pointers(row), position
        )
        return drafted

    def sample_draft_among(
        self, tokens: list[int], scores: list[float], position: int
    ) -> DraftToken:
        drafted: DraftToken = lib.mtp_sampler_sample_draft(
            self.handle, scores, tokens, len(tokens), position
        )
        return drafted

    def forced_tokens(self, after: list[int]) -> list[int]:
        """The likely tokens of the text that the grammar forces, after these draft tokens."""
        if not self.has_grammar:
            return []
        count = ffi.new("size_t *")
        tokens = lib.mtp_sampler_forced_tokens(self.handle, after, len(after), count)
        return list(ffi.unpack(tokens, count[0])) if count[0] else []


def _token_biases(model: Model, request: RequestOptions) -> list[tuple[int, float]]:
    """A text's bias goes to each of its tokens."""
    return [
        (token, bias)
        for key, bias in (request["logit_bias"] or {}).items()
        for token in (model.tokenize(key, False, False) if isinstance(key, str) else [key])
    ]


def allows_opening(model: Model, rules: Rules) -> bool:
    """Whether the grammar allows the part of the answer that is already in the prompt."""
    try:
        Sampler(model, resolve(RequestOptions, {}), [], rules)
    except InvalidOptionError:
        return False
    return True
