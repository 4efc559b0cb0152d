import pytest

from pyllmtp.system.memory import host_memory, set_aside_for_gpu

GIB = 2**30
GROUP, OLD_GROUP = "sys/fs/cgroup/jobs/", "sys/fs/cgroup/memory/jobs/"
NESTED = {"proc/self/cgroup": "0::/jobs/one", GROUP + "one/memory.max": "max"}
USED = {
    GROUP + "memory.current": 3 * GIB,
    GROUP + "memory.stat": f"anon 5\nactive_file {GIB}\ninactive_file {GIB}",
}
OLD = {
    "proc/self/cgroup": "5:memory:/jobs\n0::/",
    OLD_GROUP + "memory.limit_in_bytes": 4 * GIB,
    OLD_GROUP + "memory.usage_in_bytes": 3 * GIB,
    OLD_GROUP + "memory.stat": f"total_inactive_file {GIB}",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "free_gib"),
    [
        ({}, 6),
        (NESTED | USED, 6),
        (NESTED | USED | {GROUP + "memory.max": 4 * GIB}, 3),
        (NESTED | USED | {GROUP + "memory.max": 4 * GIB, GROUP + "memory.high": 2 * GIB}, 1),
        (NESTED | USED | {GROUP + "memory.max": 64 * GIB}, 6),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": GIB}, 1),  # in a container
        (OLD, 2),
    ],
)
def test_a_cgroups_limit_bounds_the_free_memory(tmp_path, free_memory, files, free_gib):
    free_memory(6 * GIB)
    assert host_memory(write(tmp_path, files))[0] == free_gib * GIB


def test_what_the_firmware_set_aside(tmp_path):
    total, folder = host_memory(tmp_path)[1], "sys/bus/pci/devices/0000:c5:00.0/"
    assert set_aside_for_gpu("0000:c5:00.0", total - GIB, tmp_path) == 0
    assert set_aside_for_gpu("", total + GIB, tmp_path) == GIB
    write(tmp_path, {folder + "mem_info_vram_total": 96 * GIB, folder + "mem_info_vram_used": GIB})
    assert set_aside_for_gpu("0000:c5:00.0", 110 * GIB, tmp_path) == 95 * GIB
