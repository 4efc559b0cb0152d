"""Saving the prefix cache to a file, and bringing it back."""

import os
from functools import partial
from pathlib import Path
from typing import IO, cast

from pyllmtp.cache.files import read_session, session_path, write_session
from pyllmtp.frontend.generation import Generation
from pyllmtp.frontend.inputs import InputProcessor
from pyllmtp.load.assembly import LoadedEngine

SessionFile = str | os.PathLike[str] | IO[bytes]


class Sessions:
    def __init__(
        self, loaded: LoadedEngine, inputs: InputProcessor, generation: Generation
    ) -> None:
        self._loaded, self._inputs, self._generation = loaded, inputs, generation
        self._cache, self._call = loaded.cache, loaded.loop.call_between_requests

    def erase(self, slot: int) -> int:
        self._inputs.checked_slot(slot)
        return self._call(partial(self._cache.erase, slot))

    def save(self, file: SessionFile, slot: int | None) -> None:
        with self._loaded.loop.using_model():
            export = partial(self._cache.export, self._inputs.checked_slot(slot))
        write_session(_path_or_file(file), self._loaded.origin, self._call(export))

    def load(self, file: SessionFile, slot: int | None) -> None:
        self._inputs.checked_slot(slot)
        self._loaded.check_health()
        for conversation in read_session(_path_or_file(file), self._loaded.origin):
            fits = len(conversation.key) <= self._loaded.resources.slot_size
            if not (fits and self._call(partial(self._cache.adopt, conversation, slot))):
                prefill = partial(self._inputs.recompute_request, conversation, slot)
                self._generation.complete(self._generation.prepared(prefill))


def _path_or_file(given: SessionFile) -> Path | IO[bytes]:
    return cast(IO[bytes], given) if hasattr(given, "seek") else session_path(given)
