"""The conversations of a model that is unloaded for a while."""

import logging
import os
import tempfile
from typing import IO

from pyllmtp.engine import Engine
from pyllmtp.errors import PyllmtpError

logger = logging.getLogger("pyllmtp")


class KeptConversations:
    """They wait in a file with no name, so nothing is left on the disk once it is closed."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file

    def save(self, engine: Engine) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            engine.save_session(self._file)
            self._file.flush()
        except (PyllmtpError, OSError) as error:
            logger.warning("The conversations could not be kept for the next load. %s", error)

    def restore(self, engine: Engine) -> None:
        if not (self._file and self._file.seek(0, os.SEEK_END)):
            return
        try:
            self._file.seek(0)
            engine.load_session(self._file)
        except PyllmtpError as error:
            logger.warning("The conversations from the last load are lost. %s", error)
        self._file.truncate(self._file.seek(0))

    def close(self) -> None:
        if self._file:
            self._file.close()
