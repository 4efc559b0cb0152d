"""The options of a request."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, with_config
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from pyllmtp.options.base import Depth, Option, Share, listed, none_if, within

MAX_PREDICTION = 1 << 20  # characters
CHAT_ONLY = """chat_template_kwargs reasoning_budget reasoning_budget_message reasoning_effort
reasoning_format""".split()

_MAX_STOPS = 256
_MAX_BIASED_TEXT = 256  # characters
_SAMPLERS = tuple("penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature".split())
_SAMPLER_LETTERS = dict(zip("edskypmxti", [*_SAMPLERS, "infill"], strict=True))
_SAMPLER_ALIASES = {"temp": "temperature", "nucleus": "top_p", "typical_p": "typ_p"}
_SAMPLER_ALIASES |= {"typical": "typ_p", "typ": "typ_p"}


def short_text(key: int | str) -> int | str:
    if isinstance(key, str) and len(key) > _MAX_BIASED_TEXT:
        raise ValueError(f"a text with a bias may have {_MAX_BIASED_TEXT} characters")
    return key


def _usable_bias(bias: float) -> float:
    if math.isnan(bias) or bias > 1e30:
        raise ValueError("a bias must be a finite number, or -inf to ban the token")
    return bias


def _predicted_text(value: object) -> object:
    """OpenAI's form is {"type": "content", "content": text, or a list of text parts}."""
    if isinstance(value, Mapping) and value.get("type") == "content":
        value = value.get("content")
        if isinstance(value, list) and all(isinstance(part, Mapping) for part in value):
            texts = [part.get("text") for part in value]
            return "".join(texts) if all(isinstance(text, str) for text in texts) else value
        return {} if value is None else value
    return value


def _few_stops(stops: object) -> object:
    if isinstance(stops, list | tuple) and len(stops) > _MAX_STOPS:
        raise ValueError(f"give at most {_MAX_STOPS} stop strings, not {len(stops)}")
    return stops


