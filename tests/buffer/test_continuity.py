"""Steps that never go on from one another make no episodes, and are not read as if they did."""

import pickle

import numpy as np
import pytest

from replaymem import Field, Mixture, ReplayBuffer, hindsight

READS = [
    lambda buffer: buffer.sample(4, n_step=3),
    lambda buffer: buffer.get(buffer.ids(), n_step=2),
    lambda buffer: buffer.epoch(4, n_step=2),
    lambda buffer: buffer.sample_sequences(4, 2, pad=True),
    lambda buffer: buffer.sample_windows(4, 1, before=1),
    lambda buffer: buffer.sample_windows(4, 2, across=True),
    lambda buffer: buffer.sample_ids(4, after=1),
    lambda buffer: buffer.walk(buffer.ids(), 1),
    lambda buffer: hindsight(buffer, 4, np.subtract, terminated_fn=None, goal=0, achieved=0),
    lambda buffer: Mixture([buffer]).sample(4, n_step=3),
]


def empty(capacity=2000, **options):
    return ReplayBuffer(capacity, (Field((), "float32"),), Field((), "int8"), **options)


def play(buffer, steps, is_noisy=lambda step: True, length=10**9):
    zeros = np.zeros(buffer.num_envs)
    for step in range(steps):
        obs, ends = zeros + step + 0.01 * is_noisy(step), zeros + ((step + 1) % length == 0)
        buffer.add_vector((obs,), zeros, zeros, (zeros + step + 1,), ends, zeros)
    return buffer


def is_refused(buffer):
    try:
        buffer.sample(4, n_step=3)
    except ValueError as error:
        return "silent_resets" in str(error)
    return False


@pytest.mark.parametrize("read", READS)
def test_every_read_that_needs_episodes_names_the_cause_and_changes_nothing(read):
    before = pickle.dumps(buffer := play(empty(), 500))
    with pytest.raises(ValueError, match="100% of the adds were silent_resets: their obs was not"):
        read(buffer)
    assert pickle.dumps(buffer) == before


def test_the_other_reads_go_on():
    buffer = play(empty(), 500)
    assert buffer.sample(9).steps.tolist() == [1] * 9
    assert buffer.take([3]).next_obs[0] == [4]
    assert buffer.locate(buffer.ids()).step.max() == 0
    assert buffer.walk(0, 5, across=True) == (5, True)


@pytest.mark.parametrize("num_envs", [1, 16])
@pytest.mark.parametrize("steps", [99, 100])
def test_it_takes_a_hundred_steps_of_one_environment(num_envs, steps):
    assert is_refused(play(empty(num_envs=num_envs), steps)) == (steps == 100)


@pytest.mark.parametrize(("joined_every", "refused"), [(10, False), (11, True)])
def test_and_more_than_nine_in_ten(joined_every, refused):
    assert is_refused(play(empty(), 1101, lambda step: step % joined_every != 0)) == refused


def test_episodes_that_were_ended_on_purpose_do_not_count():
    buffer = play(empty(), 500, length=1)
    assert not is_refused(buffer)
    for step in range(500):
        buffer.add((step,), 0, 0, (0,), False)
        buffer.end_episode()
    assert not is_refused(buffer)
    buffer.add_episode((np.zeros(1001),), np.zeros(1000), np.zeros(1000))
    assert is_refused(play(buffer, 150, length=5))  # nor do they hide those that were not


def test_a_checkpoint_keeps_the_verdict_and_clearing_forgets_it():
    buffer = pickle.loads(pickle.dumps(play(empty(capacity=50), 500, length=5)))
    assert is_refused(buffer)
    buffer.clear()
    assert not is_refused(play(buffer, 5))
    assert not is_refused(pickle.loads(pickle.dumps(buffer)))


@pytest.mark.parametrize("capacity", [20, 1000])
def test_only_the_live_rows_count(capacity):
    buffer, smooth = play(empty(capacity), 20_000, lambda _: False), np.zeros(capacity)
    assert is_refused(play(buffer, max(capacity, 100)))
    assert not is_refused(play(play(buffer, 20_000), capacity // 5, lambda _: False))
    assert is_refused(play(buffer, capacity))
    buffer._engine.rebuild()
    assert is_refused(buffer)
    buffer.add_episode((np.zeros(capacity + 1),), smooth, smooth)
    assert not is_refused(buffer)
