import os

import pytest

from pyllmtp.llama.cores import usable_cores

SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
# Six performance cores with two threads each, then eight efficiency cores.
LAPTOP = {SIBLINGS.format(i): f"{i & ~1}-{i | 1}" if i < 12 else str(i) for i in range(20)}
HYBRID = {"sys/devices/cpu_core/cpus": "0-11"}
NESTED = {"proc/self/cgroup": "0::/jobs/one", "sys/fs/cgroup/jobs/one/cpu.max": "max 100000"}
OLD_CGROUP = "sys/fs/cgroup/cpu/cpu.cfs_{}_us"


@pytest.mark.parametrize(
    ("files", "affinity", "expected"),
    [
        ({}, range(20), 14),
        (HYBRID, range(20), 6),
        (HYBRID, range(4), 2),
        (HYBRID, range(12, 20), 8),
        (NESTED | {"sys/fs/cgroup/jobs/cpu.max": "350000 100000"}, range(20), 3),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, range(20), 1),
        ({OLD_CGROUP.format("quota"): "200", OLD_CGROUP.format("period"): "100"}, range(20), 2),
        ({OLD_CGROUP.format("quota"): "-1", OLD_CGROUP.format("period"): "100"}, range(20), 14),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, affinity, expected):
    for name, text in (LAPTOP | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity), raising=False)
    assert usable_cores(tmp_path) == expected
