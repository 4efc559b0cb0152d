"""The bodies of the routes for embeddings and reranking."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from pyllmtp.apis.requests.base import LoraScale
from pyllmtp.apis.requests.fields import Fields, ListOf, Refusal
from pyllmtp.apis.requests.llama import Prompts


def _text_of(given: object) -> object:
    if not isinstance(given, dict):
        return given
    if given.get("image"):
        raise ValueError("images cannot be reranked here. Send only text")
    return "\n".join(map(str, text)) if isinstance(text := given.get("text"), list) else text


_Text = Annotated[str, BeforeValidator(_text_of)]


class AdaptedBody(Fields):
    lora: ListOf[LoraScale] | None = None


class EmbeddingsBody(AdaptedBody):
    ignored = ("user",)
    model: str | None = None
    input: Prompts = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    embd_normalize: Annotated[int, Field(ge=-1, le=100)] | None = None


class RerankBody(AdaptedBody):
    refused: ClassVar[Mapping[str, Refusal]] = dict.fromkeys(
        ["truncate", "max_tokens_per_doc", "max_chunks_per_doc"], Refusal("Split long documents.")
    )
    unheeded = ("raw_scores",)
    model: str | None = None
    query: _Text
    documents: ListOf[_Text] | None = None  # Jina's form
    texts: ListOf[_Text] | None = None  # that of Text Embeddings Inference
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_text: bool = False
    return_documents: bool = False
