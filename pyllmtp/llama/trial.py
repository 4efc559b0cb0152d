"""Tries a GPU's kernels for one operation: against the CPU's result, and against ggml's time."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from pyllmtp.llama.devices import cpu
from pyllmtp.llama.graphs import Backend, Tensors
from pyllmtp.llama.native import VARIANTS, Floats
from pyllmtp.llama.trial_operations import VERIFY_WIDTHS, TrialOperation

STOCK = "stock"
OK, WRONG = "ok", "wrong result"
# Relative to the mean norm of a token's result. 8-bit activations alone give about 0.01.
_MAX_ERROR = 0.025
# A timed graph repeats the operation over this much memory, so that the card's cache holds little
# of it. On a slow device it is smaller, and takes about _GRAPH_SECONDS.
_GRAPH_BYTES, _MAX_NODES, _GRAPH_SECONDS = 160 << 20, 16, 0.02
_N_TURNS = 4  # the first ones compile and capture


class Result(NamedTuple):
    verdict: str
    has_same_bits: bool = False  # at widths 1 to 8
    # For each of the operation's timed sizes and widths. They are infinite where it cannot run.
    seconds: Sequence[Sequence[float]] = ()
    stock_seconds: Sequence[Sequence[float]] = ()  # taken in turns with those


class _Graph(NamedTuple):
    compute: Callable[[], float]
    read: Callable[[], Floats]  # the first node's result, with a row for each token


class _Workload:
    """An operation's stored tensors on a device, for a graph of `n_nodes`."""

    def __init__(self, backend: Backend, operation: TrialOperation, n_nodes: int = 1) -> None:
        self.operation, self.n_nodes, self._tensors = operation, n_nodes, Tensors(backend)
        n_copies = 1 if operation.shares_stored else n_nodes
        self._stored = [operation.stored(self._tensors) for _ in range(n_copies)]
        self._tensors.allocate()

    def can_run(self, variant: str, width: int) -> bool:
        tensors = Tensors(self._tensors.backend)
        return tensors.set_variant(self.operation.node(tensors, self._stored[0], width, 0), variant)

    def graph(self, variant: str, width: int) -> _Graph:
        tensors, nodes = Tensors(self._tensors.backend), []
        for i in range(self.n_nodes):
            nodes.append(
                self.operation.node(tensors, self._stored[i % len(self._stored)], width, i)
            )
            tensors.set_variant(nodes[-1], variant)
        tensors.allocate()
        return _Graph(tensors.graph(nodes), lambda: tensors.read(nodes[0]).reshape(width, -1))

    def result(self, variant: str, width: int) -> Floats:
        graph = self.graph(variant, width)
        graph.compute()
        return graph.read()


class Trial:
    def __init__(self, backend: Backend, operation: TrialOperation) -> None:
        self._backend, self._operation = backend, operation
        self._small = _Workload(backend, operation.small())

    def variants(self) -> list[str]:
        """Those that the device has for this operation, with STOCK first."""
        return [variant for variant in VARIANTS if self._small.can_run(variant, 1)]

    def run(self, variant: str) -> Result:
        widths = [w for w in self._operation.widths if self._small.can_run(variant, w)]
        results = {width: self._small.result(variant, width) for width in widths}
        if not all(_agrees(got, self._expected) for got in results.values()):
            return Result(WRONG)
        has_same_bits = results.keys() >= {*VERIFY_WIDTHS} and all(
            np.array_equal(results[width], results[VERIFY_WIDTHS[-1]][:width])
            for width in VERIFY_WIDTHS
        )

        seconds, stock_seconds = [], []
        for workload, scale in self._timed:
            times = dict.fromkeys(self._operation.widths, (inf, inf))
            for width in widths:
                graphs = [workload.graph(name, width) for name in dict.fromkeys([variant, STOCK])]
                turns = [[graph.compute() for graph in graphs] for _ in range(_N_TURNS)]
                if not _agrees(graphs[0].read(), graphs[-1].read()):
                    return Result(WRONG)
                best = np.min(turns, axis=0) * scale
                times[width] = best.item(0), best.item(-1)
            seconds.append([own for own, _ in times.values()])
            stock_seconds.append([stock for _, stock in times.values()])
        return Result(OK, has_same_bits, seconds, stock_seconds)

    @cached_property
    def _expected(self) -> Floats:
        on_cpu = _Workload(Backend(cpu()), self._small.operation)
        return on_cpu.result(STOCK, self._operation.widths[-1])

    @cached_property
    def _timed(self) -> list[tuple[_Workload, float]]:
        """Each comes with the factor from its graph's time to that of the whole operation."""
        probe = self._small.graph(STOCK, 4)
        speed = self._small.operation.n_bytes / min(probe.compute() for _ in range(_N_TURNS))
        n_bytes, workloads = min(_GRAPH_BYTES, speed * _GRAPH_SECONDS), []
        for whole in self._operation.timed():
            part = whole.shrunk(n_bytes / whole.n_bytes)
            n_nodes = int(n_bytes / part.n_bytes * (_MAX_NODES if part.shares_stored else 1))
            workload = _Workload(self._backend, part, min(max(n_nodes, 1), _MAX_NODES))
            workloads.append((workload, whole.n_bytes / part.n_bytes / workload.n_nodes))
        return workloads


def _agrees(got: Floats, expected: Floats) -> bool:
    """`expected` may have more tokens. It is false for NaN too."""
    errors = np.linalg.norm(got - expected[: len(got)], axis=1)
    return bool((errors <= _MAX_ERROR * np.linalg.norm(expected, axis=1).mean()).all())
