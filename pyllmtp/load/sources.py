"""The files of one engine: the model, the one that holds its head, and its projector."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pyllmtp.errors import ModelLoadError, MTPUnavailableError
from pyllmtp.load.profile import with_profile
from pyllmtp.models.file import ModelFile
from pyllmtp.models.locate import locate
from pyllmtp.options import EngineOptions, resolve


@dataclass(frozen=True)
class Sources:
    model: ModelFile
    head: ModelFile | None  # the model's own file, another, or none
    projector: ModelFile | None

    @property
    def head_inside(self) -> bool:
        return self.head is self.model

    @classmethod
    def find(cls, name: str | os.PathLike[str], options: EngineOptions) -> Self:
        return cls.around(ModelFile.read(locate(name)), options)

    @classmethod
    def around(cls, model: ModelFile, options: EngineOptions) -> Self:
        if not model.has_trunk:
            raise ModelLoadError(
                f"{model.path} holds only an MTP head. Pass it as draft_model, beside its model."
            )
        projector = _projector(options["mmproj"])
        if options["spec_type"] not in ("auto", "draft-mtp"):
            return cls(model, None, projector)
        sidecar = options["draft_model"]
        head = ModelFile.read(locate(sidecar)) if sidecar else model
        problem = head.why_no_head or _mismatch(model, head)
        if problem and (sidecar or options["spec_type"] == "draft-mtp"):
            raise MTPUnavailableError(
                f"{head.path} cannot draft with MTP: {problem}. Use a GGUF that keeps its MTP "
                "layer, or give this model's own head as draft_model."
            )
        return cls(model, None if problem else head, projector)


def find_with_options(
    name: str | os.PathLike[str], given: Mapping[str, Any]
) -> tuple[Sources, EngineOptions]:
    """The options are those given, over the model's tuning profile, over the defaults."""
    options = resolve(EngineOptions, given)
    model = ModelFile.read(locate(name))
    if options["profile"]:
        options = resolve(EngineOptions, with_profile(model, given))
    return Sources.around(model, options), options


def _projector(path: str | os.PathLike[str] | None) -> ModelFile | None:
    file = ModelFile.read(locate(Path(path))) if path else None
    if file and file.architecture != "clip":
        raise ModelLoadError(f"{file.path} is not a projector. Give the model's mmproj file.")
    return file


def _mismatch(model: ModelFile, head: ModelFile) -> str | None:
    if head.architecture.removesuffix("-assistant") != model.architecture:
        return f"it is a {head.architecture} head, and the model is {model.architecture}"
    if head.width != model.width:
        return f"it takes rows of {head.width}, and the model's have {model.width}"
    return None
