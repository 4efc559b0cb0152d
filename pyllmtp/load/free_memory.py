"""The free memory of this machine, or of one that is only described, in the plan's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pyllmtp.llama.devices import Device, cpu
from pyllmtp.llama.placement import Placement
from pyllmtp.load.host_weights import maps_weights
from pyllmtp.options import EngineOptions
from pyllmtp.plan.machine import Card, Machine
from pyllmtp.plan.sizes import HOST
from pyllmtp.system.memory import set_aside_for_gpu

MARGIN = 1 << 30  # left free on each device, as llama-server does


class Described(NamedTuple):
    """Free bytes to assume, in place of this machine's."""

    cards: Sequence[int] = ()
    host: int | None = None


def free_memory(options: EngineOptions, placement: Placement, described: Described) -> Machine:
    cards = [Card(f"GPU{i}", size, can_pin=True) for i, size in enumerate(described.cards)]
    host = described.host or cpu().memory()[0]
    return Machine(
        cards or [*map(card_of, placement.devices)], host, maps_weights(options, placement)
    )


def margins(machine: Machine, options: EngineOptions) -> dict[str, int]:
    """The bytes to leave free on each device. The last given value also holds for later devices."""
    given = options["fit_target"]
    sizes = [mib << 20 for mib in given] if isinstance(given, Sequence) else [MARGIN]
    names = [card.name for card in machine.cards] or [HOST]
    return {HOST: MARGIN} | {name: sizes[min(i, len(sizes) - 1)] for i, name in enumerate(names)}


def less(machine: Machine, taken: Mapping[str, int]) -> Machine:
    def reduced(card: Card) -> Card:
        set_aside = card.set_aside and max(0, card.set_aside - taken[card.name])
        return card._replace(room=card.room - taken[card.name], set_aside=set_aside)

    cards = [*map(reduced, machine.cards)]
    return replace(machine, cards=cards, host_room=machine.host_room - taken[HOST])


def card_of(device: Device) -> Card:
    free, total = device.memory()
    if not total:  # some do not report their memory, and llama.cpp then takes the host's
        free = cpu().memory()[0]
    if device.shares_host_memory:
        return Card(device.name, free, set_aside_for_gpu(device.pci_address, free))
    return Card(device.name, free, can_pin=device.can_pin)
