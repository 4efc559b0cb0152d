"""How fast this machine reads memory just now, which bounds a decode."""

import functools
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np


def bytes_a_second(threads, arrays=(), n_reads=1):
    """A plain read of these arrays, or else of huge pages, which is the quickest that there is."""
    arrays = arrays or [_huge_pages()]
    parts = [np.array_split(array, threads) for array in arrays]

    def seconds():
        started = perf_counter()
        list(pool.map(lambda mine: [part.max() for part in mine], zip(*parts, strict=True)))
        return perf_counter() - started

    with ThreadPoolExecutor(threads) as pool:
        return sum(array.nbytes for array in arrays) / min(seconds() for _ in range(n_reads))


@functools.cache
def _huge_pages():
    return np.ones(512 << 20, np.uint8)
