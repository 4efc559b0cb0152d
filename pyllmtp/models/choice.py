"""Which of a repository's files is the model that a quant asks for."""

import logging
from collections.abc import Collection

from pyllmtp.errors import ModelLoadError
from pyllmtp.models import names
from pyllmtp.models.file import FileKind
from pyllmtp.models.hub import HubError
from pyllmtp.models.repository import Repository

logger = logging.getLogger("pyllmtp")

DEFAULT_QUANTS = ("Q4_K_M", "Q4_K_XL", "Q8_0")


def fetch_model(repository: Repository, quant: str | None) -> str:
    """Fetches the model and returns its name. If that fails, a cached one takes its place."""
    try:
        cached = choose_model(repository, repository.names_on_disk, quant)
    except ModelLoadError:
        cached = None
    repository.connect(have_cached_copy=bool(cached))
    try:
        if repository.error:
            raise repository.error
        name = choose_model(repository, repository.names, quant)
        repository.fetch(name)
    except ModelLoadError as error:
        on_disk = [name for name in repository.names_on_disk if names.may_be_model(name)]
        if cached and cached in on_disk:
            _log_use_of_cache(repository.label(cached), quant, error)
            return cached
        if on_disk and isinstance(error, HubError):
            raise ModelLoadError(f"{error} The cache has {', '.join(on_disk)}.") from error
        raise
    return name


def choose_model(repository: Repository, files: list[str], quant: str | None) -> str:
    """The best file by name whose header shows a model."""
    while True:
        name = choose_file(repository.repo, files, quant, repository.names_on_disk)
        if repository.header(name).kind == FileKind.MODEL:
            return name
        files = [file for file in files if file != name]


def choose_file(
    repo: str, files: list[str], quant: str | None, cached: Collection[str] = ()
) -> str:
    """By name alone. With no `quant`: a default quant, the only model, or a cached one."""
    models = [name for name in names.first_shards(files) if names.may_be_model(name)]
    if not models:
        raise ModelLoadError(
            f"{repo} holds no GGUF model. Look for a repository ending in -GGUF. If this one holds "
            f"safetensors, run `pyllmtp convert {repo}`. If it holds MTP heads, give it as "
            "draft_model."
        )
    for wanted in [quant] if quant else DEFAULT_QUANTS:
        if name := _with_quant(models, wanted, cached):
            return name
    if not quant and len(models) == 1:
        return models[0]
    if not quant and (on_disk := [name for name in models if name in cached]):
        return min(on_disk, key=lambda name: abs(names.bits_of(name) - 4))
    raise ModelLoadError(
        f"{repo} has no {quant or DEFAULT_QUANTS[0]} file. {list_choices(repo, models)}"
    )


def list_choices(repo: str, files: list[str]) -> str:
    """For each file, the shortest name that selects it."""
    selectors = {name: selector(repo, name, files) for name in files}
    choices = [s if s.endswith(name) else f"{s} ({name})" for name, s in selectors.items()]
    return f"Choose one of these: {', '.join(choices)}" if choices else "It has no GGUF file."


def model_names(repository: Repository) -> list[str]:
    """The shortest name that selects each file that is named like a model."""
    repository.connect(have_cached_copy=False)
    models = [name for name in repository.names if names.may_be_model(name)]
    return [selector(repository.repo, name, models) for name in models]


def selector(repo: str, name: str, files: list[str]) -> str:
    """The shortest name that selects this one among a repository's files."""
    quant = names.quant_of(name)
    is_unique = quant and sum(names.has_quant(other, quant) for other in files) == 1
    return f"{repo}:{quant}" if is_unique and names.may_be_model(name) else f"{repo}/{name}"


def _log_use_of_cache(label: str, quant: str | None, error: ModelLoadError) -> None:
    if isinstance(error, HubError) and not error.answered:
        # Being offline is worth a warning only if the hub might have offered a better quant.
        as_asked = quant or names.has_quant(label, DEFAULT_QUANTS[0])
        level = logging.INFO if as_asked else logging.WARNING
        logger.log(level, "Opening the cached %s without the hub: %s.", label, error.cause)
    else:
        logger.warning("Opening the cached %s. %s", label, error)


def _with_quant(models: list[str], quant: str, cached: Collection[str]) -> str | None:
    def rank(name: str) -> tuple[object, ...]:
        return not names.ends_with_quant(name, quant), name not in cached, len(name), name

    return min((name for name in models if names.has_quant(name, quant)), key=rank, default=None)
