"""A projector, and the images, sounds and videos that it turns into rows for the model."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllmtp.errors import InvalidOptionError, ModelLoadError
from pyllmtp.llama.context import Context
from pyllmtp.llama.devices import choose_devices
from pyllmtp.llama.model import Model
from pyllmtp.llama.native import Resource, check, ffi, flush_log, from_json, lib
from pyllmtp.options import EngineOptions, declared

Pixels = NDArray[np.uint8]  # rows, columns, and red, green and blue
_MAX_SECONDS, _MAX_VIDEO_PIXELS = 7200, 256_000_000
_SETTINGS = "image_min_tokens", "image_max_tokens", "video_fps", "video_timestamp_interval"
_REMEDY = "Give this model's own mmproj file."


@dataclass(frozen=True)
class ImageChunk:
    """An image, or one part of it or of a recording.

    With M-RoPE it takes fewer positions than cache cells.
    """

    vision: "Vision"
    image: Resource
    part: int
    cells: int
    signature: NDArray[np.int32]  # a negative number for each position, unique to these pixels

    def decode(self, context: Context, slot: int, start: int) -> int:
        """Returns the size of the last batch."""
        handles = self.vision.handle, self.image.handle, self.part, context.handle
        if not lib.mtp_image_decode(*handles, slot, start):
            context.raise_failure("Could not read an image")
        return (self.cells - 1) % context.n_batch + 1


def measure(path: Path, model: Model, options: EngineOptions) -> tuple[dict[str, int], int]:
    """Bytes by device, and an image's maximum tokens if it must fit in one pass (otherwise 0)."""
    facts = lib.mtp_vision_measure(os.fsencode(path), _projection(model, options))
    memory, max_tokens = from_json(facts, ModelLoadError, f"Could not load {path}", _REMEDY)
    flush_log(quietly=True)
    return memory, max_tokens


def _projection(model: Model, options: EngineOptions) -> dict[str, Any]:
    devices = model.placement.devices if model.placement.n_gpu_layers else []
    if name := options["mmproj_device"]:
        devices = choose_devices([name], None)
    return {
        "device": next((device.handle for device in devices if not device.endpoint), ffi.NULL),
        "threads": model.prompt_threads,
        "min_image_tokens": options["image_min_tokens"] or 0,
        "max_image_tokens": options["image_max_tokens"] or 0,
    }


class Vision(Resource):
    def __init__(
        self, path: Path, fingerprint: str, model: Model, options: EngineOptions, n_ubatch: int
    ) -> None:
        settings = _projection(model, options)
        if measure(path, model, options)[1] > n_ubatch:
            settings["max_image_tokens"] = n_ubatch
            settings["min_image_tokens"] = min(settings["min_image_tokens"], n_ubatch)
        handle = lib.mtp_vision_new(model.handle, os.fsencode(path), settings)
        check(handle, ModelLoadError, f"Could not load {path}", _REMEDY)
        super().__init__(handle, lib.mtp_vision_free, model)
        self.kinds: set[str] = {*from_json(lib.mtp_vision_describe(handle), ModelLoadError, "")}
        if "image" in self.kinds:
            self.kinds.add("video")
        self._options = options
        # Cached media is reused only under the same settings. The defaults add nothing to its key.
        changed = {name: options.get(name) for name in _SETTINGS}
        is_default = changed == {name: declared(EngineOptions)[name].default for name in _SETTINGS}
        self._fingerprint = fingerprint if is_default else f"{fingerprint} {changed}"

    def read(self, file: bytes, pixels: Pixels) -> list[list[int] | ImageChunk]:
        """Split an image into chunks, with the model's marker tokens around them."""
        height, width, _ = pixels.shape
        handle = lib.mtp_image_new(self.handle, ffi.from_buffer("uint8_t[]", pixels), width, height)
        return self._chunks(file, check(handle, InvalidOptionError, "the projector refuses it"))

    def read_recording(self, file: bytes) -> list[list[int] | ImageChunk]:
        """The same for a sound or a video."""
        settings = {
            "fps": self._options["video_fps"],
            "timestamp_ms": self._options["video_timestamp_interval"],
            "max_seconds": _MAX_SECONDS,
            "max_pixels": _MAX_VIDEO_PIXELS,
        }
        handle = lib.mtp_recording_new(self.handle, file, len(file), settings)
        remedy = (
            f"A recording may last {_MAX_SECONDS // 60} minutes, and a video's frames at video_fps "
            f"may have {_MAX_VIDEO_PIXELS:,} pixels together."
        )
        return self._chunks(file, check(handle, InvalidOptionError, "it cannot be read", remedy))

    def _chunks(self, file: bytes, handle: Any) -> list[list[int] | ImageChunk]:
        image = Resource(handle, lib.mtp_image_free)
        digest = f"{self._fingerprint} {hashlib.sha256(file).hexdigest()}"
        parts = from_json(lib.mtp_image_describe(handle), InvalidOptionError, "it cannot be split")
        return [
            part["tokens"]
            if "tokens" in part
            else ImageChunk(self, image, i, part["cells"], _signature(digest, i, part["positions"]))
            for i, part in enumerate(parts)
        ]


def _signature(digest: str, part: int, positions: int) -> NDArray[np.int32]:
    bits = hashlib.shake_256(f"{digest} {part}".encode()).digest(4 * positions)
    return np.frombuffer(bits, np.int32) | np.int32(-(2**31))
