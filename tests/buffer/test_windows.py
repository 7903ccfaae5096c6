"""Windows are drawn with the stated probabilities, however rare they are."""

import pickle
import sys

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, ReplayMemory

from ..support.helpers import (
    assert_frequencies,
    assert_identical,
    numbered_episode,
    scalar_buffer,
    walk,
)


def add_episodes(buffer, lengths, env=0, **options):
    for length in lengths:
        states, ends = np.arange(length + 1), np.arange(length) == length - 1
        buffer.extend(states[:-1], states[1:], states[1:], states[1:], ends, env=env, **options)


def anchors(buffer, after, across=False, newest=None):
    ids = buffer.ids()[-(newest or 0) :]
    return ids[buffer.walk(ids, after, across=across)[1]]


@pytest.mark.parametrize("alpha", [None, 0.7])
@pytest.mark.parametrize("short_episodes", [0, 400], ids=["common", "rare"])
@pytest.mark.parametrize(("across", "newest"), [(False, None), (True, None), (False, 900)])
def test_every_window_is_as_likely_as_its_first_step(alpha, short_episodes, across, newest):
    buffer, rng = (
        scalar_buffer(4 * short_episodes + 45, num_envs=3, alpha=alpha),
        np.random.default_rng(0),
    )
    for _ in range(3):  # past the wrap, so that the oldest episode has lost its start
        add_episodes(buffer, [9, 6, 5], env=1)
        add_episodes(buffer, rng.integers(1, 5, short_episodes), env=2)
        add_episodes(buffer, [12])
    ids = anchors(buffer, 5, across, newest)
    priorities = np.ones(len(ids)) if alpha is None else rng.choice([0, 0.5, 1, 4], len(ids))
    if alpha is not None:
        buffer.update_priorities(ids, priorities)
    chances = dict(zip(ids.tolist(), priorities ** (alpha or 1), strict=True))
    drawn = [
        buffer.sample_ids(n, after=5, across=across, newest=newest)[0] for n in [7] * 999 + [99_999]
    ]
    assert_frequencies(np.concatenate(drawn), chances)
    if newest is None:
        windows = buffer.sample_windows(50_000, 6, before=2, across=across, fields=[])
        assert_frequencies(windows.ids[:, 2], chances)
    if not (newest or across):
        assert_frequencies(buffer.sample_sequences(50_000, 6).ids, chances)


def test_with_padding_every_step_starts_a_window_and_edges_repeat():
    buffer = scalar_buffer()
    walk(buffer, [10, 11, 12, 13], terminated=True)
    walk(buffer, [20, 21])
    steps = buffer.sample_windows(9000, 3, before=1, pad=True)
    assert_frequencies(steps.ids[:, 1], dict.fromkeys(range(4), 1))
    assert {(*obs, *mask) for obs, mask in zip(steps.obs.tolist(), steps.mask, strict=True)} == {
        (10, 10, 11, 12, 0, 1, 1, 1),
        (10, 11, 12, 12, 1, 1, 1, 0),
        (11, 12, 12, 12, 1, 1, 0, 0),
        (20, 20, 20, 20, 0, 1, 0, 0),
    }


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_ids_are_drawn_just_as_sample_draws_them(alpha):
    buffer, twin = (scalar_buffer(50, alpha=alpha) for _ in range(2))
    for each in [buffer, twin]:
        add_episodes(each, [30, 40], **({"priority": 0.3} if alpha else {}))
        add_episodes(each, [9])
    for options in [{}, {"newest": 50}, {"newest": 10**30}]:
        (ids, weight), batch = buffer.sample_ids(40, **options, beta=1), twin.sample(40, beta=1)
        assert_identical(ids, batch.ids)
        assert_identical(weight, batch.weight)


@pytest.mark.parametrize("after", [0, 2])
def test_huge_priorities_elsewhere_do_not_round_the_newest_rows_away(after):
    buffer = scalar_buffer(700, alpha=1)
    add_episodes(buffer, [999], priority=1e200)
    add_episodes(buffer, [100], priority=1e-200 * np.arange(100))
    chances = {999 + n: n for n in range(100 - after)}
    assert_frequencies(buffer.sample_ids(200_000, after=after, newest=100)[0], chances)
    buffer.update_priorities(range(999, 1099), np.zeros(100))
    with pytest.raises(ValueError, match="priority 0"):
        buffer.sample_ids(1, after=after, newest=100)


@pytest.mark.parametrize("alpha", [None, 1])
def test_what_a_process_remembers_of_rare_windows_keeps_up_with_every_change(alpha):
    """A copy remembers nothing and has the same stream, so it must draw the very same rows."""
    shared, rng = sys.platform == "linux", np.random.default_rng(0)
    buffer = scalar_buffer(3001, num_envs=2, alpha=alpha, shared=shared)
    other, draws = ReplayBuffer.attach(buffer.handle()) if shared else buffer, 0
    for turn in range(500):
        lengths = rng.choice([1, 2, 3, 40], 999 if turn % 100 == 0 else 6, p=[0.5, 0.3, 0.19, 0.01])
        add_episodes(other, lengths, env=0)
        walk(other, [turn, turn + 1], env=1, truncated=turn % 45 == 0)
        if alpha is not None:
            ids = rng.choice(other.ids(), 2000 if turn % 70 == 0 else 9)
            other.update_priorities(ids, rng.choice([0, 1e-3, 1], len(ids)))
        if turn == 299:
            other.clear()
        after = 20 + (turn % 11 if turn > 400 else turn % 2)  # in the end, more than are kept
        if len(expected := anchors(buffer, after)):
            fresh, ids = pickle.loads(pickle.dumps(buffer)), buffer.sample_ids(9000, after=after)[0]
            assert_identical(ids, fresh.sample_ids(9000, after=after)[0])
            assert set(ids) == set(expected) if alpha is None else set(ids) <= set(expected)
            draws += 1
    assert draws > 400


