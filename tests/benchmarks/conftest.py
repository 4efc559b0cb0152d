import pytest

_REPORTS = []


@pytest.fixture(scope="session")
def _no_kernel_trials():
    """Unlike the tests, the benchmarks run what a user's load would choose."""


@pytest.fixture(scope="session")
def _no_expert_cache_by_chance():
    """The same."""


@pytest.fixture(autouse=True)
def _huge_pages_for_the_peers(monkeypatch):
    """We ask for them. The peers do not, but get them on a system that gives them to all."""
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")


@pytest.fixture(autouse=True)
def report(request, benchmark):
    yield
    _REPORTS.append((request.node.name, benchmark.extra_info))


def pytest_terminal_summary(terminalreporter):
    for name, figures in _REPORTS:
        terminalreporter.section(name, "-")
        for key, value in figures.items():
            terminalreporter.line(f"{key}: {value}")
