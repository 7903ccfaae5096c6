"""Times rivals in turns within one run, so that a noisy machine slows them all alike."""

from __future__ import annotations

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import NamedTuple

Call = Callable[[], object]

ROUNDS = 21
TURN_SECONDS = 0.02


class Row(NamedTuple):
    """One line of the report. Its ratio is `rival / ours`, so above 1 is a win."""

    workload: str
    ours: float
    rival_name: str
    rival: float
    unit: str = "µs"

    @property
    def ratio(self) -> float:
        return self.rival / self.ours

    def line(self) -> str:
        ours, rival = (
            f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"
            for value in (self.ours, self.rival)
        )
        return f"| {self.workload} | {ours} | {self.rival_name} | {rival} | {self.ratio:.3g}x |"


def keep_freed_memory(however_large: bool = False) -> None:
    """Stop glibc returning large blocks to the system.

    Left alone it sometimes does, and then a rival's batch takes ten times as long in page
    faults. Rivals are measured at their best.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)  # the most that it allows
        if however_large:
            mallopt(mmap_max, 0)


def median_microseconds(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    counts = {name: _calls_per_turn(call) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(seconds(call, counts[name]) / counts[name])
    return {name: 1e6 * statistics.median(values) for name, values in times.items()}


def race(workload: str, ours: Call, rivals: Mapping[str, Call]) -> list[Row]:
    """A row for each rival, fastest first."""
    times = median_microseconds({"": ours, **rivals})
    ranked = sorted(rivals, key=times.__getitem__)
    return [Row(workload, times[""], name, times[name]) for name in ranked]


def seconds(call: Call, count: int) -> float:
    started = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return time.perf_counter() - started


def _calls_per_turn(call: Call) -> int:
    call()
    count = 1
    while seconds(call, count) < TURN_SECONDS:
        count *= 2
    return count
