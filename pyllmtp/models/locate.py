"""From the names that a user gives to GGUF files on disk."""

import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pyllmtp.errors import InvalidOptionError, ModelLoadError, MTPUnavailableError
from pyllmtp.models import names
from pyllmtp.models.choice import choose_model, fetch_model, list_choices
from pyllmtp.models.companions import LocatedModel, Search
from pyllmtp.models.file import FileKind, ModelFile
from pyllmtp.models.folder import ModelFolder
from pyllmtp.models.matching import why_not_its_drafter, why_not_its_head
from pyllmtp.models.repository import Repository

logger = logging.getLogger("pyllmtp")

Name = str | os.PathLike[str]
_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+)|/(?P<file>[^\0]+\.gguf))?"
)
_INSTEAD_OF_A_MODEL = {
    FileKind.HEAD: "Pass it as draft_model, beside its model.",
    FileKind.PROJECTOR: "Pass it as mmproj, beside its model.",
}


@dataclass(frozen=True)
class HubName:
    """`owner/repo`, `owner/repo:quant` or `owner/repo/file.gguf`."""

    repo: str
    quant: str | None = None
    file: str | None = None


def parse_name(name: Name) -> HubName | Path:
    """A name that could be either is a path if that file exists, or the folder of a `.gguf`."""
    if not isinstance(name, str | os.PathLike):
        raise ModelLoadError(f"A model is a path or owner/repo[:quant], not {name!r}.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
    parts = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if parts and not os.path.lexists(path):
        if parts["file"] and not os.path.lexists(path.parent):
            return HubName(parts["repo"], file=names.shard_names(parts["file"])[0])
        if path.suffix.lower() != ".gguf":
            return HubName(parts["repo"], parts["quant"])
    return Path(names.shard_names(str(path))[0])


class DraftFile(NamedTuple):
    file: ModelFile
    is_head: bool


class Locator:
    """Finds the files that one load names. Each repository is asked for its files once."""

    def __init__(
        self,
        given: list[Name],
        revision: str | None,
        update: bool,
        offline: bool = False,
        stand_ins: Path | None = None,
    ) -> None:
        """`revision` applies to the first repository among the `given` names."""
        repos = [name.repo for name in map(parse_name, given) if isinstance(name, HubName)]
        if revision and not repos:
            raise InvalidOptionError(
                f"revision={revision!r} needs a repository, and {os.fspath(given[0])} is a local "
                "path. Give owner/repo[:quant], or leave out revision."
            )
        if update and not repos:
            logger.info("update has no effect, because all the files are local.")
        self._repositories = {
            repo: Repository(
                repo, revision if repo == repos[0] else None, update, offline, stand_ins
            )
            for repo in dict.fromkeys(repos)
        }

    def model(self, given: Name) -> LocatedModel:
        name = parse_name(given)
        if isinstance(name, Path):
            file, folder = ModelFile.read(name), ModelFolder(name)
            _require_model(file)
            return LocatedModel(file, folder, folder.model_name)
        repository = self._repositories[name.repo]
        if name.file:
            _require_model(self._exact_header(name))
            chosen = name.file
        else:
            chosen = fetch_model(repository, name.quant)
        return LocatedModel(repository.fetch(chosen), repository, chosen)

    def draft_file(
        self, given: Name, model: LocatedModel, spec_types: Collection[str]
    ) -> DraftFile:
        """What `draft_model` names. Raises unless it can draft for the model in such a way."""
        name = parse_name(given)
        if isinstance(name, Path):
            return _require_drafter(model.file, ModelFile.read(name), spec_types)
        repository = self._repositories[name.repo]
        if name.file:
            is_head = _require_drafter(model.file, self._exact_header(name), spec_types).is_head
            return DraftFile(repository.fetch(name.file), is_head)

        search, wants_head = Search(), "draft-mtp" in spec_types
        if wants_head:
            search = model.first_head(repository, self._candidates(name, model, names.may_be_head))
            if search.file:
                return DraftFile(_noting_other_quant(name, search.file), is_head=True)
            if search.hub_error:
                raise search.hub_error
            if whole_model := _whole_model_with_head(repository, name.quant, model.file):
                return DraftFile(whole_model, is_head=True)
        if others := {*spec_types} - {"draft-mtp"}:
            if repository is model.location:  # its other quants are no smaller models
                others.discard("draft-simple")
            candidates = self._candidates(name, model, partial(names.may_be_drafter, others))
            found = model.first_drafter(repository, candidates, others)
            if found.file:
                return DraftFile(_noting_other_quant(name, found.file), is_head=False)
            if found.hub_error:
                raise found.hub_error
            search = search if search.problem else found
        if repository.error:
            raise repository.error
        what = "MTP head or other drafter" if wants_head else "drafter"
        raise MTPUnavailableError(
            f"Found no {what} for {model.file.path.name} in {name.repo}. "
            f"{search.problem or 'It has no GGUF file.'} Give this model's own as draft_model."
        )

    def projector(self, given: Name, model: LocatedModel) -> ModelFile:
        """The projector that `mmproj` names. For an exact file, llama.cpp checks the match."""
        name = parse_name(given)
        if isinstance(name, Path):
            return _require_projector(ModelFile.read(name))
        repository = self._repositories[name.repo]
        if name.file:
            _require_projector(self._exact_header(name))
            return repository.fetch(name.file)

        candidates = self._candidates(name, model, names.may_be_projector)
        search = model.first_projector(repository, candidates)
        if search.file:
            return _noting_other_quant(name, search.file)
        if hub_error := search.hub_error or repository.error:
            raise hub_error
        problem = search.problem or "It has no GGUF file."
        raise ModelLoadError(
            f"Found no projector for {model.file.path.name} in {name.repo}. {problem} "
            "Give this model's own mmproj file, as a path or as owner/repo/file.gguf."
        )

    def _exact_header(self, name: HubName) -> ModelFile:
        assert name.file
        repository = self._repositories[name.repo]
        repository.connect(name.file in repository.names_on_disk)
        if name.file not in repository.names:
            raise repository.error or ModelLoadError(
                f"{name.repo} has no {name.file}. {list_choices(name.repo, repository.names)}"
            )
        return repository.header(name.file)

    def _candidates(
        self, name: HubName, model: LocatedModel, has_role: Callable[[str], bool]
    ) -> list[str]:
        """The files named for a role, best first, and then those named like models."""
        repository = self._repositories[name.repo]
        on_disk = repository.names_on_disk
        if repository is model.location:
            on_disk = [file for file in on_disk if has_role(file)]
        repository.connect(any(_has_quant(file, name.quant) for file in on_disk))

        def rank(file: str) -> tuple[object, ...]:
            return not has_role(file), not _has_quant(file, name.quant), model.preference(file)

        files = [file for file in repository.names if has_role(file) or names.may_be_model(file)]
        return sorted(files, key=rank)


def _whole_model_with_head(
    repository: Repository, quant: str | None, model: ModelFile
) -> ModelFile | None:
    """The last resort for `draft_model`, in a repository that has no separate head."""
    if any(map(names.has_head_prefix, repository.names)):
        return None
    try:
        name = choose_model(repository, repository.names, quant)
    except ModelLoadError:
        return None
    if why_not_its_head(model, repository.header(name)):
        return None
    logger.warning(
        "%s has no separate head, so the whole of %s is used for its head. It takes less memory "
        "to open that file as the model.",
        repository.repo,
        name,
    )
    return repository.fetch(name)


def _has_quant(file: str, quant: str | None) -> bool:
    return not quant or names.has_quant(file, quant)


def _noting_other_quant(name: HubName, file: ModelFile) -> ModelFile:
    if not _has_quant(f"{file.path.parent.name}/{file.path.name}", name.quant):
        logger.warning("Found no usable %s file in %s. Using %s.", name.quant, name.repo, file.path)
    return file


def _require_model(file: ModelFile) -> None:
    if file.kind != FileKind.MODEL:
        remedy = _INSTEAD_OF_A_MODEL.get(file.kind, "Give the model that it was made for.")
        raise ModelLoadError(f"{file.path} holds {file.kind}. {remedy}")


def _require_drafter(model: ModelFile, file: ModelFile, spec_types: Collection[str]) -> DraftFile:
    """A whole model with this model's head inside is taken for its head."""
    no_head = why_not_its_head(model, file)
    if "draft-mtp" in spec_types and not no_head:
        return DraftFile(file, is_head=True)
    can_draft = file.kind in (FileKind.MODEL, FileKind.OTHER_DRAFTER)
    if "draft-mtp" in spec_types and not (can_draft and file.spec_type in spec_types):
        other_way = f", or add {file.spec_type} to spec_type" * can_draft
        raise MTPUnavailableError(
            f"{file.path} cannot draft with MTP: {no_head}. Use a GGUF that keeps its MTP "
            f"layer, or give this model's own head as draft_model{other_way}."
        )
    problem = why_not_its_drafter(model, file)
    if not problem and file.spec_type not in spec_types:
        problem = f"spec_type does not include {file.spec_type}"
    if problem:
        raise MTPUnavailableError(
            f"{file.path} cannot draft for {model.path.name}: {problem}. Give a drafter that was "
            "made for this model as draft_model, and leave spec_type at auto."
        )
    return DraftFile(file, is_head=False)


def _require_projector(file: ModelFile) -> ModelFile:
    if file.kind != FileKind.PROJECTOR:
        raise ModelLoadError(f"{file.path} is not a projector. Give the model's mmproj file.")
    return file
