"""Where each layer goes at given settings, and what each device then needs."""

from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from pyllmtp.plan.machine import Card
from pyllmtp.plan.sizes import HOST, Memory, ModelSizes, Settings


class Estimate(NamedTuple):
    memory: Memory
    layers_per_card: list[int]


def estimate(
    model: ModelSizes,
    settings: Settings,
    cards: Sequence[Card],
    shares: Sequence[float] | None = None,
) -> Estimate:
    """The cards divide the layers by `shares`, or else by their room."""
    memory = {name: Counter[str]() for name in [*(card.name for card in cards), HOST]}
    memory[HOST].update(weights=model.host_weights, other=model.host.at(settings))
    needs, n_on_host = [], settings.n_cpu_layers if cards else len(model.layers)
    for number, layer in enumerate(model.loaded_layers(settings)):
        moved = layer.experts * (number < settings.n_cpu_moe)
        memory[HOST]["weights"] += layer.host_experts + moved
        if settings.repacks and (moved or layer.host_experts or number < n_on_host):
            memory[HOST]["other"] += layer.repacked
        snapshots = layer.snapshot * settings.n_max * settings.has_head
        weights, cache = layer.weights + layer.experts - moved, layer.cache.at(settings) + snapshots
        needs.append(Counter(weights=weights, cache=cache))
    needs[-1]["head"] = model.drafting.at(settings) * settings.has_head

    compute, other = model.compute.at(settings), model.other.at(settings)
    if shares:
        counts = _by_shares(len(needs) - n_on_host, shares)
    else:
        sizes = [parts.total() for parts in needs[n_on_host:]]
        rooms = [card.room - compute - other * (i == 0) for i, card in enumerate(cards)]
        counts = _evenly_if_that_fits(sizes, rooms) or _by_room(sizes, rooms)
    places = [HOST] * n_on_host
    for number, (card, count) in enumerate(zip(cards, counts, strict=True)):
        places += [card.name] * count
        # The first card also computes with the weights that a prefill uploads.
        if count or (number == 0 and any(counts)):
            cached = settings.expert_cache * count // sum(counts)
            memory[card.name].update(cache=cached, compute=compute, other=other * (number == 0))
    for place, parts in zip(places, needs, strict=True):
        memory[place].update(parts)
    return Estimate(memory, counts)


def _by_shares(n_layers: int, shares: Sequence[float]) -> list[int]:
    """As llama.cpp does it."""
    ends = [end / sum(shares) for end in accumulate(shares)]
    counts = Counter(bisect(ends, layer / n_layers) for layer in range(n_layers))
    return [counts[card] for card in range(len(shares))]


def _evenly_if_that_fits(sizes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    if len(rooms) < 2 or min(rooms) <= 0:
        return []
    counts, left = _by_shares(len(sizes), rooms), iter(sizes)
    fits = all(sum(islice(left, n)) <= room for n, room in zip(counts, rooms, strict=True))
    return counts if fits else []


def _by_room(sizes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """Fills the cards from the last. The first gets all that are left, whether or not they fit."""
    counts, left = list[int](), list(sizes)
    for room in reversed(rooms[1:]):
        counts.insert(0, bisect(list(accumulate(reversed(left))), room))
        del left[len(left) - counts[0] :]
    return [len(left), *counts] if rooms else []
