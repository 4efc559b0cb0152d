"""The fields that every API's body takes: our request options, and llama-server's and vLLM's."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_type_hints

from pydantic import AfterValidator, Field, create_model, model_validator

from pyllmtp.apis.requests.fields import Fields, Json, ListOf, Refusal, only_one
from pyllmtp.apis.requests.job import MAX_ANSWERS, GenerationJob
from pyllmtp.grammar.rules import Rules
from pyllmtp.grammar.strings import pattern_grammar
from pyllmtp.options import RequestOptions, declared
from pyllmtp.options.request import short_text

_SPELLINGS = {
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_cmpl": "n",
    "repetition_penalty": "repeat_penalty",
    "speculative.n_max": "n_max",
    "reasoning_budget_tokens": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
}
_GUIDED = "choice", "regex", "json", "grammar"  # vLLM's older names for structured_outputs
_ANY_OBJECT = {"type": "object"}
_NOT_FIELDS = "logprobs", "logits_processor", "stopping_criteria"  # each API has its own logprobs
_OPTION_FIELDS: Json = {
    name: (hint | None, Field(None, description=declared(RequestOptions)[name].help))
    for name, hint in get_type_hints(RequestOptions, include_extras=True).items()
    if name not in _NOT_FIELDS
}
if TYPE_CHECKING:
    _Options = Fields
else:
    _Options = create_model("Options", __base__=Fields, **_OPTION_FIELDS)

_OWN_TAGS = Refusal("The chat template's own tags and triggers are always used.")
_RAW_TEXT = Refusal("Use /completion with return_tokens to see every token.")


class LoraScale(Fields):
    ignored = "path", "task_name", "prompt_prefix"
    id: int
    scale: float = Field(0.0, allow_inf_nan=False)


class Format(Fields):
    """Chat completions wrap the schema in `json_schema`, and the other APIs do not."""

    ignored = "name", "description", "strict"
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None
    bare: Json | None = Field(None, alias="schema")

    def schema_of_answer(self) -> Any:
        wrapped = self.json_schema if (self.json_schema or {}).keys() - {*self.ignored} else None
        schema = only_one("schemas", wrapped and wrapped.get("schema", wrapped), self.bare)
        return _ANY_OBJECT if schema is None and self.type != "text" else schema


class StructuredOutputs(Fields):
    """vLLM's constraints."""

    ignored = ("disable_fallback",)
    refused: ClassVar[Mapping[str, Refusal]] = dict.fromkeys(
        [
            "structural_tag",
            "whitespace_pattern",
            "disable_any_whitespace",
            "disable_additional_properties",
        ],
        Refusal("Use a grammar."),
    )
    json_: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    choice: Annotated[ListOf[str], Field(min_length=1)] | None = None
    regex: str | None = None
    grammar: str | None = None

    def options(self) -> Json:
        rules = Rules("choice")
        choice = self.choice and f"root ::= {rules.one_of(self.choice)}\n{rules.text}"
        pattern = None if self.regex is None else pattern_grammar(self.regex)
        return {
            "json_schema": _ANY_OBJECT if self.json_object and self.json_ is None else self.json_,
            "grammar": only_one("constraints", choice, pattern, self.grammar or None),
        }