def _parsed(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's APIs wrap a schema under these keys, which are no keywords of a schema."""
    for key in "response_format", "format", "json_schema", "schema":
        if isinstance(inner := schema.get(key), Mapping):
            schema = inner
    return schema


def _sampler_names(given: str | Sequence[str]) -> list[str]:
    """Names in a list or with semicolons, or llama-server's string of letters."""
    if isinstance(given, str) and {*given} <= {*_SAMPLER_LETTERS} and given not in _SAMPLER_ALIASES:
        return [_SAMPLER_LETTERS[letter] for letter in given]
    words = given.replace(",", ";").split(";") if isinstance(given, str) else given
    names = [word.strip().lower().replace("-", "_") for word in words]
    names = [_SAMPLER_ALIASES.get(name, name) for name in names]
    if len(names) > 64 or not {*names} <= {*_SAMPLER_LETTERS.values()}:
        raise ValueError(f"choose up to 64 from {', '.join(_SAMPLER_LETTERS.values())}")
    return names


_Object = Annotated[Mapping[str, Any], BeforeValidator(_parsed)]  # or its JSON text
_Penalty = Annotated[float, within(-100, 100)]
_Stop = Annotated[str, Field(min_length=1, max_length=4096)]
_Window = Annotated[int, within(-1)]
_Limit = Annotated[Annotated[int, within(1)] | None, none_if(0, -1)]
_TokenOrText = Annotated[int | str, Field(union_mode="left_to_right"), AfterValidator(short_text)]


@with_config(ConfigDict(extra="forbid"))
class RequestOptions(TypedDict, total=False):
    """Keywords of one request. The model file's sampling defaults come before these."""

    max_tokens: Annotated[
        Annotated[Annotated[int, within(0)] | None, none_if(-1)],
        Option(
            None,
            "Most tokens to generate. Default: until the context is full.",
            "-n --n-predict --predict",
        ),
    ]
    temperature: Annotated[
        float, within(0, 1e6), Option(0.8, "0 always takes the likeliest token.", "--temp")
    ]
    top_k: Annotated[int, within(0), Option(40, "Keep this many tokens; 0 is all.")]
    top_p: Annotated[Share, Option(0.95, "Keep the likeliest tokens that add up to this.")]
    min_p: Annotated[Share, Option(0.05, "Drop tokens below this share of the likeliest.")]
    seed: Annotated[
        Annotated[int, Field(ge=-1, lt=2**64)] | None,
        Option(
            None,
            "The same seed gives the same text. On a GPU, other requests and the prefix cache can "
            "still change a near-tie. Default, and -1: random.",
            "-s --seed",
        ),
    ]
    repeat_penalty: Annotated[
        float, within(0.01, 100), Option(1.0, "Divides the logits of recent tokens.")
    ]
    presence_penalty: Annotated[
        _Penalty, Option(0.0, "Subtracted once from a recent token's logit.")
    ]
    frequency_penalty: Annotated[
        _Penalty, Option(0.0, "Subtracted for each recent use of a token.")
    ]
    repeat_last_n: Annotated[_Window, Option(64, "How many tokens count as recent; -1 is all.")]
    typical_p: Annotated[
        Share, Option(1.0, "Keep the most typical tokens that add up to this.", "--typical")
    ]
    top_n_sigma: Annotated[
        float,
        within(-1, 1e6),
        Option(-1.0, "Keep tokens within this many deviations of the best logit.", "--top-nsigma"),
    ]
    min_keep: Annotated[int, within(0), Option(0, "The fewest tokens that a sampler leaves.")]
    dynatemp_range: Annotated[
        float, within(0, 1e6), Option(0.0, "The temperature follows the entropy, by this much.")
    ]
    dynatemp_exponent: Annotated[
        float, within(0, 100), Option(1.0, "The curve that it follows.", "--dynatemp-exp")
    ]
    xtc_probability: Annotated[Share, Option(0.0, "How often XTC drops the likeliest tokens.")]
    xtc_threshold: Annotated[Share, Option(0.1, "Of the tokens above this, XTC keeps the last.")]
    dry_multiplier: Annotated[
        float, within(0, 1e6), Option(0.0, "The penalty for continuing a repeated sequence (DRY).")
    ]
    dry_base: Annotated[
        float, within(1, 1e6), Option(1.75, "Its growth with each token of the sequence.")
    ]
    dry_allowed_length: Annotated[int, within(0), Option(2, "Shorter repeats are not penalized.")]
    dry_penalty_last_n: Annotated[_Window, Option(64, "How many tokens DRY searches; -1 is all.")]
    dry_sequence_breakers: Annotated[
        Annotated[Sequence[Annotated[str, Field(max_length=40)]], Field(max_length=64)] | None,
        Option(
            None,
            'Texts that end a repeat. Default: a line break, `:`, `"` and `*`.',
            "--dry-sequence-breaker",
        ),
    ]
    mirostat: Annotated[
        int, within(0, 2), Option(0, "Mirostat 1 or 2, in place of all samplers but temperature.")
    ]
    mirostat_tau: Annotated[
        float, within(0, 100), Option(5.0, "Its target surprise, in bits.", "--mirostat-ent")
    ]
    mirostat_eta: Annotated[Share, Option(0.1, "Its learning rate.", "--mirostat-lr")]
    samplers: Annotated[
        Annotated[str | Sequence[str], AfterValidator(_sampler_names)],
        Option(
            _SAMPLERS,
            "The samplers that apply, in order. There is also `infill`.",
            "--sampler-seq --sampling-seq",
        ),
    ]
    logit_bias: Annotated[
        Mapping[_TokenOrText, Annotated[float, AfterValidator(_usable_bias)]] | None,
        Option(None, "Added to the logits, by token id or text; -inf bans a token.", "-l"),
    ]
    stop: Annotated[
        Annotated[_Stop | Sequence[_Stop], BeforeValidator(_few_stops)] | None,
        Option(None, "Text that ends the answer, and is left out.", "-r --reverse-prompt"),
    ]
    stop_token_ids: Annotated[
        Annotated[Sequence[int], BeforeValidator(listed), Field(max_length=4096)] | None,
        Option(None, "Tokens that end the answer, and are left out of its text."),
    ]
    ignore_eos: Annotated[bool, Option(False, "Never write an end-of-turn token.")]
    logprobs: Annotated[
        Annotated[int, within(0, 100)] | None,
        Option(None, "Report each token's log-probability, with this many alternatives."),
    ]
    post_sampling_probs: Annotated[
        bool, Option(False, "Take `logprobs` after the samplers, instead of before them.")
    ]
    n_indent: Annotated[_Limit, Option(None, "End before a line with less indentation than this.")]
    t_max_predict_ms: Annotated[
        _Limit, Option(None, "End at the first line break after this many milliseconds.")
    ]
    logits_processor: Annotated[
        Callable[[Any, Any], Any] | None,
        Option(None, "`(token_ids, logits) -> logits`, called before each token is sampled."),
    ]
    stopping_criteria: Annotated[
        Callable[[Any, Any], Any] | None,
        Option(
            None, "`(token_ids, logits) -> bool`, called after each token. True ends the answer."
        ),
    ]
    lora_scales: Annotated[
        Sequence[Annotated[float, Field(allow_inf_nan=False)]] | None,
        Option(None, "A scale for each of the engine's adapters. Default: those of `lora`."),
    ]
    id_slot: Annotated[
        Annotated[Annotated[int, within(0)] | None, none_if(-1)],
        Option(None, "The slot to run in. Default: the one with the most of the prompt."),
    ]
    json_schema: Annotated[
        Annotated[_Object, AfterValidator(_unwrapped)] | SkipJsonSchema[type[BaseModel]] | None,
        Option(None, "The answer is JSON that fits this schema, or this pydantic class.", "-j"),
    ]
    grammar: Annotated[str | None, Option(None, "The answer fits this GBNF grammar.")]
    prediction: Annotated[
        Annotated[str, Field(max_length=MAX_PREDICTION), BeforeValidator(_predicted_text)] | None,
        Option(None, "Text that the answer probably resembles. It changes only the speed."),
    ]
    cache_prompt: Annotated[
        bool,
        Option(
            True,
            "Reuse the work of earlier requests. If false, `cache_dir` does not get this one's.",
        ),
    ]
    cache_salt: Annotated[
        Annotated[str, Field(max_length=1024)] | None,
        Option(None, "Requests share the prefix cache only if this is the same."),
    ]
    chat_template_kwargs: Annotated[
        _Object | None, Option(None, "Variables for the template, such as `enable_thinking`.")
    ]
    reasoning_effort: Annotated[
        Annotated[str, Field(pattern=r"^[\w.-]{1,32}$")] | None,
        Option(None, "For a template with levels, such as `low`. `none` turns reasoning off."),
    ]
    reasoning_budget: Annotated[
        Annotated[int, within(-1)] | None,
        Option(None, "Most tokens of reasoning in a chat. Default, and -1: no limit."),
    ]
    reasoning_budget_message: Annotated[
        Annotated[str, Field(max_length=4096)] | None,
        Option(None, "Text that is added to reasoning which its budget cuts off."),
    ]
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "deepseek-legacy", "none"] | None,
        Option(None, "With `none`, reasoning stays in the content. Otherwise it comes apart."),
    ]
    n_max: Annotated[
        Depth | None, Option(None, "Overrides the engine's; 0 turns all drafting off.")
    ]
    adaptive: Annotated[bool | None, Option(None, "Overrides the engine's.")]


@with_config(ConfigDict(extra="forbid"))
class ChatOptions(RequestOptions, total=False):
    """Keywords of one chat request, besides those of any request."""

    tool_choice: Annotated[
        Literal["auto", "none", "required"] | dict[str, Any],
        Option(
            "auto", "Whether to call a tool; or one tool, or `allowed_tools`, in OpenAI's form."
        ),
    ]
    parallel_tool_calls: Annotated[bool, Option(True, "Allow several calls in one answer.")]
    add_generation_prompt: Annotated[
        bool, Option(True, "End the prompt with the opening of the assistant's turn.")
    ]
    continue_final_message: Annotated[
        bool | None,
        Option(None, "Continue a last message of the assistant's. Default: if there is one."),
    ]
