"""What is said of a plan: its decisions, what it gave up, and why it cannot fit."""

from collections.abc import Iterator
from typing import NamedTuple

from pyllmtp.errors import ModelLoadError
from pyllmtp.load.host_weights import lazy_bytes
from pyllmtp.load.plan import LoadPlan
from pyllmtp.models.file import LAZY_TABLE
from pyllmtp.plan.sizes import HOST


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def free_bytes(plan: LoadPlan) -> dict[str, int]:
    return {card.name: card.room for card in plan.free.cards} | {HOST: plan.free.host_room}


def decisions(plan: LoadPlan) -> dict[str, str]:
    options, settings = plan.options, plan.settings
    context = f"{plan.n_ctx} tokens, {options['cache_type_k']}/{options['cache_type_v']}"
    context += f"; n_ubatch {settings.n_ubatch}"
    context += f"; drafts of up to {settings.n_max} tokens" * settings.has_head
    uses = (
        f"{name} {gib(plan.memory[name].total())} of {gib(free)}"
        for name, free in free_bytes(plan).items()
    )
    return {"context": context, "weights": "; ".join(_places(plan)), "memory": ", ".join(uses)}


def _places(plan: LoadPlan) -> Iterator[str]:
    settings, file = plan.settings, plan.files.model
    cards = " and ".join(card.name for card in plan.free.cards if plan.memory[card.name]["weights"])
    if not cards:
        yield "all on the CPU"
    elif settings.n_cpu_layers:
        yield f"{file.n_layers - settings.n_cpu_layers} of {file.n_layers} layers on {cards}"
    else:
        yield f"all layers on {cards}"
    if n_layers := plan.n_host_expert_layers:
        is_pinned = settings.reads_in and plan.free.cards[0].can_pin
        yield f"the experts of {n_layers} layers in {'pinned ' * is_pinned}host memory"
        if settings.expert_cache:
            yield f"{gib(settings.expert_cache)} of them cached on {cards}"
    if settings.repacks:
        yield "a repacked copy of the host's experts"
    if on_disk := lazy_bytes(file, plan.options, plan.placement):
        yield f"{gib(on_disk)} of embeddings left on disk"


def verdict(plan: LoadPlan) -> str:
    if why_it_cannot_fit(plan):
        return "does not fit"
    settings, n_experts = plan.settings, plan.n_host_expert_layers
    drawbacks = {
        "weights paged from disk": plan.free.host_spare(plan.memory) < 0,
        f"{settings.n_cpu_layers} layers on the CPU": settings.n_cpu_layers and plan.free.cards,
        f"the experts of {n_experts} layers in RAM": n_experts,
        "a short context": plan.n_ctx < plan.limits.wanted_ctx,
        "no head": settings.has_head != plan.limits.usual.has_head,
    }
    found = " and ".join(drawback for drawback, holds in drawbacks.items() if holds)
    return f"fits, with {found}" if found else "fits"


def plan_warnings(plan: LoadPlan) -> list[str]:
    warnings, limits = [], plan.limits
    if plan.n_ctx < limits.wanted_ctx:
        remedies = ["take a smaller quantization"]
        if plan.n_ctx_with_q8_0 > plan.n_ctx:
            more = f"about {plan.n_ctx_with_q8_0} tokens, but can change answers"
            remedies.insert(0, f"set cache_type_k and cache_type_v to q8_0, which gives {more}")
        if plan.free.cards and not limits.shares:
            remedies.append("set n_ctx, which moves layers to the CPU and is slower")
        warnings.append(
            f"Memory allows a context of only {plan.n_ctx} tokens, and an agent may need "
            f"{limits.wanted_ctx}. For more, {'; or '.join(remedies)}."
        )
    if plan.settings.has_head != limits.usual.has_head:
        warnings.append(
            f"The MTP head or drafter is not loaded, to make room for {limits.wanted_ctx} tokens "
            "of context, so decoding is slower. To keep it, set a smaller n_ctx, or set "
            "cache_type_k and cache_type_v to q8_0."
        )
    if 0 < (paged := -plan.free.host_spare(plan.memory)) <= plan.mapped:
        warnings.append(
            f"The host lacks room for {gib(paged)} of its {gib(plan.mapped)} of weights, so they "
            "will be read from disk again and again, which is slow. Close other programs, or take "
            "a smaller quantization."
        )
    return warnings + plan.warnings


def why_it_cannot_fit(plan: LoadPlan) -> str | None:
    return next((shortage.message for shortage in _shortages(plan)), None)


def check_fit(plan: LoadPlan) -> list[str]:
    """Refuse a plan that exceeds free memory, or return warnings if the user insists on it.

    A driver may spill into host memory, as AMD's does. The host has nowhere to spill to.
    """
    options, shortages = plan.options, list(_shortages(plan))
    fixed_both = plan.limits.min_ctx == plan.limits.usual.n_ctx and plan.limits.shares
    insists = not options["fit"] or (fixed_both and options["n_gpu_layers"] is not None)
    for shortage in shortages:
        if not insists or not shortage.is_a_devices:
            raise ModelLoadError(shortage.message)
    return [f"{shortage.message} Trying as it is, which may be slow." for shortage in shortages]


class _Shortage(NamedTuple):
    message: str
    is_a_devices: bool  # false if the host's own needs exceed its free memory


def _shortages(plan: LoadPlan) -> Iterator[_Shortage]:
    for name, free in free_bytes(plan).items():
        needs, remedy = plan.memory[name].copy(), " or n_gpu_layers, set cpu_moe,"
        if name == HOST:
            needs["weights"] -= plan.mapped
            needs["integrated GPU"], remedy = plan.free.shared_needs(plan.memory), ""
        if needs.total() > free:
            parts = ", ".join(f"{part} {gib(size)}" for part, size in needs.most_common() if size)
            yield _Shortage(
                f"With n_ctx={plan.n_ctx} the model needs {gib(needs.total())} on {name} "
                f"({parts}), and {gib(free)} is free. Lower n_ctx{remedy} or n_ubatch, set "
                "cache_type_k and cache_type_v to q8_0, or take a smaller quantization."
                + _about_table(plan)
                * (name == HOST),
                name != HOST or needs.total() - needs["integrated GPU"] <= free,
            )


def _about_table(plan: LoadPlan) -> str:
    size = plan.files.model.tensor_bytes.get(LAZY_TABLE)
    if not size or plan.mapped or lazy_bytes(plan.files.model, plan.options, plan.placement):
        return ""
    return f" lazy_mode='on' (--lazy-mode on) leaves {gib(size)} of embeddings on disk."
