"""Tokenizing a rendered chat so that only the template's own control tokens count as such.

llama.cpp's marks on input text do not survive a template's `tojson`. So a seam, which is a random
word, goes inside each control token that a message spells, and the prompt is cut at the seams.
"""

import re
import secrets
from typing import Any

from pyllmtp.llama.model import Model


class Seams:
    def __init__(self, model: Model, special: list[str], seam: str = "") -> None:
        self._model, self._special, self._seam = model, special, seam or secrets.token_hex(16)
        rests: dict[str, list[str]] = {}
        for token in special:
            if len(token) > 1 and not token.isspace():
                rests.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
        starts = (f"{first}(?={'|'.join(rest)})" for first, rest in rests.items())
        self._starts = re.compile("|".join(starts) or "(?!)")
        self._line = model.tokenize("\n", False, False)

    def also(self, special: list[str]) -> "Seams":
        return Seams(self._model, self._special + special, self._seam)

    def insert(self, value: Any) -> Any:
        """In every string of some JSON."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{self._seam}", value)
        if isinstance(value, dict):
            return {self.insert(key): self.insert(item) for key, item in value.items()}
        return [self.insert(item) for item in value] if isinstance(value, list) else value

    def remove(self, text: str) -> str:
        return text.replace(self._seam, "")

    def tokenize(self, text: str) -> list[int]:
        first, *others = text.split(self._seam)
        tokens = self._model.tokenize(first, False, True)
        for other in others:
            # Some tokenizers begin any text with a space, which a line of our own absorbs.
            lined, size = self._model.tokenize(f"\n{other}", False, True), len(self._line)
            clean = lined[:size] == self._line
            tokens += lined[size:] if clean else self._model.tokenize(other, False, True)
        return tokens
