"""The plan's arithmetic, on models and machines that are only numbers."""

import random
from dataclasses import replace

import pytest

from pyllmtp.plan.choice import Limits, choose_settings, ideal_settings
from pyllmtp.plan.estimate import estimate
from pyllmtp.plan.experts import round_seconds
from pyllmtp.plan.machine import Card, Machine, Speeds
from pyllmtp.plan.sizes import HOST, Growth, Layer, ModelSizes, Settings

MIB = 2**20
SLOW_LINK, FAST_LINK = Speeds(60e9, 60e9, 5e9, 7e9), Speeds(30e9, 30e9, 20e9, 50e9)
OPEN = Limits(
    Settings(262_144, 512, 4, has_head=True),
    wanted_ctx=65_536,
    min_ctx=4096,
    smaller_ubatches=(256, 128),
    larger_ubatches=(4096, 2048, 1024),
    min_n_max=1,
    may_drop_head=True,
    may_cache=True,
    may_pin=True,
)


def model_of(n_layers=40, weights=20, experts=430, per_token=2048, state=2):
    """Sizes in MiB. The defaults are about those of 35B-A3B in 4 bits."""
    attending = Layer(weights * MIB, experts * MIB, cache=Growth(per_token=per_token))
    recurrent = attending._replace(cache=Growth(state * MIB), snapshot=state * MIB)
    trunk = [attending if i % 4 == 3 else recurrent for i in range(n_layers)]
    layers = [*trunk, Layer(weights * MIB, experts * MIB, is_head=True), Layer(400 * MIB)]
    compute = Growth(0, 0, 0.15 * MIB, 2)
    return ModelSizes(layers, 400 * MIB, compute, Growth(130 * MIB), Growth(), compute, 1 / 32)


def machine_of(*cards, host=30_000, speeds=SLOW_LINK):
    cards = [Card(f"GPU{i}", size * MIB, can_pin=True) for i, size in enumerate(cards)]
    return Machine(cards, host * MIB, True, speeds if len(cards) == 1 else None)


