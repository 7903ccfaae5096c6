"""`add_vector` for more environments than the state machine has, against the general path."""

import pickle

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer
from replaymem._core.export.contents import state_slots

from ..support.saves import contents

# Around each size at which the kernels change their way of copying.
SIZES = [1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 97, 128, 129, 512, 513, 2048, 2049]


def one_row(column, n):
    if isinstance(column, dict):
        return {name: part[n : n + 1] for name, part in column.items()}
    return column[n : n + 1]


def extend_each(buffer, values, envs=None, extras=None, priority=None):
    """`extend` always takes the general path."""
    for n, env in enumerate(range(buffer.num_envs) if envs is None else envs):
        buffer.extend(
            *(one_row(column, n) for column in values),
            env=env,
            extras=extras and one_row(extras, n),
            priority=None if priority is None else priority[n],
        )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("size", SIZES)
def test_it_stores_what_the_general_path_does(size, seed):
    rng = np.random.default_rng([size, seed])
    envs, action_size = int(rng.choice([2, 9, 32, 33, 70])), int(rng.choice(SIZES))
    capacity = envs * [1, 1, 2, 3, 9, 9][seed] + int(rng.choice([0, 1, envs // 2]))
    fields = Field(size, "uint8"), Field(action_size, "uint8")
    options = {"num_envs": envs, "extras": {"n": Field((), "int64")}, "alpha": [None, 1][seed % 2]}
    fast, general = (ReplayBuffer(capacity, *fields, **options, seed=0) for _ in range(2))
    obs, added = rng.integers(256, size=(envs, size), dtype=np.uint8), []
    for step in range(60):
        rate = rng.choice([0, 0, 0.02, 0.3, 1])
        obs = obs.copy()
        obs[rng.random(envs) < rate, rng.integers(size)] += 1  # a reset that no flag announces
        next_obs = rng.integers(256, size=obs.shape, dtype=np.uint8)
        action = rng.integers(256, size=(envs, action_size), dtype=np.uint8)
        flags = rng.random((2, envs)) < rate
        values = obs, action, rng.random(envs, np.float32), next_obs, *flags
        more = {"extras": {"n": step * envs + np.arange(envs)}}
        if options["alpha"] and step % 3:
            more["priority"] = rng.random(envs) + 0.1
        order = rng.permutation(envs) if rng.random() < 0.05 else None  # puts them out of step
        fast.add_vector(*values, **more, envs=order)
        extend_each(general, values, order, **more)
        added.append(values[:4])
        obs = next_obs if order is None else next_obs[np.argsort(order)]

        rows = fast.get(fast.ids())
        stored = rows.obs, rows.action, rows.reward, rows.next_obs
        for got, *given in zip(stored, *added[-10:], strict=True):
            assert np.array_equal(got, np.concatenate(given)[-capacity:])
        assert (rows.extras["n"] == rows.ids).all()
        if step % 6 == 5:
            assert contents(fast) == contents(general)
            assert np.array_equal(fast.sample(50).ids, general.sample(50).ids)
            assert pickle.dumps(fast.locate(rows.ids)) == pickle.dumps(general.locate(rows.ids))
    assert fast.stats() == general.stats()


@pytest.mark.parametrize("seed", range(12))
def test_episodes_go_on_among_other_writes(seed):
    """Those change how far back each row's earlier step lies, and whose rows are evicted.

    There are so few states that an episode often begins at one that is stored.
    """
    rng, envs = np.random.default_rng(seed), 40
    capacity, fields = int(rng.choice([7, 45, 90, 333, 1500])), [Field(1, "int32")] * 2
    options = {"num_envs": envs, "alpha": [None, 0.5][seed % 2], "seed": 0}
    fast, general = (ReplayBuffer(capacity, *fields, **options) for _ in range(2))
    obs = np.zeros((envs, 1), np.int32)
    for step in range(150):
        next_obs = rng.integers(2, size=obs.shape, dtype=np.int32)
        values = obs, obs + step, rng.random(envs), next_obs, *(rng.random((2, envs)) < 0.05)
        named = np.flatnonzero(rng.random(envs) < 0.9) if step % 7 == 0 else None
        values = values if named is None else [column[named] for column in values]
        fast.add_vector(*values, envs=named)
        extend_each(general, values, named)
        obs[slice(None) if named is None else named] = values[3]
        env, length = int(rng.integers(envs)), int(rng.integers(1, 60))
        episode, kind = np.arange(length + 1)[:, None], rng.integers(25)
        for buffer in fast, general:
            if kind < 4:
                buffer.add_episode(episode, episode[1:], np.ones(length))
            elif kind < 6 and buffer is fast:
                buffer.add(obs[env], [0], 0, obs[env], False, env=env)
            elif kind < 6:
                buffer.extend(obs[[env]], [[0]], [0], obs[[env]], [False], env=env)
            elif kind == 6:
                buffer.end_episode(env)
            elif kind == 7 and step % 3 == 0:
                buffer.clear()
        assert fast.stats() == general.stats()
        if step % 10 == 9 and len(fast):
            assert contents(fast) == contents(general)
            assert np.array_equal(fast.sample(50).ids, general.sample(50).ids)
            ids = fast.ids()
            assert pickle.dumps(fast.locate(ids)) == pickle.dumps(general.locate(ids))
            assert np.array_equal(fast.walk(ids, -3), general.walk(ids, -3))
    used = fast.nbytes
    fast._engine.rebuild()
    assert fast.nbytes == used == general.nbytes


@pytest.mark.parametrize(
    ("envs", "capacity"), [(9, 1), (9, 8), (9, 9), (9, 10), (9, 31), (1100, 1101), (2100, 5000)]
)
def test_a_reset_in_any_field_begins_an_episode(envs, capacity):
    """In the smaller buffers, a call evicts the very rows that its steps go on from."""
    rng, sizes = np.random.default_rng(capacity), {"a": 9, "b": 2, "c": 70}
    fields = {name: Field(size, "uint8") for name, size in sizes.items()}
    fast, general = (
        ReplayBuffer(capacity, fields, Field((), "int64"), num_envs=envs, alpha=1) for _ in range(2)
    )
    obs = {name: np.zeros((envs, size), np.uint8) for name, size in sizes.items()}
    for step in range(100 if envs < 100 else 8):
        named = rng.permutation(envs)[: rng.integers(1, envs + 1)] if step % 3 == 2 else None
        rows = np.arange(envs) if named is None else named
        given, following = {}, {}
        for name, size in sizes.items():
            obs[name][rng.random(envs) < 0.1, rng.integers(size)] += 1
            given[name] = obs[name][rows]
            following[name] = obs[name][rows] = rng.integers(256, size=given[name].shape)
        values = given, rows, rows, following, *(rng.random((2, len(rows))) < 0.1)
        fast.add_vector(*values, envs=named)
        extend_each(general, values, named)
        assert fast.stats() == general.stats()
        if step % 4 == 3:
            assert contents(fast) == contents(general)
    used = fast.nbytes
    fast._engine.rebuild()
    assert fast.nbytes == used


@pytest.mark.parametrize("envs", [1, 64, 1500])
def test_frames_stay_in_the_order_of_their_rows(envs):
    rng, capacity = np.random.default_rng(0), 8 * max(envs, 64)
    buffer = ReplayBuffer(capacity, Field(2, "float32"), Field((), "int64"), num_envs=envs)
    obs, numbers, shares = np.zeros((envs, 2), np.float32), np.arange(envs), []
    for _ in range(20):
        for _ in range(capacity // envs):
            buffer.add_vector(obs, numbers, numbers, obs, rng.random(envs) < 0.05, numbers < 0)
        shares.append(np.mean(np.diff(state_slots(buffer._engine, 0)[:, 1]) == 1))
    assert shares[-1] > 0.8 * shares[0] > 0.7  # without held slots, it falls to about 0.15
