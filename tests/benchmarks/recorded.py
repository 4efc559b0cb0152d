"""Judges a figure by the one that was recorded, so that only a regression fails.

A figure may be worse than the one recorded for this kind of CPU by a tolerance, since the machines
drift. On another kind it must meet its target, or be that close to the worst one recorded.
"""

import os
import re
import tomllib
from pathlib import Path

from pyllmtp.system.sysfs import system_value
from tests.benchmarks.harness import KERNELS

RECORDED = tomllib.loads(Path(__file__).with_name("recorded.toml").read_text("utf-8"))
FAMILY = re.findall(r"cpu family\s*: (\d+)", system_value(Path("/proc/cpuinfo")))
MACHINE = f"family-{FAMILY[0] if FAMILY else 'unknown'}-{KERNELS}"


def limit(figures, machine, target, is_speed, tolerance):
    """The worst figure that passes. `figures` are those recorded, by machine."""
    worst, slack = (min, 1 / tolerance) if is_speed else (max, tolerance)
    if machine in figures:
        return figures[machine] * slack
    return worst([target, *(figure * slack for figure in figures.values())])


def judge(benchmark, figure, *, at_least=None, at_most=None, part="", tolerance=1.2, name=""):
    """`part` tells apart the figures of one benchmark. Several can share a record by its `name`."""
    test = os.environ["PYTEST_CURRENT_TEST"].split("::")[-1].removesuffix(" (call)")
    name, is_speed = f"{name or test} {part}".strip(), at_least is not None
    target = at_least if is_speed else at_most
    figures = {machine: table[name] for machine, table in RECORDED.items() if name in table}
    worst, sign = limit(figures, MACHINE, target, is_speed, tolerance), 1 if is_speed else -1
    outcome = "met" if sign * figure >= sign * target else "missed"
    benchmark.extra_info[f"target {part}".strip()] = f"{target}, {outcome}"
    benchmark.extra_info[f"for recorded.toml {part}".strip()] = (
        f'[{MACHINE}] "{name}" = {figure:.2f}'
    )
    assert sign * figure >= sign * worst, (
        f"{name} has regressed: {figure:.2f} is beyond {worst:.2f}"
    )
