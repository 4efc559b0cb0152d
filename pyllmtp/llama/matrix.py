"""Part of a head's output matrix, on the device that holds the whole."""

import numpy as np
from numpy.typing import NDArray

from pyllmtp.errors import DecodeError, MTPUnavailableError
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import Floats, Resource, check, failure, ffi, lib

_CANDIDATES = 64


class TrimmedMatrix(Resource):
    """The rows of the first `common` tokens, and `capacity` places for those of others."""

    def __init__(self, model: Model, common: int, capacity: int) -> None:
        handle = lib.mtp_matrix_new(model.handle, common, capacity)
        check(handle, MTPUnavailableError, "The head's vocabulary cannot be trimmed")
        super().__init__(handle, lib.mtp_matrix_free, model)
        self.common, self.capacity = common, capacity
        self._tokens = np.empty(_CANDIDATES, np.int32)
        self._logits = np.empty(_CANDIDATES, np.float32)
        self._out = (
            ffi.from_buffer("int32_t[]", self._tokens),
            ffi.from_buffer("float[]", self._logits),
        )

    def put(self, places: list[int], tokens: list[int]) -> None:
        done = lib.mtp_matrix_put(self.handle, places, tokens, len(tokens))
        check(done, DecodeError, "Could not extend the head's vocabulary")

    def clear(self) -> None:
        lib.mtp_matrix_clear(self.handle)

    def best(self, hidden: Floats) -> tuple[Floats, NDArray[np.int32]]:
        """The highest logits for a hidden row, and their tokens."""
        row = ffi.from_buffer("float[]", hidden)
        count = lib.mtp_matrix_best(self.handle, row, *self._out, _CANDIDATES)
        if count < 0:
            raise failure(DecodeError, "Could not score a draft")
        return self._logits[:count], self._tokens[:count]
