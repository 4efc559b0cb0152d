"""The files of one engine: the model, its head, another drafter, and its projector."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pyllmtp.errors import ModelLoadError, MTPUnavailableError
from pyllmtp.load.head_status import explain_missing_head
from pyllmtp.load.profile import with_profile
from pyllmtp.models.companions import LocatedModel
from pyllmtp.models.file import ModelFile
from pyllmtp.models.locate import Locator, Name
from pyllmtp.options import EngineOptions, resolve, spec_types

logger = logging.getLogger("pyllmtp")


@dataclass(frozen=True)
class EngineFiles:
    """Can be given to `Engine` in place of a path, to load the same files with no new search."""

    model: ModelFile
    head: ModelFile | None  # the model's own file, another, or none
    projector: ModelFile | None
    # A companion is optional if it was found and not asked for. The load may go on without it.
    head_is_optional: bool = False
    projector_is_optional: bool = False
    head_problem: str | None = None  # why there is no head, though one was expected
    drafter: ModelFile | None = None  # a small model, or an EAGLE-3 or DFlash drafter
    drafter_is_optional: bool = False  # only if there is no head
    adapters: Sequence[tuple[ModelFile, float]] = ()  # each with its scale

    def __fspath__(self) -> str:
        return os.fspath(self.model.path)

    @property
    def head_inside(self) -> bool:
        return self.head is self.model

    @property
    def drafts_often(self) -> bool:
        """True if some source has a draft for every round, as lookup has not."""
        return bool(self.head or self.drafter)

    @classmethod
    def find(cls, name: Name, options: EngineOptions) -> Self:
        locator = _locator(name, options)
        return cls.around(locator.model(name), locator, options)

    @classmethod
    def around(cls, model: LocatedModel, locator: Locator, options: EngineOptions) -> Self:
        files = cls(model.file, None, None, adapters=_adapters(options))
        if model.file.only_embeds:
            return files
        if wanted := _wanted_files(options):
            files = files._with_drafters(model, locator, options, wanted)
        if options["mmproj"] == "auto":
            search = model.find_projector()
            if search.problem:
                warn_no_projector(search.problem)
            return replace(files, projector=search.file, projector_is_optional=bool(search.file))
        if options["mmproj"]:
            return replace(files, projector=locator.projector(options["mmproj"], model))
        return files

    def without_head(self, problem: str | None = None) -> Self:
        return replace(self, head=None, head_is_optional=False, head_problem=problem)

    def without_drafter(self) -> Self:
        return replace(self, drafter=None, drafter_is_optional=False)

    def without_projector(self) -> Self:
        return replace(self, projector=None, projector_is_optional=False)

    def _with_drafters(
        self, model: LocatedModel, locator: Locator, options: EngineOptions, wanted: set[str]
    ) -> Self:
        files, is_auto = self, "auto" in spec_types(options)
        if options["draft_model"]:
            file, is_head = locator.draft_file(options["draft_model"], model, wanted)
            files = replace(self, head=file) if is_head else replace(self, drafter=file)
        if "draft-mtp" in wanted and not files.head:
            files = files._with_own_head(model, required=options["spec_type"] == "draft-mtp")
        others = wanted - {"draft-mtp"}
        if files.drafter or not others or (is_auto and files.head):
            return files
        search = model.find_drafter(others)
        if search.file or is_auto:
            if search.problem:
                logger.warning("Skipped a drafter. %s", search.problem)
            is_optional = is_auto and bool(search.file)
            return replace(files, drafter=search.file, drafter_is_optional=is_optional)
        raise MTPUnavailableError(
            f"spec_type={options['spec_type']} needs a drafter for {self.model.path.name}. "
            f"{search.problem or 'None is beside it.'} Give one as draft_model (-md)."
        )

    def _with_own_head(self, model: LocatedModel, required: bool) -> Self:
        if not self.model.why_no_head:
            return replace(self, head=self.model)
        search = model.find_head()
        if search.file:
            return replace(self, head=search.file, head_is_optional=not required)
        problem = explain_missing_head(model, search.problem)
        if required:
            reason = problem or f"{self.model.why_no_head}. Set spec_type to auto."
            raise MTPUnavailableError(f"{self.model.path} cannot draft with MTP: {reason}")
        return self.without_head(problem)


def find_with_profile(
    name: Name, given: Mapping[str, Any], stand_ins: Path | None = None
) -> tuple[EngineFiles, dict[str, Any]]:
    """The files, and the `given` options with those of the model's tuning profile added.

    With a folder for `stand_ins`, only headers are downloaded, which is enough for a plan.
    """
    options = resolve(EngineOptions, given)

    def tuned(model: ModelFile) -> dict[str, Any]:
        return with_profile(model, given) if options["profile"] else dict(given)

    if isinstance(name, EngineFiles):
        options = resolve(EngineOptions, given := tuned(name.model))
        if name.drafter and name.drafter.spec_type not in _wanted_files(options):
            name = name.without_drafter()
        return name if wants_head(options) else name.without_head(), given
    locator = _locator(name := named_model(name), options, stand_ins)
    given = tuned((model := locator.model(name)).file)
    return EngineFiles.around(model, locator, resolve(EngineOptions, given)), given


def named_model(name: Name) -> Name:
    """`demo` is the demo model, unless it is also a file."""
    if name != "demo" or Path("demo").is_file():
        return name
    from pyllmtp.models.demo import demo_model  # slow imports that most runs do not need

    return str(demo_model())


def _adapters(options: EngineOptions) -> list[tuple[ModelFile, float]]:
    pairs: Any = options["lora"] or ()  # `resolve` has made pairs of any form
    adapters = [(ModelFile.read(Path(path).expanduser()), scale) for path, scale in pairs]
    for adapter, _ in adapters:
        if "adapter.alora.invocation_tokens" in adapter.values:
            raise ModelLoadError(
                f"{adapter.path} is an activated LoRA, which pyllmtp would wrongly apply from the "
                "first token. Use a plain LoRA adapter, or llama-server."
            )
    return adapters


def wants_head(options: EngineOptions) -> bool:
    return "draft-mtp" in _wanted_files(options)


def _wanted_files(options: EngineOptions) -> set[str]:
    """The `spec_type` of each kind of file that may draft."""
    every, given = (
        {"draft-mtp", "draft-simple", "draft-eagle3", "draft-dflash"},
        spec_types(options),
    )
    return every if "auto" in given else every & given


def warn_no_projector(problem: str) -> None:
    logger.warning(
        "Images are off. %s To skip the search for a projector, pass mmproj=None (--no-mmproj).",
        problem,
    )


def _locator(model: Name, options: EngineOptions, stand_ins: Path | None = None) -> Locator:
    companions = filter(None, [options["draft_model"], options["mmproj"]])
    how = options["revision"], options["update"], options["offline"]
    return Locator([model, *companions], *how, stand_ins)
