"""Makes a load's plan, before any weight is read.

`plan/` chooses the settings from estimates. A dry run at those settings then shows what they really
need, and the choice is made again with the estimates' errors taken from the free memory.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyllmtp.llama.context import Operation
from pyllmtp.llama.placement import Placement
from pyllmtp.load.dry_run import dry_run
from pyllmtp.load.engine_files import EngineFiles
from pyllmtp.load.expert_speeds import expert_speeds
from pyllmtp.load.free_memory import Described, card_of, free_memory, less, margins
from pyllmtp.load.host_weights import lazy_bytes, maps_weights
from pyllmtp.load.model_sizes import measure_sizes, with_uploads
from pyllmtp.load.plan_options import chosen_options, limits_of
from pyllmtp.options import EngineOptions, resolve
from pyllmtp.plan.choice import (
    HOST_SPARE,
    Limits,
    choose_settings,
    ideal_settings,
    takes_host_for_speed,
    with_expert_cache,
)
from pyllmtp.plan.estimate import estimate
from pyllmtp.plan.machine import Machine, Speeds
from pyllmtp.plan.sizes import HOST, Memory, ModelSizes, Settings

_MAX_CORRECTIONS = 8
_FREE_CORRECTIONS = 2  # later ones only take memory away, so that the choice settles
# For a card that is not here: PCIe 4.0 x8, which 8 GB cards have, and two channels of DDR4.
_ASSUMED_SPEEDS = Speeds(35e9, 35e9, uploaded=9e9, uploaded_pinned=13e9)
_NO_DEVICES = {"devices": "none", "main_gpu": 0} | dict.fromkeys(
    ["rpc", "tensor_split", "devices_draft", "mmproj_device"]
)
_Q8_0_OVER_F16 = 34 / 64
_THIS_MACHINE = Described()


@dataclass(frozen=True)
class LoadPlan:
    files: EngineFiles  # without the head, if the context needed its room
    options: EngineOptions
    chosen: dict[str, Any]  # those of the options that the plan set
    limits: Limits
    settings: Settings
    placement: Placement
    free: Machine
    memory: Memory
    mapped: int  # of the host's weights, those that the system may drop and read again
    warnings: list[str]  # of work that would leave the GPU
    operations: list[Operation]  # of a pass, if the model has devices
    n_ctx_with_q8_0: int = 0  # roughly, if the context is shorter than wanted
    with_expert_cache: Settings | None = None  # for `tune` to try

    @property
    def n_ctx(self) -> int:
        return self.settings.n_ctx

    @property
    def is_reduced(self) -> bool:
        """Whether anything was given up for lack of memory."""
        return self.settings != ideal_settings(self.limits, self.free.cards)

    @property
    def lacks_memory(self) -> bool:
        """Whether more would make the model faster, or give it the context that an agent needs."""
        ours, usual = self.settings, self.limits.usual
        return (
            ours.n_ctx < self.limits.wanted_ctx
            or ours.n_cpu_layers + ours.n_cpu_moe > usual.n_cpu_layers + usual.n_cpu_moe
            or (ours.has_head, ours.n_max) != (usual.has_head, usual.n_max)
            or self.free.host_spare(self.memory) < 0
        )

    @property
    def n_host_expert_layers(self) -> int:
        """Of the layers on a GPU."""
        file, first = self.files.model, self.settings.n_cpu_layers
        loaded = range(first, file.n_layers if self.files.head_inside else file.head_layers.start)
        names = filter(self.placement.keeps_on_host, file.expert_bytes if self.free.cards else ())
        return len({int(name.split(".")[1]) for name in names}.intersection(loaded))


def make_plan(
    files: EngineFiles, given: Mapping[str, Any], described: Described = _THIS_MACHINE
) -> LoadPlan:
    """Nothing that is `given` is changed. The plan may still not fit: see `check_fit`."""
    return _Planning(files, given, described).plan()


class _Planning:
    def __init__(self, files: EngineFiles, given: Mapping[str, Any], described: Described) -> None:
        self._files, self._given, self._described = files, given, described
        self._options = options = resolve(EngineOptions, given)
        self._placement = placement = self._placement_for({})
        self._free = free_memory(options, placement, described)
        self._drafters_cards = [card_of(d) for d in placement.all_devices[len(placement.devices) :]]
        self._limits = limits_of(files, options, given, self._free.cards)

    def plan(self) -> LoadPlan:
        """The usual case needs one dry run: all fits, and nothing is left to decide."""
        file, options = self._files.model, self._options
        is_fixed = not options["fit"] or file.only_embeds
        limits, cards = self._limits, self._free.cards
        prices_experts = (cards and any(map(self._placement.keeps_on_host, file.expert_bytes))) or (
            limits.may_repack and (not cards or limits.usual.n_cpu_layers)
        )
        if self._described.cards or (prices_experts and not is_fixed):
            return self._fitted(None)
        ideal = self._measured(ideal_settings(limits, cards))
        room = less(ideal.free, margins(ideal.free, options))
        spare = HOST_SPARE * takes_host_for_speed(ideal.settings, limits)
        fits = room.fits_cards(ideal.memory) and room.host_spare(ideal.memory) >= spare
        return ideal if fits or is_fixed else self._fitted(ideal)

    def _fitted(self, ideal: LoadPlan | None) -> LoadPlan:
        model, limits = measure_sizes(self._files, self._options, self._placement), self._limits
        model = with_uploads(model) if self._described.cards else model
        room = less(self._free, margins(self._free, self._options))
        room, errors = replace(room, speeds=self._speeds()), Counter[str]()
        if ideal:
            shares = limits.shares or [card.room or 1 for card in self._free.cards]
            errors = _errors(ideal, estimate(model, ideal.settings, room.cards, shares).memory)
        plan: LoadPlan | None = None
        for attempt in range(_MAX_CORRECTIONS):
            corrected = less(room, errors)
            settings = choose_settings(model, corrected, limits)
            expected, split = estimate(model, settings, corrected.cards, limits.shares)
            if plan and plan.chosen == self._chosen(settings, split):
                break
            plan = self._measured(settings, split, expected if self._described.cards else None)
            for name, error in _errors(plan, expected).items():
                errors[name] = error if attempt < _FREE_CORRECTIONS else max(error, errors[name])
        assert plan
        return replace(
            plan,
            n_ctx_with_q8_0=self._context_with_q8_0(plan, model, corrected),
            with_expert_cache=with_expert_cache(model, corrected, limits, plan.settings),
        )

    def _measured(
        self, settings: Settings, split: Sequence[int] = (), memory: Memory | None = None
    ) -> LoadPlan:
        """By a dry run, unless the `memory` is given."""
        chosen, files = self._chosen(settings, split), self._files
        options = resolve(EngineOptions, {**self._given, **chosen})
        if files.drafts_often and not settings.has_head:
            files = files.without_head().without_drafter()
        placement = self._placement_for(chosen)
        cards = [*self._free.cards, *self._drafters_cards]
        free = replace(self._free, cards=cards, maps_weights=maps_weights(options, placement))
        warnings, operations = list[str](), list[Operation]()
        if memory:
            mappable = memory[HOST]["weights"]
        else:
            run = dry_run(files, options, placement, settings.n_ctx)
            on_disk = lazy_bytes(files.model, options, placement)
            run.memory[HOST]["weights"] -= on_disk
            memory, mappable = run.memory, run.mappable - on_disk
            warnings, operations = run.warnings, run.operations
        mapped = mappable * free.maps_weights
        return LoadPlan(
            files,
            options,
            chosen,
            self._limits,
            settings,
            placement,
            free,
            memory,
            mapped,
            warnings,
            operations,
        )

    def _chosen(self, settings: Settings, split: Sequence[int]) -> dict[str, Any]:
        model = self._files.model
        # For an embedding model, a given n_ctx has another meaning than the default.
        context = {} if self._options["n_ctx"] or model.only_embeds else {"n_ctx": settings.n_ctx}
        return context | chosen_options(settings, self._limits, model.n_layers, split)

    def _placement_for(self, chosen: Mapping[str, Any]) -> Placement:
        here = _NO_DEVICES if self._described.cards else {}
        options = resolve(EngineOptions, {**self._given, **chosen, **here})
        return Placement.from_options(options, self._files.model.head_layers)

    def _speeds(self) -> Speeds | None:
        limits, file = self._limits, self._files.model
        if not file.expert_bytes or not (limits.may_cache or limits.may_repack):
            return None
        if self._described.cards:
            return _ASSUMED_SPEEDS
        return expert_speeds(
            self._placement.devices[0] if limits.may_cache else None, file, self._options
        )

    def _context_with_q8_0(self, plan: LoadPlan, model: ModelSizes, room: Machine) -> int:
        types = {self._options["cache_type_k"], self._options["cache_type_v"]}
        if plan.n_ctx >= self._limits.wanted_ctx or not types <= {"f16", "bf16"}:
            return 0
        return choose_settings(model.with_scaled_cache(_Q8_0_OVER_F16), room, self._limits).n_ctx


def _errors(plan: LoadPlan, expected: Memory) -> Counter[str]:
    """What each device needs beyond its estimate."""
    return Counter({name: plan.memory[name].total() - expected[name].total() for name in expected})
