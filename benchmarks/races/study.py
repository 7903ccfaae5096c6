"""A study of a million votes beside one of a thousand, and how long it keeps a labeller waiting."""

from __future__ import annotations

import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaymem.prefs import Study, draw_pairs

from ..timing import Row, median_microseconds

CLIPS, WORKERS, VOTES_A_PAIR = 1000, 1000, 5
HEADER = "left,right,choice,worker\n"


def new_study(folder: Path, votes: int) -> tuple[Study, Path]:
    """A study with clips and a hundred queries, and a table of votes on them in a random order."""
    study, rng = Study(folder / f"{votes}.db"), np.random.default_rng(0)
    ids = study.add_clips(np.full((2, 16, 16), n % 256, np.uint8) for n in range(CLIPS))
    pairs = ids[draw_pairs(CLIPS, votes // VOTES_A_PAIR, seed=0)]
    study.add_queries(pairs[:100])
    sides = rng.permutation(pairs.repeat(VOTES_A_PAIR, axis=0)).T
    columns = *sides, rng.choice(["left", "right", "tie"], votes), rng.integers(WORKERS, size=votes)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    table = folder / f"{votes}.csv"
    table.write_text(HEADER + "".join("{},{},{},w{}\n".format(*row) for row in rows))
    return study, table


def _desk(study: Study) -> Any:
    from replaymem.prefs.labelling.desk import Desk  # asv imports this module, and has no Flask

    return Desk(study, None)


def longest_wait(study: Study, work: Callable[[], object]) -> tuple[float, float]:
    """The seconds of a labeller's slowest request while another process works, and of that work."""
    desk, other = _desk(study), multiprocessing.get_context("fork").Process(target=work)
    began, waits = time.perf_counter(), []
    other.start()
    for turn in itertools.takewhile(lambda _: other.is_alive(), itertools.count()):
        started = time.perf_counter()
        worker = desk.known_as(f"labeller {turn // 50}")
        pair = desk.offer(worker, [], 1)["pairs"][0]
        offered = time.perf_counter()
        desk.vote(desk.known_as(worker), pair["left"]["id"], pair["right"]["id"], "left")
        waits += offered - started, time.perf_counter() - offered
        time.sleep(0.2)
    assert other.exitcode == 0
    return max(waits), time.perf_counter() - began


def _small_calls(study: Study) -> dict[str, Callable[[], object]]:
    desk, table, numbers = _desk(study), study.path.with_suffix(".row"), itertools.count()

    def import_a_row() -> None:
        table.write_text(f"{HEADER}c1,c2,left,newcomer {next(numbers)}\n")
        study.import_votes(table)

    return {"import one row": import_a_row, "the next pair": lambda: desk.offer("w1", [], 3)}


def compare() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        (small, few), (large, many) = (new_study(Path(folder), n) for n in [1000, 1_000_000])
        small.import_votes(few)
        for name, work in [
            ("an import", lambda: large.import_votes(many)),
            ("pref_dbs", large.pref_dbs),
        ]:
            wait, seconds = longest_wait(large, work)
            title = f"A million votes: a labeller's longest wait during {name}"
            yield Row(title, wait, "the whole call", seconds, "s")
        calls = _small_calls(large), _small_calls(small)
        for name in calls[0]:
            times = median_microseconds({"large": calls[0][name], "small": calls[1][name]})
            yield Row(f"A million votes: {name}", times["large"], "a thousand", times["small"])
