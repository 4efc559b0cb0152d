"""What experts in host memory add to a round, with the expert cache and without it.

The two constants come from the routing of a real model, which `routing_bench.py` measures.
"""

from pyllmtp.plan.machine import Speeds
from pyllmtp.plan.sizes import ModelSizes, Settings

VERIFY_TOKENS = 3  # each draft token brings experts of its own, so drafts stay short
SHARING = 0.84  # the experts that such a verify reads, over what random routing would give
MISSES = 0.77  # of a cache that holds one pass's experts, over what random routing would give


def round_seconds(model: ModelSizes, settings: Settings, speeds: Speeds) -> float:
    if not (in_host := model.host_experts(settings)):
        return 0.0
    read = read_share(model.routed_share, settings.has_head)
    if not settings.expert_cache:
        return in_host * read / (speeds.computed_repacked if settings.repacks else speeds.computed)
    link = speeds.uploaded_pinned if settings.reads_in else speeds.uploaded
    return in_host * read * miss_rate(settings.expert_cache / in_host, read) / link


def read_share(routed_share: float, drafts: bool) -> float:
    """Of all experts, those that one pass reads."""
    by_chance = 1 - (1 - routed_share) ** VERIFY_TOKENS
    return max(routed_share, SHARING * by_chance) if drafts else routed_share


def miss_rate(cached_share: float, read_share: float) -> float:
    """Random routing would miss all that is not cached. Real routing does better as more is."""
    if cached_share <= read_share:  # each pass evicts the experts of the last one
        return 1.0
    return MISSES * (1 - cached_share) ** 2 / (1 - read_share)