class Body(_Options):
    ignored: ClassVar[Collection[str]] = """adaptive_decay backend_sampling n_cache_reuse
    n_discard n_keep priority reasoning_control request_id speculative.n_min speculative.p_min
    speculative.ngram_min_hits speculative.ngram_size_m speculative.ngram_size_n speculative.type
    sse_ping_interval t_max_prompt_ms verbose""".split()
    refused: ClassVar[Mapping[str, Refusal]] = {
        "adaptive_target": Refusal(
            "Use another sampler.", lambda v: type(v) in (int, float) and v < 0
        ),
        "bad_words": Refusal("Use logit_bias."),
        "allowed_token_ids": Refusal("Use a grammar."),
        "min_tokens": Refusal("Use ignore_eos."),
        "use_beam_search": Refusal("Use n."),
        "best_of": Refusal("Use n, and choose among the answers.", lambda value: value == 1),
        "prompt_logprobs": Refusal("Only the answer's tokens have log-probabilities."),
        "truncate_prompt_tokens": Refusal("Shorten the prompt yourself."),
        "include_stop_str_in_output": _RAW_TEXT,
        "skip_special_tokens": _RAW_TEXT._replace(is_neutral=bool),
    } | dict.fromkeys(
        """grammar_lazy grammar_triggers preserved_tokens reasoning_budget_start_tag
        reasoning_budget_end_tag reasoning_budget_end_tags""".split(),
        _OWN_TAGS,
    )

    model: str | None = None
    stream: bool | None = False
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] | None = None
    lora: ListOf[LoraScale] | None = None
    structured_outputs: StructuredOutputs | None = None
    timings_per_token: bool | None = None
    return_progress: bool | None = None
    text_biases: (
        ListOf[tuple[Annotated[str, AfterValidator(short_text)], Annotated[float, Field(le=1e30)]]]
        | None
    ) = None

    @model_validator(mode="before")
    @classmethod
    def _in_our_words(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        body = dict(given)
        for name, prefix in ("extra_params", ""), ("speculative", "speculative."):
            if isinstance(body.get(name), dict):
                body |= {prefix + key: value for key, value in body.pop(name).items()}
        for theirs, ours in _SPELLINGS.items():
            if (value := body.pop(theirs, None)) is not None:
                body[ours] = value
        guided = {name: body.pop(f"guided_{name}", None) for name in _GUIDED}
        if guided := {name: value for name, value in guided.items() if value is not None}:
            body["structured_outputs"] = only_one(
                "constraints", guided, body.get("structured_outputs")
            )
        if body.get("top_k") == -1:
            body["top_k"] = 0
        given_stops = (body.pop(name, None) or [] for name in ("stop", "stop_sequences"))
        lists = (stops if isinstance(stops, list) else [stops] for stops in given_stops)
        body["stop"] = [stop for stops in lists for stop in stops if stop] or _no_stops(given)
        if isinstance(biases := body.get("logit_bias"), list | dict):
            body |= _biases(biases)
        return body

    def job(self) -> GenerationJob:
        raise NotImplementedError

    def _job(self, options: Json, **fields: Any) -> GenerationJob:
        """`options` override the common fields, except where they are None."""
        common = {name: getattr(self, name) for name in _OPTION_FIELDS}
        guided = self.structured_outputs.options() if self.structured_outputs else {}
        parts = common, guided, options
        merged = {
            name: value for part in parts for name, value in part.items() if value is not None
        }
        only_one("grammars", *(part.get("grammar") or None for part in parts))
        schemas = (part.get("json_schema") for part in parts)
        if (schema := only_one("schemas", *(s for s in schemas if s != _ANY_OBJECT))) is not None:
            merged["json_schema"] = schema
        return GenerationJob(
            merged,
            n=self.n or 1,
            text_biases=self.text_biases or [],
            lora={entry.id: entry.scale for entry in self.lora} if self.lora else None,
            **fields,
        )


def _biases(biases: list[Any] | Json) -> Json:
    """llama-server also takes pairs, and false for a ban. In a pair, "7" is text and not an id."""
    try:
        pairs = [(key, "-inf" if bias is False else bias) for key, bias in dict(biases).items()]
    except (TypeError, ValueError):
        return {}
    texts = [pair for pair in pairs if isinstance(biases, list) and isinstance(pair[0], str)]
    by_id = {key: bias for key, bias in pairs if not (texts and isinstance(key, str))}
    return {"logit_bias": by_id, "text_biases": texts}


def _no_stops(body: Json) -> list[str] | None:
    """An empty list overrides the server's default, and None leaves it."""
    return None if body.get("stop") is None and body.get("stop_sequences") is None else []
