"""Chooses the settings that the user left open.

Memory goes, in this order, to the layers, to a context that an agent can use, to the head and its
snapshots, to `n_ubatch`, to experts, and then to more context.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pyllmtp.plan.estimate import estimate
from pyllmtp.plan.experts import round_seconds
from pyllmtp.plan.machine import Card, Machine
from pyllmtp.plan.sizes import HOST, Memory, ModelSizes, Settings

_CONTEXT_STEP = 256  # llama.cpp rounds up to it
_INTEGRATED_UBATCH = 2048  # Strix Halo's users report no gain beyond it
_MAX_MASK_VALUES = 2**30  # n_ctx times n_ubatch; some Vulkan drivers have no buffer above 2 GiB
# The system cannot reclaim weights that are read in or repacked, so other programs need room.
HOST_SPARE = 2 << 30
MIN_GAIN = (
    1.1  # of the expert cache, whose price is uncertain, and of repacking, which takes memory
)


@dataclass(frozen=True)
class Limits:
    """How far the plan may go from `usual`. What the user fixed has no other value here."""

    usual: Settings  # with the largest context, and with all on the cards
    wanted_ctx: int
    min_ctx: int
    smaller_ubatches: Sequence[int] = ()  # the largest first
    larger_ubatches: Sequence[int] = ()  # the largest first
    min_n_max: int | None = None
    may_drop_head: bool = False
    shares: Sequence[float] | None = None  # each card's, if the user placed the layers or experts
    may_cache: bool = False
    may_pin: bool = False  # by reading the weights in
    may_use_huge_pages: bool = False  # the same
    may_repack: bool = False


def ideal_settings(limits: Limits, cards: Sequence[Card]) -> Settings:
    """What `choose_settings` gives if memory abounds and no experts are to be priced."""
    sizes = _larger_ubatches(limits, cards, limits.wanted_ctx, has_host_experts=False)
    ideal = replace(limits.usual, n_ubatch=next(sizes, limits.usual.n_ubatch))
    reads_in = ideal.reads_in or (limits.may_use_huge_pages and _runs_layers_on_cpu(ideal, cards))
    return replace(ideal, n_ctx=_largest_context(limits, ideal), reads_in=reads_in)


def takes_host_for_speed(settings: Settings, limits: Limits) -> bool:
    """Whether the plan must leave HOST_SPARE."""
    return (settings.reads_in, settings.repacks) != (limits.usual.reads_in, limits.usual.repacks)


def choose_settings(model: ModelSizes, machine: Machine, limits: Limits) -> Settings:
    """If nothing fits, it gives settings that come close, so that an error can name them."""
    if best := _Search(model, machine, limits, "holds all").best():
        return best
    # The host lacks room, so a longer context must not take any more of it.
    wanted = limits.wanted_ctx if machine.cards else limits.min_ctx
    short = replace(limits, usual=replace(limits.usual, n_ctx=wanted), wanted_ctx=wanted)
    if machine.maps_weights and (best := _Search(model, machine, short, "pages").best()):
        return best
    smallest = replace(limits.usual, n_ctx=limits.min_ctx)
    placing = Limits(smallest, limits.min_ctx, limits.min_ctx, shares=limits.shares)
    return _Search(model, machine, placing, "is ignored").best() or smallest


def with_expert_cache(
    model: ModelSizes, machine: Machine, limits: Limits, settings: Settings
) -> Settings | None:
    """All of the card's room for experts as a cache, whether or not that is priced as faster."""
    return _Search(model, machine, limits, "holds all").with_expert_cache(settings)


