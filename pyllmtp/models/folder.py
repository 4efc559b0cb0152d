"""The GGUF files around a local model."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pyllmtp.models.file import ModelFile
from pyllmtp.models.names import first_shards, model_key, quant_of


class ModelFolder:
    """The model's folder, with the subfolders that a copy of a repository has.

    Those are `MTP/`, and one for each large quant, such as `Q8_0/` or `NAME-Q8_0/`. For a model
    in such a subfolder, the root is the folder above it.
    """

    def __init__(self, model: Path) -> None:
        folder = model.absolute().parent
        self._key = model_key(model.name)
        self._root = folder.parent if self._is_part_of_layout(folder.name) else folder
        self.model_name = model.absolute().relative_to(self._root).as_posix()

    @cached_property
    def names(self) -> list[str]:
        names = _file_names(self._root)
        with suppress(OSError), os.scandir(self._root) as entries:
            for entry in entries:
                if not entry.name.endswith(".gguf") and self._is_part_of_layout(entry.name):
                    names += [f"{entry.name}/{name}" for name in _file_names(Path(entry.path))]
        return first_shards(names)

    @property
    def names_on_disk(self) -> list[str]:
        return self.names

    def label(self, name: str) -> str:
        return str(self._root / name)

    def header(self, name: str) -> ModelFile:
        return ModelFile.read(self._root / name)

    def fetch(self, name: str) -> ModelFile:
        return self.header(name)

    def _is_part_of_layout(self, folder: str) -> bool:
        is_for_a_quant = bool(quant_of(folder)) and model_key(folder) in ("", self._key)
        return is_for_a_quant or folder.upper() == "MTP"


def _file_names(folder: Path) -> list[str]:
    """Only regular files, since opening a named pipe would block. "._" files are macOS metadata."""
    names = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.endswith(".gguf") and entry.name[:2] != "._" and entry.is_file():
                    names.append(entry.name)
    return names
