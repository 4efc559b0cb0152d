"""Follows Markdown far enough to know whether a text is now inside code."""

import re

_FENCE = re.compile(r"[\s>]*(?:[-*] |\d+\. )?(`{3,}(?=[^`]*$)|~{3,})(.*)")


class CodeTracker:
    def __init__(self, text: str = "") -> None:
        self._fence = ""  # the one that was open when this line began
        self.line = ""  # so far
        self.add(text)

    def add(self, text: str) -> None:
        *ends, start = text.split("\n")
        for end in ends:
            self._fence, self.line = self._fence_after(self.line + end), ""
        self.line += start

    @property
    def is_in_fence(self) -> bool:
        return bool(self._fence and self._fence_after(self.line))

    @property
    def opens_inline_code(self) -> bool:
        return (
            self.line.endswith("`")
            and len(re.findall("`+", self.line)) % 2 == 1
            and not self._fence
        )

    def _fence_after(self, line: str) -> str:
        if not (found := _FENCE.match(line)):
            return self._fence
        if not self._fence:
            return found[1]
        return "" if found[1].startswith(self._fence) and not found[2].strip() else self._fence
