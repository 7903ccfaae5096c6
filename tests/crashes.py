"""Kills writers, samplers and a saver of a shared buffer at random moments, and checks every row.

Run as `python -m tests.crashes KILLS [shared|directory] [compress] [text] [jpeg] [no-repair]`.
"""

import itertools
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

from replaymem import Field, Jpeg, ReplayBuffer, Text, set_threads

from .support.jpeg import picture, through_jpeg
from .support.kills import counters, kill_at_random

WRITERS, SAMPLERS, DEPTH, WIDTH, EPISODE, CAPACITY = 2, 2, 3, 96, 23, 300
BACKGROUND = np.random.default_rng(0).integers(1 << 40, size=WIDTH)


def stacks(step, env):
    """Frames that say which step and environment they are of, and compress to varying sizes.

    Most of a frame is the same at every step, so that many are stored as deltas.
    """
    frames = np.asarray(step)[..., None] + np.arange(DEPTH)
    values = (frames * WRITERS + np.asarray(env)[..., None])[..., None] * np.arange(1, WIDTH + 1)
    return np.where(np.arange(WIDTH) <= frames[..., None] * 13 % WIDTH // 2, values, BACKGROUND)


@cache
def pictures(decoded):
    """By step, round and round, and by environment."""
    frames = [picture((32, 32), number) for number in range(311 * WRITERS)]
    frames = [through_jpeg(frame, 90) if decoded else frame for frame in frames]
    return np.reshape(frames, (-1, WRITERS, 32, 32))


def states(dtype, step, env, decoded=False):
    if dtype != np.uint8:
        return stacks(step, env)
    frames = (np.asarray(step)[..., None] + np.arange(DEPTH)) % len(pictures(decoded))
    return pictures(decoded)[frames, np.asarray(env)[..., None]]


def texts(step, env):
    """One that is the row's own, of any length, and one that rows of both writers share."""
    return {"own": f"{step} of {env} " * (step % 41), "shared": str(step // 3 % 150)}


def extras(buffer, step, env):
    return texts(step, env) if buffer.fields["extras"] else None


def check(batch, n_step):
    step, env = batch.action.T
    for key, found in batch.extras.items():
        assert found.tolist() == [texts(*row)[key] for row in batch.action.tolist()]
    taken = batch.reward.astype(int)
    assert ((taken >= 1) & (taken <= np.minimum(n_step, EPISODE - step % EPISODE))).all()
    assert (batch.obs == states(batch.obs.dtype, step, env, True)).all()
    assert (batch.next_obs == states(batch.obs.dtype, step + taken, env, True)).all()
    assert (batch.terminated == ((step + taken) % EPISODE == 0)).all()


def write(buffer, env, done, rng):
    """Goes on from the last add that returned, and so may repeat one that was cut off."""
    while True:
        first = int(done[env])
        obs = states(buffer.fields["obs"].dtype, np.arange(first, first + 500), env)
        given = [extras(buffer, step, env) for step in range(first, first + 499)]
        for n, step in enumerate(range(first, first + 499)):
            ended = (step + 1) % EPISODE == 0
            buffer.add(obs[n], np.array([step, env]), 1, obs[n + 1], ended, False, env, given[n])
            done[env] = step + 1


def sample(buffer, who, done, rng):
    for turn in itertools.count():
        batch = buffer.sample(100 if turn % 4 else 5, n_step=3, gamma=1)
        check(batch, 3)
        buffer.update_priorities(batch.ids, rng.random(len(batch.ids)) + 0.1)
        if turn % 10 == 0:
            buffer.relabel(lambda rows: rows.reward)  # pauses the writers
        done[who] += 1


def save(buffer, path, who, done, rng):
    """A file that an earlier saver left must be whole too."""
    while True:
        if path.exists():
            audit(ReplayBuffer.load(path), np.zeros_like(done))
        buffer.save(path, wait=False).result()
        done[who] += 1


def check_index(buffer, rows, windows):
    where, (step, env) = buffer.locate(rows.ids), rows.action.T
    assert (where.env == env).all()
    assert (np.minimum(where.after + 1, 3) == windows.reward).all()
    assert (where.before <= where.step).all()
    oldest = buffer.walk(rows.ids, -where.before)[0]
    assert (step[oldest - rows.ids[0]] == step - where.before).all()
    assert ((oldest == where.episode) == (where.before == where.step)).all()
    for ids in (rows.ids[env == each] for each in np.unique(env)):
        assert (buffer.walk(ids[0], np.arange(len(ids)), across=True)[0] == ids).all()


def audit(buffer, done):
    """Every row is whole, and each writer's completed adds are there back to the oldest row."""
    with buffer.paused():
        completed, rows = done.copy(), buffer.get(buffer.ids())
        windows = buffer.get(buffer.ids(), n_step=3, gamma=1)
        check_index(buffer, rows, windows)
    check(rows, 1)
    check(windows, 3)
    assert len(rows.ids) >= min(CAPACITY - 1, completed[:WRITERS].sum())
    assert buffer.stats()["added"] >= completed[:WRITERS].sum()
    for env in range(WRITERS):
        steps = rows.action[rows.action[:, 1] == env, 0]
        assert set(np.diff(steps).tolist()) <= {0, 1}
        assert not len(steps) or steps[-1] >= completed[env] - 1


def run(kills, buffer, path):
    done = counters(WRITERS + SAMPLERS + 1)
    obs = states(buffer.fields["obs"].dtype, [0, 1], 0)
    buffer.add(obs[0], [0, 0], 1, obs[1], False, extras=extras(buffer, 0, 0))
    check(buffer.sample(1), 1)  # so that no child has to make the pictures
    done[0] = 1
    workers = [partial(write, buffer)] * WRITERS + [partial(sample, buffer)] * SAMPLERS
    workers.append(partial(save, buffer, path))
    kill_at_random(kills, workers, done, partial(audit, buffer, done))
    used = buffer.nbytes
    buffer._engine.rebuild()
    assert buffer.nbytes == used, "slots leaked"
    print(f"{kills:,} kills during {done[:WRITERS].sum():,} adds: every row was right")


def main(kills, *flags):
    set_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        buffer = ReplayBuffer(
            CAPACITY,
            Field((DEPTH, 32, 32), "uint8", Jpeg())
            if "jpeg" in flags
            else Field((DEPTH, WIDTH), "int64"),
            Field((2,), "int64"),
            extras={"own": Text(), "shared": Text()} if "text" in flags else None,
            num_envs=WRITERS,
            frame_stack=DEPTH,
            alpha=1,
            compress="compress" in flags,
            shared=True,
            directory=folder if "directory" in flags else None,
        )
        with buffer:
            buffer._engine.repairs = "no-repair" not in flags
            run(int(kills), buffer, Path(folder, "saved"))


if __name__ == "__main__":
    main(*sys.argv[1:])