def _larger_ubatches(
    limits: Limits, cards: Sequence[Card], n_ctx: int, has_host_experts: bool
) -> Iterator[int]:
    """Each pass of a prefill uploads the host's experts, so fewer passes upload less."""
    is_integrated = any(card.is_integrated for card in cards)
    most = n_ctx if has_host_experts else _INTEGRATED_UBATCH * is_integrated
    return (n for n in limits.larger_ubatches if n <= min(most, n_ctx, _MAX_MASK_VALUES // n_ctx))


def _runs_layers_on_cpu(settings: Settings, cards: Sequence[Card]) -> bool:
    return not cards or settings.n_cpu_layers > 0


def _largest_context(limits: Limits, settings: Settings) -> int:
    is_raised = settings.n_ubatch > limits.usual.n_ubatch
    most = limits.usual.n_ctx
    return min(most, _MAX_MASK_VALUES // settings.n_ubatch) if is_raised else most


@dataclass(frozen=True)
class _Search:
    model: ModelSizes
    machine: Machine
    limits: Limits
    host: Literal["holds all", "pages", "is ignored"]

    def best(self) -> Settings | None:
        settings = self._with_wanted_context() or self._with_less_context()
        if not settings:
            settings = self._with_layers_on_host()
            return settings and self._with_faster_host(settings)
        settings = self._with_larger_ubatch(settings)
        settings = self._with_best_use_of_experts(settings)
        if settings.n_cpu_moe or settings.n_ctx < self.limits.wanted_ctx:
            return settings
        return self._longest(settings, _largest_context(self.limits, settings), self._fitting)

    def with_expert_cache(self, settings: Settings) -> Settings | None:
        model, cards = self.model, self.machine.cards
        if not (self.limits.may_cache and model.host_experts(settings)):
            return None
        if not self.limits.shares:
            settings = replace(settings, n_cpu_moe=max(settings.n_cpu_moe, model.n_trunk_layers))
        in_host, used = model.host_experts(settings), self._memory(settings)[cards[0].name].total()
        size = min(cards[0].room - used, in_host) // 2**20 * 2**20
        if size <= in_host * model.routed_share:  # too small for the experts of one token
            return None
        cached = self._fitting(replace(settings, expert_cache=size))
        return cached and self._with_faster_host(cached)

    def _with_wanted_context(self) -> Settings | None:
        limits, usual = self.limits, replace(self.limits.usual, n_ctx=self.limits.wanted_ctx)
        depths = range(usual.n_max - 1, limits.min_n_max - 1, -1) if limits.min_n_max else ()
        heads = [usual, *(replace(usual, n_max=depth) for depth in depths)]
        heads += [replace(usual, has_head=False)] * limits.may_drop_head
        return next(filter(None, map(self._placed, self._at_each_ubatch(heads))), None)

    def _with_less_context(self) -> Settings | None:
        """Since the wanted context is out of reach, nothing else is given up for it."""
        smallest = replace(self.limits.usual, n_ctx=self.limits.min_ctx)
        return self._longest(smallest, self.limits.wanted_ctx, self._placed)

    def _with_layers_on_host(self) -> Settings | None:
        if self.limits.shares or not self.machine.cards:
            return None
        smallest = replace(self.limits.usual, n_ctx=self.limits.min_ctx)
        smallest = replace(smallest, n_cpu_moe=self._n_expert_layers)
        moved = (self._fewest(s, "n_cpu_layers") for s in self._at_each_ubatch([smallest]))
        return next(filter(None, moved), None)

    def _with_larger_ubatch(self, settings: Settings) -> Settings:
        has_host_experts = bool(self.machine.cards and self.model.host_experts(settings))
        sizes = _larger_ubatches(self.limits, self.machine.cards, settings.n_ctx, has_host_experts)
        larger = (self._placed(replace(settings, n_ubatch=size)) for size in sizes)
        return next(filter(None, larger), settings)

    def _with_best_use_of_experts(self, settings: Settings) -> Settings:
        """Whole layers of experts on the cards, or a cache of the experts of all layers."""
        in_layers, speeds = self._with_faster_host(settings), self.machine.speeds
        if not (speeds and speeds.uploaded and (cached := self.with_expert_cache(settings))):
            return in_layers
        seconds = [round_seconds(self.model, each, speeds) for each in (in_layers, cached)]
        return cached if seconds[0] > MIN_GAIN * seconds[1] else in_layers

    def _with_faster_host(self, settings: Settings) -> Settings:
        """Repacks the host's experts, and reads its weights in, where that helps and fits."""
        limits, cards, speeds = self.limits, self.machine.cards, self.machine.speeds
        has_host_experts = bool(cards and self.model.host_experts(settings))
        computes = _runs_layers_on_cpu(settings, cards) or (
            has_host_experts and not settings.expert_cache
        )
        gains = speeds and speeds.computed_repacked > MIN_GAIN * speeds.computed
        if limits.may_repack and computes and gains:
            settings = self._fitting(replace(settings, repacks=True)) or settings
        pins = limits.may_pin and has_host_experts and cards[0].can_pin
        if pins or (limits.may_use_huge_pages and computes):
            settings = self._fitting(replace(settings, reads_in=True)) or settings
        return settings

    def _at_each_ubatch(self, settings: Sequence[Settings]) -> Iterator[Settings]:
        sizes = self.limits.usual.n_ubatch, *self.limits.smaller_ubatches
        return (replace(each, n_ubatch=size) for each in settings for size in sizes)

    def _longest(
        self, settings: Settings, most: int, fitted: Callable[[Settings], Settings | None]
    ) -> Settings | None:
        """With the most context that fits, from that of `settings`."""
        least = settings.n_ctx
        sizes = [least, *range(least - least % _CONTEXT_STEP, most, _CONTEXT_STEP)[1:], most]
        n_fit = bisect_left(sizes, True, key=lambda n: not fitted(replace(settings, n_ctx=n)))
        return fitted(replace(settings, n_ctx=sizes[n_fit - 1])) if n_fit else None

    def _placed(self, settings: Settings) -> Settings | None:
        """With the fewest layers of experts in host memory that let it fit."""
        if not self._n_expert_layers:
            return self._fitting(settings)
        return self._fewest(settings, "n_cpu_moe")

    def _fewest(
        self, settings: Settings, what: Literal["n_cpu_moe", "n_cpu_layers"]
    ) -> Settings | None:
        def moving(count: int) -> Settings:
            return replace(settings, **{what: count})  # type: ignore[arg-type]

        counts = range(self._n_expert_layers if what == "n_cpu_moe" else len(self.model.layers))
        fewest = bisect_left(
            counts, True, key=lambda n: self.machine.fits_cards(self._memory(moving(n)))
        )
        return self._fitting(moving(fewest))

    @property
    def _n_expert_layers(self) -> int:
        """Up to the last layer whose experts the plan may move."""
        if self.limits.shares or not self.machine.cards:
            return 0
        return max((i + 1 for i, layer in enumerate(self.model.layers) if layer.experts), default=0)

    def _fitting(self, settings: Settings) -> Settings | None:
        memory = self._memory(settings)
        spare = self.machine.host_spare(memory)
        if takes_host_for_speed(settings, self.limits):
            fits = spare >= HOST_SPARE and self.machine.fits_cards(memory)
            return settings if fits else None
        spare += memory[HOST]["weights"] * (self.host == "pages")
        fits_host = self.host == "is ignored" or spare >= 0
        return settings if fits_host and self.machine.fits_cards(memory) else None

    def _memory(self, settings: Settings) -> Memory:
        return estimate(self.model, settings, self.machine.cards, self.limits.shares).memory
