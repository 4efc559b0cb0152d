"""Finding a model's companions, its drafters and its projector, among the files near it."""

import logging
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from pyllmtp.errors import ModelLoadError
from pyllmtp.models import names
from pyllmtp.models.file import FileKind, ModelFile
from pyllmtp.models.folder import ModelFolder
from pyllmtp.models.hub import HubError
from pyllmtp.models.matching import why_not_its_drafter, why_not_its_head, why_not_its_projector
from pyllmtp.models.repository import Repository

logger = logging.getLogger("pyllmtp")

Location = Repository | ModelFolder
WhyNot = Callable[[ModelFile], str | None]

# A file that is named as a head may hold the model's other layers too. They would be downloaded
# and loaded for nothing, which is tolerable only up to this size.
_MAX_WHOLE_MODEL_BYTES = 1 << 30


@dataclass(frozen=True)
class Search:
    """The file that was found, or else why the most promising one could not be used."""

    file: ModelFile | None = None
    problem: str | None = None
    hub_error: HubError | None = None  # set if a download failed


@dataclass(frozen=True)
class LocatedModel:
    """A model on disk, and the repository or folder that it came from."""

    file: ModelFile
    location: Location
    name: str  # within that location

    @property
    def hub_error(self) -> HubError | None:
        """Set if the search for companions saw only the cache."""
        return self.location.error if isinstance(self.location, Repository) else None

    def find_head(self) -> Search:
        may_be_head = partial(names.may_be_head, model=self.name)
        own = self._own_files(may_be_head, partial(why_not_its_head, self.file))
        return self.first_head(self.location, own)

    def find_drafter(self, spec_types: Collection[str]) -> Search:
        """An EAGLE-3 or DFlash drafter of one of these types."""
        may_be_drafter = partial(names.may_be_drafter, spec_types)
        own = self._own_files(may_be_drafter, partial(why_not_its_drafter, self.file))
        return self.first_drafter(self.location, own, {*spec_types} - {"draft-simple"})

    def find_projector(self) -> Search:
        own = self._own_files(names.may_be_projector, partial(why_not_its_projector, self.file))
        return self.first_projector(self.location, own)

    def first_head(self, location: Location, candidates: Iterable[str]) -> Search:
        """Fetches the first of `candidates` that is a head for this model."""

        def why_not(name: str, header: ModelFile) -> str | None:
            problem = why_not_its_head(self.file, header)
            if problem or header.kind == FileKind.HEAD:
                return problem
            small = sum(header.tensor_bytes.values()) <= _MAX_WHOLE_MODEL_BYTES
            if small and posixpath.basename(name).lower().startswith("mtp-"):
                return None
            return "it is a whole model with the head inside, which you can open instead"

        return _first_usable(location, candidates, why_not)

    def first_drafter(
        self, location: Location, candidates: Iterable[str], spec_types: Collection[str]
    ) -> Search:
        def why_not(_name: str, header: ModelFile) -> str | None:
            if header.spec_type not in spec_types:
                return f"it holds {header.kind}, whose spec_type is {header.spec_type}"
            size, model_size = (sum(file.tensor_bytes.values()) for file in (header, self.file))
            if header.kind == FileKind.MODEL and size >= model_size:
                return "it is no smaller than the model"
            return why_not_its_drafter(self.file, header)

        return _first_usable(location, candidates, why_not)

    def first_projector(self, location: Location, candidates: Iterable[str]) -> Search:
        return _first_usable(
            location, candidates, lambda _, header: why_not_its_projector(self.file, header)
        )

    def preference(self, name: str) -> tuple[object, ...]:
        """A sort key for companions: this model's name first, then the nearest quant."""
        bits = names.bits_of(name)
        return (
            names.model_key(name) not in self._keys,
            names.is_qat(name) != names.is_qat(self.name),
            not names.has_head_prefix(name),
            -self._shared_folders(name),
            abs(bits - names.bits_of(self.name)),
            names.quant_of(name) != names.quant_of(self.name),
            -bits,
            len(name),  # which also puts F16 before BF16
            name,
        )

    def _own_files(self, has_role: Callable[[str], bool], why_not: WhyNot) -> Iterator[str]:
        """The files of one role that belong to this model, the best first."""
        candidates = [name for name in self.location.names if name != self.name and has_role(name)]
        for name in sorted(candidates, key=self.preference):
            if isinstance(self.location, Repository):
                belongs = self._belongs_in_repository(name)
            else:
                belongs = self._belongs_in_folder(name, why_not)
            if belongs:
                yield name

    def _belongs_in_repository(self, name: str) -> bool:
        """True unless the file's name or folder is that of another model in the repository."""
        if key := names.model_key(name):
            return key in self._keys or key not in map(names.model_key, self._other_models)
        folder = posixpath.dirname(name)
        beside_another = folder in map(posixpath.dirname, self._other_models)
        return self._shared_folders(name) >= 0 or not beside_another

    def _belongs_in_folder(self, name: str, why_not: WhyNot) -> bool:
        """A folder can hold anything, so a file must show that it is this model's."""
        if key := names.model_key(name):
            return key in self._keys
        folder = posixpath.dirname(name)
        is_alone = not any(other.startswith(folder) for other in self._other_models)
        if folder.upper() == "MTP":
            is_alone = not self._other_models
        try:
            header = self.location.header(name)
        except ModelLoadError:
            return is_alone  # then the search reports the damage
        claimed = _key_in_header(header)
        belongs = claimed in self._keys if claimed else is_alone
        if not belongs and not why_not(header):
            logger.info(
                "Ignoring %s, which may belong to another model. If it is this model's, "
                "give it as %s.",
                self.location.label(name),
                "mmproj" if header.kind == FileKind.PROJECTOR else "draft_model",
            )
        return belongs

    @cached_property
    def _keys(self) -> set[str]:
        """The model's names: that of its file, and the one in its header."""
        return {names.model_key(self.name), _key_in_header(self.file)} - {""}

    @cached_property
    def _other_models(self) -> list[str]:
        """Other quants of this model do not count."""
        own = self._keys | {names.model_key(self.name)}
        models = filter(names.may_be_model, self.location.names)
        return [name for name in models if names.model_key(name) not in own]

    def _shared_folders(self, name: str) -> int:
        """How deep a file lies on the path to the model, or -1 if it is in a side folder."""
        folders = name.split("/")[:-1]
        return len(folders) if folders == self.name.split("/")[: len(folders)] else -1


def _key_in_header(file: ModelFile) -> str:
    return names.model_key(str(file.values.get("general.name", "")))


def _first_usable(
    location: Location,
    candidates: Iterable[str],
    why_not: Callable[[str, ModelFile], str | None],
) -> Search:
    """Only the file that is chosen gets downloaded."""
    problems: list[str] = []
    wrong_kind: set[str] = set()  # other quants of these need no look at their headers
    hub_error: HubError | None = None
    for name in candidates:
        if names.without_quant(name) in wrong_kind:
            continue
        if hub_error and name not in location.names_on_disk:
            continue  # the next file would probably fail too, and may be much larger
        try:
            header = location.header(name)
            if not (reason := why_not(name, header)):
                file = location.fetch(name)
                for problem in problems:
                    logger.warning("Skipped a file. %s", problem)
                return Search(file)
            problems.append(f"{location.label(name)} cannot be used: {reason}.")
            if header.kind in (FileKind.MODEL, FileKind.OTHER_DRAFTER):
                wrong_kind.add(names.without_quant(name))
        except ModelLoadError as error:
            problems.append(str(error))
            if isinstance(error, HubError):
                hub_error = error
    return Search(None, problems[0] if problems else None, hub_error)
