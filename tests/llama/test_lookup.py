import random

import pytest

from pyllmtp.llama.lookup import NO_MATCH, Lookup
from tests.conftest import load


def index(*parts, **options):
    lookup = Lookup(**options)
    for part in parts:
        lookup.follow(list(part))
    return lookup


def test_the_longest_suffix_wins_over_the_latest():
    match = index(b"the quick brown fox, a lazy brown dog, the quick brown ").find(3)
    assert match == (list(b"fox"), [16, 17, 18])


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
    lookup.follow([100, 101, 102])
    assert lookup.find(2) == NO_MATCH
    lookup.follow([8800, 8801, 8802])
    assert lookup.find(2) == ([8803, 8804], [3, 4])


def copying(*edited):
    """An index of tokens 100 to 499, whose sequence has copied up to 300 and then gone on so."""
    lookup = index(range(100, 500), range(100, 290))
    for token in [*range(290, 300), *edited]:
        lookup.find(1)
        lookup.follow([token])
    return lookup


@pytest.mark.parametrize(
    ("edit", "resumes_at"),
    [([7], 301), ([7, 8], 302), ([7, 8, 9, 301], 302), ([320], 321), ([*range(1, 40), 299], 300)],
    ids=["a word", "two tokens", "a longer word", "a deletion", "an inserted line"],
)
def test_a_copy_resumes_at_once_after_an_edit(edit, resumes_at):
    continuation, evidence = copying(*edit).find(64)
    assert continuation == list(range(resumes_at, resumes_at + 64))
    assert evidence[0] <= 4 and evidence[5] == 64


def test_a_copy_that_broke_off_long_ago_is_forgotten():
    assert copying(*range(1000, 1200), 299).find(8) == NO_MATCH


def test_a_copy_keeps_to_its_place_through_repeated_text():
    repeated = range(600, 680)
    lookup = index(range(1, 30), repeated, [41], repeated, [42], range(1, 30))
    lookup.find(1)
    lookup.follow(list(repeated))
    assert lookup.find(1).continuation == [41]


def test_a_model_with_no_head_drafts_from_its_earlier_output():
    with load("headless", adaptive=False) as engine:
        first, again = (engine.generate("Hello", max_tokens=60, temperature=0) for _ in range(2))
    assert first.stats.drafted == 0
    assert again.stats.accepted > 40
