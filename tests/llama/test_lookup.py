import random

from pyllmtp.llama.lookup import NO_MATCH, Lookup
from tests.conftest import load


def index(*parts, **options):
    lookup = Lookup(**options)
    for part in parts:
        lookup.extend(list(part))
    return lookup


def test_the_longest_suffix_wins_over_the_latest():
    match = index(b"the quick brown fox, a lazy brown dog, the quick brown ").find(3)
    assert match == (len("the quick brown "), list(b"fox"))


def test_the_latest_of_equal_suffixes_wins():
    assert index(b"1ab=x 2ab=y 3ab=").find(1).continuation == list(b"y")


def test_new_text_has_no_match():
    assert index(range(1, 5000)).find(8) == index().find(8) == NO_MATCH


def test_a_loop_goes_round_again():
    assert index(b"-abcabc").find(7).continuation == list(b"abcabca")


def test_how_the_text_arrives_does_not_matter():
    text = random.Random(0).choices(range(1, 5), k=6000)
    assert index(text).find(9) == index(*([token] for token in text)).find(9) != NO_MATCH


def test_memory_is_bounded_and_recent_text_survives():
    lookup = index(range(1, 9000), capacity_bits=10)
    lookup.extend([100, 101, 102])
    assert lookup.find(2) == NO_MATCH
    lookup.extend([8800, 8801, 8802])
    assert lookup.find(2) == (3, [8803, 8804])


def test_a_model_with_no_head_drafts_from_its_earlier_output():
    with load("headless", adaptive=False) as engine:
        first, again = (engine.generate("Hello", max_tokens=60, temperature=0) for _ in range(2))
    assert first.stats.drafted == 0
    assert again.stats.accepted > 40
