"""Tells of input that was accepted, but not used as it was given."""

import logging

logger = logging.getLogger("pyllmtp")
_MAX_REMEMBERED, _MAX_WARNINGS = 1024, 32


class Notices:
    """For what cannot change an answer. Each line is logged only once."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def log(self, line: str) -> None:
        if line not in self._shown:
            if len(self._shown) >= _MAX_REMEMBERED:
                self._shown.clear()
            self._shown.add(line)
            logger.warning("%s", line)


class ReplyWarnings:
    """For what can change one request's answer. Its caller gets `lines`, and they are logged."""

    def __init__(self, notices: Notices) -> None:
        self.notices, self.lines = notices, list[str]()

    def add(self, line: str) -> None:
        if len(self.lines) < _MAX_WARNINGS and line not in self.lines:
            self.lines.append(line)
            self.notices.log(line)
