from contextlib import closing

from pyllmtp.draft.vocabulary import DraftVocabulary, common_tokens
from tests.conftest import load


class MatrixRows(dict):
    common, capacity = 10, 4

    def put(self, places, tokens):
        self.update(zip(places, tokens, strict=True))


def test_new_tokens_replace_the_oldest():
    rows = MatrixRows()
    vocabulary = DraftVocabulary(rows, tolerance=0.2)
    assert vocabulary.learn([3, 50, 51, 50, 52]) == 3
    assert vocabulary.learn([51, 60, 61, 62]) == 3
    assert sorted(rows.values()) == [52, 60, 61, 62]
    assert vocabulary.learn(range(70, 90)) == 4
    assert sorted(rows.values()) == [86, 87, 88, 89]


def test_it_widens_while_the_text_escapes_it():
    vocabulary = DraftVocabulary(MatrixRows(), tolerance=0.2)
    for token in range(100, 200):
        vocabulary.follow([1, 2, 3, 4, 5, 6, 7, 8, 9, token])
    assert not vocabulary.too_narrow
    for token in range(200, 230):
        vocabulary.follow([1, token])
    assert vocabulary.too_narrow
    for _ in range(100):
        vocabulary.follow([1, 229])
    assert not vocabulary.too_narrow


def test_a_cheaper_output_matrix_gets_more_common_tokens():
    sizes = [common_tokens(248_320, share) for share in (0.4, 0.2, 0.1, 0.07, 0.01)]
    assert sizes == sorted(sizes) and (sizes[0], sizes[-1]) == (32_768, 98_304)
    assert sizes[1] < sizes[2] < sizes[3]
    assert common_tokens(1000, 0.4) == 250


def test_cache_prompt_false_clears_the_vocabulary_unless_another_request_uses_it(monkeypatch):
    with load(n_parallel=2, n_ctx=16384) as engine:
        cleared = []
        monkeypatch.setattr(DraftVocabulary, "forget", lambda self: cleared.append(self))
        engine.generate("Hello there", max_tokens=4, cache_prompt=False)
        assert len(cleared) == 1
        with closing(engine.stream("Good day", ignore_eos=True, max_tokens=8000)) as other:
            next(other)
            cleared.clear()
            engine.generate("Hello there", max_tokens=4, cache_prompt=False)
        assert not cleared