def random_case(rng):
    experts = rng.choice([0, rng.randint(50, 900)])
    model = model_of(
        rng.randint(4, 32), rng.randint(10, 400), experts, rng.randint(256, 8192), rng.randint(0, 4)
    )
    size = sum(layer.weights + layer.experts for layer in model.layers) // MIB + 3000
    n_cards = rng.choice([0, 1, 1, 1, 2, 3])
    rooms = [int(size * rng.uniform(0.05, 1.5) / n_cards) for _ in range(n_cards)]
    machine = machine_of(
        *rooms, host=int(size * rng.uniform(0.1, 3)), speeds=rng.choice([SLOW_LINK, FAST_LINK])
    )
    if n_cards == 1 and rng.random() < 0.3:
        card = machine.cards[0]._replace(
            set_aside=rng.choice([0, rooms[0] * MIB // 2]), can_pin=False
        )
        machine = replace(machine, cards=[card], maps_weights=False, speeds=None)
    limits = replace(OPEN, may_cache=bool(machine.speeds))
    if rng.random() < 0.3:
        n_ctx = rng.choice([1000, 32_768, 163_840])
        usual = replace(limits.usual, n_ctx=n_ctx)
        limits = replace(
            limits,
            usual=usual,
            wanted_ctx=n_ctx,
            min_ctx=n_ctx,
            min_n_max=None,
            may_drop_head=False,
        )
    if rng.random() < 0.2:
        limits = replace(limits, smaller_ubatches=(), larger_ubatches=())
    if n_cards and rng.random() < 0.25:  # as with cpu_moe
        layers = [x._replace(experts=0, host_experts=x.experts) for x in model.layers]
        model, limits = replace(model, layers=layers), replace(limits, shares=rooms)
    return model, machine, limits


def fit(model, machine, limits, settings):
    """2 if it fits, 1 if the host's weights must page, and 0 if it does not."""
    memory = estimate(model, settings, machine.cards, limits.shares).memory
    on_cards = [memory[card.name].total() for card in machine.cards]
    if any(size > card.room for size, card in zip(on_cards, machine.cards, strict=True)):
        return 0
    on_host = memory[HOST].total()
    if machine.cards and machine.cards[0].is_integrated:
        on_host += max(0, on_cards[0] - machine.cards[0].set_aside)
    can_page = machine.maps_weights and not settings.reads_in
    resident = on_host - memory[HOST]["weights"] * can_page
    return (resident <= machine.host_room) + (on_host <= machine.host_room)


def quality(model, machine, limits):
    """In the order in which memory is spent. The expert cache has to win by a tenth."""
    s = choose_settings(model, machine, limits)
    if not (fits := fit(model, machine, limits, s)):
        return (0,)
    in_host = model.host_experts(s) if machine.cards else 0
    seconds = round_seconds(model, s, machine.speeds or SLOW_LINK) if in_host else 0
    is_integrated = any(card.is_integrated for card in machine.cards)
    if s.n_cpu_layers:
        return fits, 0, s.n_ubatch, -s.n_cpu_layers
    return (
        *(fits, 1, min(s.n_ctx, limits.wanted_ctx), s.has_head, s.n_max),
        min(s.n_ubatch, 512),
        not in_host and not is_integrated,
        s.n_ubatch,
        -seconds * (1.1 if s.expert_cache else 1),
        s.reads_in,
        s.n_ctx,
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_fits_if_any_can_and_keeps_what_the_user_fixed(seed):
    rng, n_fitting = random.Random(seed), 0
    for _ in range(30):
        model, _, limits = case = random_case(rng)
        settings = choose_settings(*case)
        assert limits.min_ctx <= settings.n_ctx <= limits.usual.n_ctx
        assert settings.n_ubatch in (512, *limits.smaller_ubatches, *limits.larger_ubatches)
        assert limits.may_drop_head or (settings.has_head, settings.n_max) == (True, 4)
        assert not limits.shares or settings.n_cpu_moe == settings.n_cpu_layers == 0

        smallest = replace(limits.usual, n_ctx=limits.min_ctx)
        moves = range(1 if limits.shares else len(model.layers))
        others = [replace(smallest, n_cpu_moe=n) for n in moves]
        others += [replace(smallest, n_cpu_moe=moves[-1], n_cpu_layers=n) for n in moves]
        assert fit(*case, settings) >= max(fit(*case, other) for other in others)
        n_fitting += fit(*case, settings) == 2
    assert n_fitting > 10


@pytest.mark.parametrize("seed", range(8))
def test_more_memory_never_gives_a_worse_plan(seed):
    rng, n_better = random.Random(seed), 0
    for _ in range(12):
        model, machine, limits = random_case(rng)
        qualities = []
        for _ in range(6):
            qualities.append(quality(model, machine, limits))
            more = [rng.choice([0, 30, 300, 3000]) * MIB for _ in range(4)]
            cards = [card._replace(room=card.room + more.pop()) for card in machine.cards]
            machine = replace(machine, cards=cards, host_room=machine.host_room + more.pop())
        assert qualities == sorted(qualities)
        n_better += qualities[-1] > qualities[0]
    assert n_better >= 3


def test_with_memory_to_spare_the_choice_is_the_ideal_one():
    for card in Card("GPU0", 2**40), Card("GPU0", 2**40, set_aside=0):
        chosen = choose_settings(model_of(), Machine([card], 2**41, False), OPEN)
        assert chosen == ideal_settings(OPEN, [card])
        assert chosen == replace(OPEN.usual, n_ubatch=2048 if card.is_integrated else 512)


def test_what_is_given_up_as_a_card_shrinks():
    dense, steps = model_of(weights=300, experts=0), []
    for room in range(19_000, 9000, -20):
        s = choose_settings(dense, machine_of(room), OPEN)
        context = "long" if s.n_ctx >= 65_536 else "short"
        steps.append((context, s.has_head and s.n_max, s.n_ubatch, bool(s.n_cpu_layers)))
    steps = list(dict.fromkeys(steps))
    assert steps[:3] == [("long", 4, size, False) for size in (512, 256, 128)]
    assert [depth for _, depth, *_ in steps[:-2]] == sorted(
        (d for _, d, *_ in steps[:-2]), reverse=True
    )
    assert {depth for _, depth, *_ in steps} == {4, 3, 2, 1, False}
    assert steps[-2:] == [("short", 4, 512, False), ("short", 4, 512, True)]


def test_the_link_decides_between_whole_layers_and_the_cache():
    slow, fast = (
        choose_settings(model_of(), machine_of(9000, speeds=s), OPEN)
        for s in (SLOW_LINK, FAST_LINK)
    )
    assert slow.n_cpu_moe < 35 and not slow.expert_cache
    assert fast.n_cpu_moe == 40 and fast.expert_cache > 3000 * MIB
    assert (slow.n_ctx, slow.n_ubatch) == (fast.n_ctx, fast.n_ubatch) == (65_536, 4096)


@pytest.mark.parametrize(("host", "is_pinned"), [(22_000, True), (17_500, False), (9000, False)])
def test_experts_are_pinned_only_if_the_host_has_room_to_spare(host, is_pinned):
    settings = choose_settings(model_of(), machine_of(7000, host=host), OPEN)
    assert (settings.n_ctx, settings.reads_in) == (65_536, is_pinned)


@pytest.mark.parametrize(
    ("cards", "host", "gain", "expected"),
    [
        ([7000], 40_000, 2.0, (True, True)),
        ([7000], 40_000, 1.05, (False, True)),
        ([7000], 28_000, 2.0, (False, True)),
        ([30_000], 60_000, 2.0, (False, False)),
        ([], 45_000, 2.0, (True, True)),
        ([], 22_000, 2.0, (False, False)),
    ],
)
def test_the_hosts_experts_are_repacked_and_read_in_where_that_gains_and_fits(
    cards, host, gain, expected
):
    layers = [layer._replace(repacked=layer.experts) for layer in model_of().layers]
    model, limits = (
        replace(model_of(), layers=layers),
        replace(OPEN, may_repack=True, may_use_huge_pages=True),
    )
    machine = replace(machine_of(*cards, host=host), speeds=Speeds(20e9, gain * 20e9))
    settings = choose_settings(model, machine, limits)
    assert (settings.repacks, settings.reads_in) == expected
    assert machine.host_spare(estimate(model, settings, machine.cards).memory) >= 2048 * MIB * any(
        expected
    )


def test_growth_passes_through_its_measurements():
    growth = Growth(5000, 3, 70, 2)
    points = [Settings(n_ctx, n_ubatch, 0, False) for n_ctx in (100, 900) for n_ubatch in (8, 32)]
    assert Growth.through({(s.n_ctx, s.n_ubatch): growth.at(s) for s in points}) == pytest.approx(
        growth
    )
