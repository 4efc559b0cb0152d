"""The memory that a model may take, and whether it fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyllmtp.plan.sizes import HOST, Memory


class Card(NamedTuple):
    name: str
    room: int  # bytes
    # Of an integrated GPU's room, what the firmware set aside for it. The rest is the host's too.
    set_aside: int | None = None
    can_pin: bool = False  # whether it can upload from pinned host memory

    @property
    def is_integrated(self) -> bool:
        return self.set_aside is not None


class Speeds(NamedTuple):
    """Bytes of the file's experts in a second."""

    computed: float  # by the CPU, from RAM
    computed_repacked: float
    uploaded: float = 0  # to the only card, if it may have an expert cache
    uploaded_pinned: float = 0


@dataclass(frozen=True)
class Machine:
    cards: Sequence[Card]
    host_room: int
    maps_weights: bool  # whether the system can drop the host's weights, and read them again
    speeds: Speeds | None = None

    def shared_needs(self, memory: Memory) -> int:
        """What integrated GPUs take from the host's memory."""
        return sum(
            max(0, memory[card.name].total() - card.set_aside)
            for card in self.cards
            if card.set_aside is not None
        )

    def host_spare(self, memory: Memory) -> int:
        """With all of the host's weights in memory. It is negative if they do not fit."""
        return self.host_room - memory[HOST].total() - self.shared_needs(memory)

    def fits_cards(self, memory: Memory) -> bool:
        return all(memory[card.name].total() <= max(0, card.room) for card in self.cards)
