"""The native objects of one engine, and their lifetime."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pyllmtp.draft.defaults import DEFAULT_SOURCES
from pyllmtp.draft.source import DraftSource, SourceSetup
from pyllmtp.errors import DecodeError, InvalidOptionError, ModelLoadError, PyllmtpError
from pyllmtp.llama.context import Context
from pyllmtp.llama.context_params import model_context_params
from pyllmtp.llama.embedder import Embedder
from pyllmtp.llama.model import Model
from pyllmtp.llama.placement import Placement
from pyllmtp.llama.vision import Vision
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.host_weights import experts_to_repack
from pyllmtp.load.kernel_choice import KernelChoice
from pyllmtp.load.warm_up import is_width_invariant, warm_up
from pyllmtp.options import EngineOptions

_EMBEDDING_TOKENS = 8192  # the longest text, unless n_ctx is given for an embedding model


@dataclass(frozen=True)
class Resources:
    model: Model
    context: Context  # the embedder, if the model only embeds
    embedder: Embedder | None
    draft_sources: list[DraftSource]
    vision: Vision | None
    slot_size: int  # the context of one request, in tokens
    gpu_kernels: list[KernelChoice]
    is_width_invariant: bool
    warnings: list[str]  # of the paths that the warm-up gave up
    close: Callable[[], None]  # frees them all, in reverse order of creation

    @property
    def contexts(self) -> list[Context]:
        return [self.context, *(c for source in self.draft_sources for c in source.contexts())]


def load_resources(
    files: EngineFiles,
    options: EngineOptions,
    placement: Placement,
    n_ctx: int,
    gpu_kernels: list[KernelChoice],
    on_progress: Callable[[float], object],
) -> Resources:
    slot_size = slot_size_of(options, n_ctx)
    with ExitStack() as owner, device_errors_fail_the_load(placement):
        path, head_inside = files.model.path, files.head_inside
        model = Model(
            path,
            options,
            placement,
            with_head=head_inside,
            values=options["override_kv"],
            on_progress=on_progress,
        )
        owner.enter_context(model)
        for name in experts_to_repack(model, files.model, options):
            model.repack(name)
        for choice in gpu_kernels:
            model.use_variants(choice.device, choice.signature, choice.variants)
        for adapter, _ in files.adapters:
            model.load_adapter(adapter.path)
        context, embedder, sources = create_contexts(model, files, options, n_ctx, owner)
        for each in filter(None, [context, embedder]):
            each.scale_adapters(tuple(scale for _, scale in files.adapters))
        vision = None
        if projector := files.projector:
            vision = Vision(projector.path, projector.fingerprint, model, options, context.n_ubatch)
            owner.enter_context(vision)
        placement.check_devices()
        needs_warm_up = (
            placement.uses_devices or placement.draft_devices
        ) and context is not embedder
        warnings = warm_up(context, sources, options) if needs_warm_up else []
        is_invariant = context is embedder or is_width_invariant(context, files.model)
        placement.check_devices()
        close = owner.pop_all().close
        return Resources(
            model,
            context,
            embedder,
            sources,
            vision,
            slot_size,
            gpu_kernels,
            is_invariant,
            warnings,
            close,
        )


def create_contexts(
    model: Model, files: EngineFiles, options: EngineOptions, n_ctx: int, owner: ExitStack
) -> tuple[Context, Embedder | None, list[DraftSource]]:
    """The model's contexts and its draft sources, for a real model or a dry one."""
    file, embedder = files.model, None
    if file.only_embeds or options["embeddings"] or options["pooling"]:
        size = n_ctx if options["n_ctx"] and file.only_embeds else min(n_ctx, _EMBEDDING_TOKENS)
        if not file.is_causal:  # it may have no embeddings for later positions
            size = min(size, file.number("context_length") or size)
        pooling: EngineOptions = {"pooling": options["pooling"] or file.default_pooling}
        embedder = owner.enter_context(Embedder(model, options | pooling, size, file.is_causal))
        if file.only_embeds:
            return embedder, embedder, []
    params = model_context_params(options, n_ctx, files.drafts_often, len(model.placement.devices))
    context = owner.enter_context(Context(model, params))
    slot_size = slot_size_of(options, n_ctx)
    setup = SourceSetup(context, options, slot_size, files.model, files.head, files.drafter, owner)
    return context, embedder, _load_draft_sources(setup)


def _load_draft_sources(setup: SourceSetup) -> list[DraftSource]:
    given, sources = setup.options["draft_sources"], []
    for load in DEFAULT_SOURCES if given is None else given:
        if isinstance(source := load(setup), DraftSource):
            sources.append(source)
        elif source is not None:
            raise InvalidOptionError(
                f"A loader in draft_sources returned {source!r:.60}. Return a DraftSource, or None."
            )
    return sources


def slot_size_of(options: EngineOptions, n_ctx: int) -> int:
    """As in llama-server, the slots divide the context among them, unless they share it."""
    if options["kv_unified"] or options["n_parallel"] == 1:
        return min(n_ctx, options["kv_unified_per_slot"] or n_ctx)
    return int(model_context_params(options, n_ctx).n_ctx // options["n_parallel"])


@contextmanager
def device_errors_fail_the_load(placement: Placement) -> Iterator[None]:
    """Afterwards this thread can use the devices again, for another attempt or another engine."""
    try:
        try:
            yield
        except PyllmtpError:
            placement.check_devices()  # if one failed, that is the cause
            raise
        placement.check_devices()
    except DecodeError as error:
        raise ModelLoadError(f"The load failed. {error}") from None
    finally:
        placement.forget_device_error()
