"""Kills a writer of many environments in step, and a sampler, at random moments.

Run as `python -m tests.vector_crashes KILLS [shared|directory]`.
"""

import itertools
import sys
import tempfile
from functools import partial

import numpy as np

from replaymem import Field, ReplayBuffer, set_threads

from .support.kills import counters, kill_at_random

ENVS, WIDTH, EPISODE, CAPACITY = 500, 20, 97, 3100
EVERYONE = np.arange(ENVS)


def states(step, env):
    number = step % EPISODE * ENVS + env
    return number[:, None] * np.arange(1, WIDTH + 1), -number


def ends(step, env):
    """Some environments have long episodes, and others episodes of a few steps."""
    return (step + env // 7) % EPISODE % (1 + env % 5 * 24) == 0


def check(rows):
    step, env = rows.action.T
    expected = *states(step, env), *states(step + 1, env)
    assert all(map(np.array_equal, (*rows.obs, *rows.next_obs), expected))
    assert (rows.terminated == ends(step, env)).all()


def write(buffer, who, done, rng):
    """Most of its time passes inside the engine. It may repeat an add that was cut off."""
    obs = [states(step, EVERYONE) for step in range(EPISODE)]
    flags = [ends(step, EVERYONE) for step in range(EPISODE)]
    action, reward = np.stack([EVERYONE] * 2, axis=1), np.ones(ENVS, np.float32)
    for step in itertools.count(int(done[who])):
        action[:, 0], now, later = step, step % EPISODE, (step + 1) % EPISODE
        buffer.add_vector(obs[now], action, reward, obs[later], flags[now], np.zeros(ENVS, bool))
        done[who] = step + 1


def sample(buffer, who, done, rng):
    while True:
        if len(buffer):
            check(buffer.sample(200))
        if done[who] % 4 == 0:
            buffer.episodes()  # so that it may die while it catches the index up
        done[who] += 1


def audit(buffer, done):
    with buffer.paused():
        completed, rows = done[0], buffer.get(buffer.ids())
        following, found = buffer.walk(rows.ids, 1)
        assert np.isin(buffer.sample_ids(5000)[0], rows.ids).all()
    check(rows)
    assert len(rows.ids) >= min(CAPACITY - ENVS, completed * ENVS)
    assert (rows.action[following - rows.ids[0]] - rows.action == [1, 0])[found].all()
    for env in range(0, ENVS, 13):
        steps = rows.action[own := rows.action[:, 1] == env, 0]
        assert found[own][:-1][(np.diff(steps) == 1) & ~rows.terminated[own][:-1]].all()
        assert set(np.diff(steps).tolist()) <= {0, 1}
        assert not len(steps) or steps[-1] >= completed - 1


def main(kills, place="shared"):
    set_threads(1)
    fields = (Field(WIDTH, "int64"), Field((), "int64")), Field(2, "int64")
    done = counters(2)
    with tempfile.TemporaryDirectory() as folder:
        where = {"shared": True, "directory": folder if place == "directory" else None}
        with ReplayBuffer(CAPACITY, *fields, num_envs=ENVS, alpha=1, **where) as buffer:
            workers = [partial(write, buffer), partial(sample, buffer)]
            kill_at_random(int(kills), workers, done, partial(audit, buffer, done))
            used = buffer.nbytes
            buffer._engine.rebuild()
            assert buffer.nbytes == used, "slots leaked"
    print(f"{int(kills):,} kills during {done[0] * ENVS:,} steps: every row was right")


if __name__ == "__main__":
    main(*sys.argv[1:])