def test_rare_sequences_of_a_memory_stop_at_a_mask_that_was_written():
    memory = ReplayMemory(3000, (2,), 1)
    for steps in [12] + [2] * 1000:
        memory.add_episode(*numbered_episode(0, steps))
    assert_frequencies(memory.buffer.sample_sequences(4000, 5).ids, dict.fromkeys(range(8), 1))
    memory.terminal_mask[6] = 0
    assert_frequencies(memory.buffer.sample_sequences(4000, 5).ids, dict.fromkeys([0, 1, 2, 7], 1))
    assert set(memory.buffer.sample_ids(4000, after=4)[0]) == set(range(8))
    assert memory.buffer.update([3], reward=[-5]) == 1
    steps = memory.buffer.take([3, 6])
    assert (steps.reward.tolist(), steps.terminated.tolist()) == ([-5, 6], [False, True])


def nested_buffer():
    obs = {"pixels": Field((2,), "uint8"), "pair": (Field((), "int8"), Field((), "int8"))}
    buffer = ReplayBuffer(9, obs, Field((), "int8"), extras={"cost": Field((), "float32")}, seed=0)
    states = {"pixels": np.ones((4, 2)), "pair": (range(4), range(4))}
    buffer.add_episode(states, [0, 1, 2], [0, 1, 2], extras={"cost": [5, 6, 7]})
    return buffer


def test_what_is_left_out_is_none_or_absent():
    steps = nested_buffer().take([[2]], iter([("next_obs", "pair", 1), "reward"]))
    assert steps.map(np.ndarray.tolist).as_dict() == {
        **dict.fromkeys(["obs", "action", "terminated", "truncated", "extras"]),
        "next_obs": {"pair": (None, [[3]])},
        **{"reward": [[2]], "ids": [[2]], "first": [[False]], "mask": [[True]], "weight": [[1]]},
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.take([3]), "3, which was never issued"),
        (lambda b: b.take([0.5]), "must be integers"),
        (lambda b: b.take([0], "obs"), "must be a list"),
        (lambda b: b.take([0], ("obs", "pixels")), "holds 'pixels'.*a path such as"),
        (lambda b: b.take([0], [("obs", "pixel")]), r"obs has nothing at \('pixel',\)"),
        (lambda b: b.take([0], [("obs", np.zeros(2))]), "obs has nothing at"),
        (lambda b: b.take([0], [("reward", 0)]), "it has no parts"),
        (lambda b: b.take([0], [()]), "each entry must be"),
        (lambda b: b.sample_ids(-1), "count must be at least 0"),
        (lambda b: b.sample_ids(1, after=-1), "after must be at least 0"),
        (lambda b: b.sample_ids(1, after=3), "no episode in the buffer has 4 consecutive"),
        (lambda b: b.sample_ids(1, after=2**31 - 1, across=True), "no environment"),
        (lambda b: b.sample_ids(1, after=2, newest=2), "among its newest 2 rows"),
        (lambda b: b.sample_ids(1, newest=0), "newest must be at least 1"),
        (lambda b: b.sample_ids(1, across="yes"), "across must be True or False"),
        (lambda b: b.sample_windows(1, 0), "length must be at least 1"),
        (lambda b: b.sample_windows(1, 4), "ask for fewer, or draw windows with pad=True"),
        (lambda b: b.sample_windows(1, 2, before=-1), "before must be at least 0"),
        (lambda b: b.sample_windows(1, 2, fields=["mask"]), "fields holds 'mask'"),
        (lambda b: b.sample_windows(1, 2, beta=-1), "beta must be"),
        (lambda b: b.sample_windows(2**31 - 1, 2**31 - 1, before=2**31 - 1, pad=True), "memory"),
        (lambda b: b.epoch(0), "batch_size must be at least 1"),
        (lambda b: b.epoch(1, n_step=0), "n_step must be at least 1"),
    ],
)
def test_a_refusal_names_its_cause_and_draws_nothing(call, message):
    buffer = nested_buffer()
    before = pickle.dumps(buffer)
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call(buffer)
    assert pickle.dumps(buffer) == before


def test_empty_requests_give_empty_batches():
    buffer = nested_buffer()
    assert buffer.take(np.zeros((0, 3), int)).obs["pixels"].shape == (0, 3, 2)
    assert buffer.sample_windows(0, 2, before=1).obs["pixels"].shape == (0, 3, 2)
    assert [part.shape for part in buffer.sample_ids(0, after=1)] == [(0,), (0,)]
    assert list(scalar_buffer().epoch(4)) == []


def test_an_epoch_is_shuffled_evenly_by_the_buffers_seed_and_begins_when_it_is_called():
    buffer = scalar_buffer(5000)
    walk(buffer, range(5))
    assert_frequencies(
        [next(buffer.epoch(1)).ids[0] for _ in range(2000)], dict.fromkeys(range(4), 1)
    )
    add_episodes(buffer, [4996])
    epochs = []
    for _ in range(2):
        buffer.seed(1)
        epochs.append(buffer.epoch(64))
    add_episodes(buffer, [4000])
    first, second = (np.concatenate([batch.ids for batch in epoch]) for epoch in epochs)
    assert_identical(first, second)
    assert sorted(first) == list(range(4000, 5000))
