"""Times the working tree beside a release that is built in a folder: `make bench-release`.

Each runs in a process of its own, and they take turns. A ratio above 1 is a gain.
"""

from __future__ import annotations

import importlib.util
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..timing import Call, keep_freed_memory, median_microseconds
from ..workloads import memory
from ..workloads.buffer import WORKLOADS, full_buffer
from . import scaling
from .buffer import calls

ROOT = Path(__file__).parents[2]
PROCESSES, TURNS = 3, 9  # where a buffer's pages happen to lie matters too


def _of_buffer(workload: str, call: str, alpha: float | None = None) -> Call:
    return calls(full_buffer(WORKLOADS[workload], alpha=alpha), WORKLOADS[workload])[call]


def _of_game(game: str) -> Call:
    return partial(scaling.played(game, 50_000, 60_000, compress=True).sample, 32)


def _of_memory(shape: str, adds: bool) -> Call:
    full = memory.full_memory("replaymem", memory.SHAPES[shape])
    if adds:
        return partial(full.add_episode, *memory.episode(memory.SHAPES[shape]))
    return partial(full.batch, memory.BATCH)


CALLS: dict[str, Callable[[], Call]] = {
    "Add one step: 17 float32": partial(_of_buffer, "small", "add"),
    **{f"Sample {w.title}": partial(_of_buffer, name, "sample") for name, w in WORKLOADS.items()},
    "Sample by priority, and update": partial(_of_buffer, "small", "update", 0.6),
    "Sample 32 sequences of 25": partial(_of_buffer, "small", "sequences"),
    **{f"`add_episode`, {name}": partial(_of_memory, name, True) for name in memory.SHAPES},
    **{f"`batch`, {name}": partial(_of_memory, name, False) for name in memory.SHAPES},
}
if importlib.util.find_spec("ale_py"):
    CALLS |= {f"Compressed {game}: sample 32": partial(_of_game, game) for game in scaling.GAMES}


def serve(title: str) -> None:
    """Times one turn for each line that comes in."""
    keep_freed_memory()
    call = CALLS[title]()
    for _ in sys.stdin:
        print(median_microseconds({"": call}, rounds=1)[""], flush=True)


def _start(tree: Path, title: str) -> subprocess.Popen[str]:
    script = (
        f"import replaymem, sys; assert replaymem.__path__ == [{str(tree / 'replaymem')!r}]\n"
        f"sys.path.insert(0, {str(ROOT)!r}); from {__spec__.name} import serve; serve({title!r})"
    )
    return subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _turn(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main(release: str, *wanted: str) -> None:
    print("| Workload | Now, µs | The release, µs | Ratio |\n| --- | --- | --- | --- |")
    for title in [title for title in CALLS if all(word in title for word in wanted)]:
        turns = []
        for _ in range(PROCESSES):
            with _start(ROOT, title) as ours, _start(Path(release).resolve(), title) as theirs:
                turns += [(_turn(ours), _turn(theirs)) for _ in range(TURNS + 1)][1:]
        now, before = map(statistics.median, zip(*turns, strict=True))
        ratio = statistics.median(theirs / ours for ours, theirs in turns)
        print(f"| {title} | {now:.3g} | {before:.3g} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
