"""The bodies of llama-server's own routes."""

from typing import Annotated

from pydantic import BeforeValidator, Field, StrictInt

from pyllmtp.apis.requests.base import Body
from pyllmtp.apis.requests.fields import Fields, Json, ListOf
from pyllmtp.apis.requests.job import GenerationJob, Infill


def _as_list(given: object) -> object:
    """A list with a number in it is one prompt, which may mix token ids and text."""
    is_several = isinstance(given, list) and given and not any(type(p) is int for p in given)
    prompts = given if is_several and isinstance(given, list) else [given]
    return [_text_of(prompt) if isinstance(prompt, dict) else prompt for prompt in prompts]


def _text_of(prompt: Json) -> object:
    if not isinstance(parts := prompt.get("content"), list):
        texts = [None if prompt.get("multimodal_data") else prompt.get("prompt_string")]
    else:
        texts = [isinstance(p, dict) and p.get("type") == "text" and p.get("text") for p in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(
            "an object here needs a prompt_string with no multimodal_data, or a content list of "
            "text parts. Send media to /v1/chat/completions"
        )
    return "".join(map(str, texts))


Prompts = Annotated[ListOf[str | ListOf[StrictInt | str]], BeforeValidator(_as_list)]


class CompletionBody(Body):
    prompt: Prompts
    n_probs: int | None = None
    logprobs: int | None = None  # the same
    return_tokens: bool = False
    response_fields: ListOf[str] | None = None

    def job(self) -> GenerationJob:
        options = {"logprobs": self.n_probs or self.logprobs or None}
        return self._job(options, prompts=self.prompt, shows_prompts=True)


class ExtraFile(Fields):
    ignored = "time", "data"  # llama.vim's own notes
    filename: str = "tmp"
    text: str


class InfillBody(CompletionBody):
    input_prefix: str
    input_suffix: str
    input_extra: ListOf[ExtraFile] | None = None
    prompt: str = ""  # type: ignore[assignment]  # the current line, up to the cursor

    def job(self) -> GenerationJob:
        extra = [{"filename": file.filename, "text": file.text} for file in self.input_extra or ()]
        prompt = Infill(self.input_prefix, self.input_suffix, extra, self.prompt)
        return self._job({"logprobs": self.n_probs or None}, prompts=[prompt], shows_prompts=True)


class TokenizeBody(Fields):
    ignored = ("model",)
    content: str | ListOf[StrictInt | str] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    ignored = ("model",)
    tokens: ListOf[int] = Field(default_factory=list)


class SlotFileBody(Fields):
    ignored = ("model",)
    filename: str = ""
