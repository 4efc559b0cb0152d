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
_PINNED_SPARE = 2 << 30  # the system cannot reclaim pinned memory, so other programs need room
_CACHE_GAIN = 1.1  # the price of the expert cache is less certain than that of whole layers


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
    may_pin: bool = False


def ideal_settings(limits: Limits, cards: Sequence[Card]) -> Settings:
    """What `choose_settings` gives if memory abounds and no experts are in the host's."""
    sizes = _larger_ubatches(limits, cards, limits.wanted_ctx, has_host_experts=False)
    ideal = replace(limits.usual, n_ubatch=next(sizes, limits.usual.n_ubatch))
    return replace(ideal, n_ctx=_largest_context(limits, ideal))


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
            return self._with_layers_on_host()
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
        return cached and self._pinned_if_room(cached)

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
        in_layers, speeds = self._pinned_if_room(settings), self.machine.speeds
        if not (speeds and (cached := self.with_expert_cache(settings))):
            return in_layers
        seconds = [round_seconds(self.model, each, speeds) for each in (in_layers, cached)]
        return cached if seconds[0] > _CACHE_GAIN * seconds[1] else in_layers

    def _pinned_if_room(self, settings: Settings) -> Settings:
        cards = self.machine.cards
        uploads = cards and cards[0].can_pin and self.model.host_experts(settings)
        has_room = self.machine.host_spare(self._memory(settings)) >= _PINNED_SPARE
        return (
            replace(settings, pins_experts=True)
            if self.limits.may_pin and uploads and has_room
            else settings
        )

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
        spare = self.machine.host_spare(memory) + memory[HOST]["weights"] * (self.host == "pages")
        fits_host = self.host == "is ignored" or spare >= 0
        return settings if fits_host and self.machine.fits_cards(memory) else None

    def _memory(self, settings: Settings) -> Memory:
        return estimate(self.model, settings, self.machine.cards, self.limits.shares).memory
