"""The tokenizers of llama-cpp-python."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from pyllmtp.errors import UnsupportedError

if TYPE_CHECKING:
    from pyllmtp.compat.llama import Llama


class LlamaTokenizer:
    def __init__(self, llama: "Llama") -> None:
        self._llama, self.detokenize = llama, llama.detokenize

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._llama.tokenize(text, add_bos, special)

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._llama.engine.tokenize(text, add_special=add_bos, parse_special=special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")


class LlamaHFTokenizer:
    @classmethod
    def from_pretrained(cls, *_: object) -> NoReturn:
        raise UnsupportedError("LlamaHFTokenizer is not supported. Use the GGUF file's tokenizer.")
