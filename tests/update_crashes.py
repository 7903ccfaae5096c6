"""Kills processes inside `update`, `paused`, `save` and rate-limited calls, and checks every row.

Run as `python -m tests.update_crashes KILLS [shared|directory] [text] [no-repair]`.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from replaymem import Field, RateLimit, ReplayBuffer, Text, set_threads

from .support.kills import counters, kill_at_random

CAPACITY, WIDTH, WINDOWS, LENGTH, RUN = 200, 4000, 8, 6, 4
LIMIT = RateLimit(samples_per_add=4, min_size=2 * LENGTH, slack=30)
WIDE = Field((WIDTH,), "int32")


def spelled(stamps):
    return [f"{stamp:.0f} " * (1 + int(stamp) % 150) for stamp in stamps.flat]


def stamped(buffer, stamps):
    """The reward and extras of rows, every value of which is that row's stamp."""
    wide = np.repeat(np.int32(stamps)[..., None], WIDTH, -1)
    text = {"text": spelled(stamps)} if "text" in buffer.fields["extras"] else {}
    return {"reward": stamps, "extras": {"first": wide, "last": wide} | text}


def check(steps):
    for key in ["first", "last"]:
        assert (steps.extras[key] == steps.reward[..., None]).all(), "a row is torn"
    if "text" in steps.extras:
        assert steps.extras["text"].ravel().tolist() == spelled(steps.reward), "a row is torn"
    assert (steps.next_obs == steps.obs + 1).all()


def add(buffer, who, done, rng):
    while True:
        obs = RUN * done[who] + np.arange(RUN)
        values = stamped(buffer, obs % 999)
        buffer.extend(obs, obs, next_obs=obs + 1, terminated=np.zeros(RUN), **values)
        done[who] += 1


def write_back(buffer, who, done, rng):
    ids = np.zeros(999, np.int64)
    # Large, so that most kills land inside.
    values = stamped(buffer, rng.integers(1 << 20, size=len(ids)))
    while True:
        steps = buffer.sample_windows(WINDOWS, LENGTH, across=True)
        check(steps)
        ids[:] = rng.choice(steps.ids.ravel(), len(ids))
        buffer.update(ids, **values)
        buffer.update_priorities(ids, rng.random(len(ids)) + 0.1)
        done[who] += 1


def read_in_a_pause(buffer, who, done, rng):
    while True:
        buffer.sample_ids(1)
        with buffer.paused():
            steps = buffer.take(buffer.ids())
            assert (buffer.take(buffer.ids(), ["reward"]).reward == steps.reward).all()
        check(steps)
        done[who] += 1


def save(buffer, path, who, done, rng):
    while True:
        if path.exists():
            audit(ReplayBuffer.load(path))
        buffer.save(path)
        done[who] += 1


def audit(buffer):
    with buffer.paused():
        stats, steps = buffer.stats(), buffer.take(buffer.ids())
    check(steps)
    spare = stats["added"] - LIMIT.min_size
    if spare < 0:  # the first save may come before the first add
        assert stats["drawn"] == 0, stats
        return
    balance = spare * LIMIT.samples_per_add - stats["drawn"]
    assert -LIMIT.slack - WINDOWS <= balance <= LIMIT.slack + RUN * LIMIT.samples_per_add, stats


def main(kills, *flags):
    set_threads(1)
    options = {"extras": {"first": WIDE, "last": WIDE}, "alpha": 1, "limit": LIMIT, "shared": True}
    options["extras"] |= {"text": Text()} if "text" in flags else {}
    with tempfile.TemporaryDirectory() as folder:
        options["directory"] = folder if "directory" in flags else None
        with ReplayBuffer(CAPACITY, *[Field((), "int64")] * 2, **options) as buffer:
            buffer._engine.repairs = "no-repair" not in flags
            workers = [
                partial(job, buffer) for job in [add, write_back, write_back, read_in_a_pause]
            ]
            workers.append(partial(save, buffer, Path(folder, "saved")))
            done = counters(len(workers))
            kill_at_random(int(kills), workers, done, partial(audit, buffer))
            used = buffer.nbytes
            buffer._engine.rebuild()
            assert buffer.nbytes == used, "slots leaked"
    print(f"{int(kills):,} kills during {done[1:3].sum():,} updates: every row was right")


if __name__ == "__main__":
    main(*sys.argv[1:])
