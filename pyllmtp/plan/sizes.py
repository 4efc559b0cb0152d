"""The bytes that a model needs, at any settings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

HOST = "CPU"
# Bytes by device, and then by use: "weights", "cache", "compute", "other", and "head", which covers
# all the draft sources.
Memory = Mapping[str, Counter[str]]


@dataclass(frozen=True)
class Settings:
    """What a plan decides."""

    n_ctx: int
    n_ubatch: int
    n_max: int  # the recurrent state has this many snapshots, if there is a head
    has_head: bool  # or another drafter that runs a network
    n_cpu_layers: int = 0  # from the first; the output matrix counts as the last layer
    n_cpu_moe: int = 0  # layers whose experts the plan moves to the host, from the first
    expert_cache: int = 0  # bytes
    reads_in: bool = False  # the host's weights: into pinned memory beside a card, or huge pages
    repacks: bool = False  # the host's experts


class Growth(NamedTuple):
    """Bytes that grow with the context, with `n_ubatch`, and with their product."""

    fixed: float = 0
    per_token: float = 0
    per_batch_token: float = 0
    per_both: float = 0

    @classmethod
    def through(cls, sizes: Mapping[tuple[int, int], int]) -> Self:
        """From the sizes at two contexts times two values of `n_ubatch`."""
        (n_ctx, n_ubatch), (more_ctx, more_ubatch) = min(sizes), max(sizes)

        def line(batch: int) -> tuple[float, float]:
            slope = (sizes[more_ctx, batch] - sizes[n_ctx, batch]) / (more_ctx - n_ctx)
            return sizes[n_ctx, batch] - slope * n_ctx, slope

        (fixed, per_token), (more_fixed, more_per_token) = line(n_ubatch), line(more_ubatch)
        per_batch_token = (more_fixed - fixed) / (more_ubatch - n_ubatch)
        per_both = (more_per_token - per_token) / (more_ubatch - n_ubatch)
        fixed, per_token = fixed - per_batch_token * n_ubatch, per_token - per_both * n_ubatch
        # A buffer is as large as its fullest moment, which may be another one at other settings.
        # So its growth can seem to be negative, and must not be carried on.
        return cls(fixed, max(0, per_token), max(0, per_batch_token), max(0, per_both))

    def at(self, settings: Settings) -> int:
        per_token = self.per_token + self.per_both * settings.n_ubatch
        size = self.fixed + self.per_batch_token * settings.n_ubatch + per_token * settings.n_ctx
        return max(0, round(size))


class Layer(NamedTuple):
    weights: int  # those that go wherever the layer does
    experts: int = 0  # which the plan may move to the host
    host_experts: int = 0  # which the user keeps there
    cache: Growth = Growth()
    snapshot: int = 0  # one more copy of every slot's recurrent state
    is_head: bool = False
    repacked: int = 0  # a second copy of its experts, if they are on the host


@dataclass(frozen=True)
class ModelSizes:
    layers: Sequence[Layer]  # the model's, those of a head in its file, and the output matrix
    host_weights: int  # the embeddings, and what the user keeps on the host besides experts
    compute: Growth  # on each device
    drafting: Growth  # beside the output matrix, if there is a head
    other: Growth  # on the first device, such as a projector
    host: Growth  # all that the host needs wherever the layers are, but for weights
    routed_share: float = 1.0  # of a layer's experts, which one token uses

    @cached_property
    def n_trunk_layers(self) -> int:
        return sum(not layer.is_head for layer in self.layers) - 1

    def loaded_layers(self, settings: Settings) -> list[Layer]:
        """llama.cpp gives a device to the layers of a head even if it does not load them."""
        return [Layer(0) if x.is_head and not settings.has_head else x for x in self.layers]

    def host_experts(self, settings: Settings) -> int:
        """The bytes of experts in host memory, of the layers that are on a device."""
        layers = list(enumerate(self.loaded_layers(settings)))[settings.n_cpu_layers :]
        return sum(x.host_experts + x.experts * (i < settings.n_cpu_moe) for i, x in layers)

    def with_scaled_cache(self, factor: float) -> Self:
        """As with another type of KV cache."""
        layers = [
            layer._replace(cache=layer.cache._replace(per_token=factor * layer.cache.per_token))
            for layer in self.layers
        ]
        return replace(self, layers=layers)
