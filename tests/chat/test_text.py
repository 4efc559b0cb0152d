import random
from itertools import pairwise

import pytest

from pyllmtp.chat.text import TextWriter


class Pieces(list):
    def piece(self, token, special):
        return self[token]

    def ends_turn(self, token):
        return False


@pytest.mark.parametrize("seed", range(4))
def test_any_split_streams_the_same_text(seed):
    rng = random.Random(seed)
    for _ in range(500):
        text = "".join(rng.choices("ab é你🦙", k=20))
        stop = "".join(rng.choices("ab é你🦙", k=rng.randint(1, 3)))
        data = text.encode()
        cuts = [0, *sorted(rng.sample(range(1, len(data)), 15)), len(data)]
        pieces = Pieces(data[a:b] for a, b in pairwise(cuts))
        writer, streamed = TextWriter(pieces, [stop]), ""
        for token in range(len(pieces)):
            if writer.write(token):
                break
            streamed += writer.release(last=False).text if rng.random() < 0.5 else ""
        assert streamed + writer.release(last=True).text == text.split(stop)[0]


def test_the_earliest_stop_wins_and_other_text_is_not_held():
    writer = TextWriter(Pieces([b"one <", b"b> two <a> <c>"]), ["<c>", "<a>"])
    assert (writer.write(0), writer.release(last=False).text) == (False, "one ")
    assert (writer.write(1), writer.release(last=True).text) == (True, "<b> two ")


def test_bytes_that_are_not_text_are_marked():
    writer = TextWriter(Pieces([b"\xffa", "你".encode()[:2]]), [])
    writer.write(0), writer.write(1)
    assert (writer.release(last=False).text, writer.release(last=True).text) == (
        "\ufffda",
        "\ufffd",
    )
