"""A grammar for the `grammar` argument."""

import os
from dataclasses import dataclass
from typing import Self

from pyllmtp.system.text_files import read_text


@dataclass(frozen=True)
class LlamaGrammar:
    _grammar: str | None  # llama-cpp-python's name, so that its own objects work too
    json_schema: str | None = None

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        return cls(grammar)

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        return cls(read_text(os.fspath(file)))

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        return cls(None, json_schema)
