"""Episode ends, stacks and windows: the small cases that replay buffers get wrong."""

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer

from ..support.helpers import assert_identical, pairs, scalar_buffer, walk

THREE_STEPS = {"n_step": 3, "gamma": 0.5}


def stacked_buffer(depth, dtype="float32"):
    return ReplayBuffer(16, Field((depth,), dtype), Field((), "int64"), frame_stack=depth)


def test_a_truncated_step_keeps_its_own_next_state():
    buffer = scalar_buffer()
    walk(buffer, [0, 1, 2], truncated=True)
    walk(buffer, [100, 101])
    batch = buffer.get([1])
    assert (batch.next_obs[0], batch.terminated[0], batch.truncated[0]) == (2, False, True)


def test_the_newest_step_has_its_next_state_past_the_wrap():
    buffer = scalar_buffer(4)
    walk(buffer, range(7))
    assert pairs(buffer) == [(2, 3), (3, 4), (4, 5), (5, 6)]


def test_a_one_step_episode_keeps_both_states():
    buffer = scalar_buffer()
    buffer.add_episode([7, 8], [0], [0])
    walk(buffer, [9, 10])
    assert pairs(buffer) == [(7, 8), (9, 10)]


def test_a_silent_reset_bootstraps_and_joins_nothing():
    buffer = scalar_buffer()
    walk(buffer, [0, 1, 2])
    walk(buffer, [100, 101])
    assert pairs(buffer, **THREE_STEPS) == [(0, 2), (1, 2), (100, 101)]
    assert buffer.get([1], **THREE_STEPS).discount == 0.5
    assert set(buffer.sample_sequences(50, 2).ids) == {0}
    assert buffer.stats()["silent_resets"] == 1


def test_an_autoreset_step_is_left_out_and_the_other_env_goes_on():
    buffer = scalar_buffer(num_envs=2)
    buffer.add_vector([1, 11], [0, 0], [0, 0], [2, 12], [True, False], [False, False])
    buffer.add_vector([12], [0], [0], [13], [False], [False], envs=[1])
    buffer.add_vector([100, 13], [0, 0], [0, 0], [101, 14], [False, False], [False, False])
    assert pairs(buffer, **THREE_STEPS) == [(1, 2), (11, 14), (12, 14), (100, 101), (13, 14)]


@pytest.mark.parametrize("first", [[0, 50], [50, 50]])
def test_a_stack_after_a_boundary_comes_back_as_given(first):
    buffer = stacked_buffer(2)
    walk(buffer, [[0, 0], [0, 1]], truncated=True)
    walk(buffer, [first, [50, 51]])
    assert pairs(buffer) == [([0, 0], [0, 1]), (first, [50, 51])]


def test_a_stack_that_is_nearly_a_shift_comes_back_exactly():
    buffer = stacked_buffer(2)
    obs, next_obs = np.float32([0.25, 0.5]), np.float32([0.5 + 1e-7, 0.75])
    assert next_obs[0] != obs[1]
    walk(buffer, [obs, next_obs])
    assert pairs(buffer) == [(obs.tolist(), next_obs.tolist())]


def test_stacking_invents_no_steps():
    buffer = stacked_buffer(4, "uint8")
    walk(buffer, [np.arange(n - 3, n + 1).clip(0) for n in range(9)], terminated=True)
    assert buffer.get(buffer.ids()).terminated.tolist() == [False] * 7 + [True]


def test_a_window_stops_at_a_truncation():
    buffer = scalar_buffer()
    walk(buffer, [0, 1, 2], [1, 2], truncated=True)
    walk(buffer, [2, 3], [100])
    batch = buffer.get([0, 1], **THREE_STEPS)
    assert batch.reward.tolist() == [2, 2]
    assert batch.discount.tolist() == [0.25, 0.5]
    assert batch.next_obs.tolist() == [2, 2]


def test_a_window_that_ends_on_a_terminal_does_not_bootstrap():
    buffer = scalar_buffer()
    walk(buffer, range(4), terminated=True)
    batch = buffer.get([0], **THREE_STEPS)
    assert (batch.terminated[0], batch.discount[0]) == (True, 0)


def test_interleaved_envs_sum_their_own_rewards():
    buffer = scalar_buffer(num_envs=2)
    for n in range(3):
        buffer.add_vector([n, n], [0, 0], [1, 100], [n + 1] * 2, [False] * 2, [False] * 2)
    assert buffer.get([0, 1], **THREE_STEPS).reward.tolist() == [1.75, 175]


def test_sampling_changes_neither_storage_nor_arguments():
    buffer, ids = scalar_buffer(), np.array([0])
    walk(buffer, range(6), [1] * 5)
    for _ in range(2):
        batch = buffer.get(ids, **THREE_STEPS)
        assert (batch.obs[0], batch.next_obs[0], batch.reward[0]) == (0, 3, 1.75)
        batch.obs[:] = batch.next_obs[:] = batch.reward[:] = batch.ids[:] = 9
    assert ids.tolist() == [0]


def test_the_callers_array_may_be_reused():
    buffer = stacked_buffer(1)
    state = np.float32([1])
    buffer.add(np.float32([0]), 0, 0, state, False)
    previous = state.copy()
    state[0] = 2
    buffer.add(previous, 0, 0, state, False)
    state[0] = 3
    assert pairs(buffer) == [([0], [1]), ([1], [2])]


def test_continuity_is_byte_for_byte_in_the_stored_dtype():
    buffer = ReplayBuffer(8, Field((), "float32", "float16"), Field((), "int64"))
    for obs, next_obs in [(5, 1), (1.0001, np.nan), (np.nan, 0.0), (-0.0, 7)]:
        buffer.add(obs, 0, 1, next_obs, False)
    batch = buffer.get(buffer.ids(), n_step=9, gamma=1)
    assert batch.reward.tolist() == [3, 2, 1, 1]
    assert_identical(batch.obs, np.float32([5, 1, np.nan, -0.0]))


def test_a_stalled_env_outlives_its_evicted_rows():
    buffer = scalar_buffer(3, num_envs=2)
    walk(buffer, [50, 51], env=1)
    walk(buffer, range(9))
    walk(buffer, [51, 52, 53], env=1)
    assert pairs(buffer, **THREE_STEPS) == [(7, 8), (51, 53), (52, 53)]


@pytest.mark.parametrize(("env", "reached"), [(0, [1, 2]), (1, [2, 1]), (None, [1, 1])])
def test_an_ended_episode_bootstraps_and_is_not_continued(env, reached):
    buffer = scalar_buffer(num_envs=2)
    buffer.end_episode(env)
    for state in range(2):
        buffer.add_vector([state] * 2, [0, 0], [0, 0], [state + 1] * 2, [False] * 2, [False] * 2)
        with pytest.raises(ValueError, match="env must be at most 1"):
            buffer.end_episode(2)
        buffer.end_episode(env)
    batch = buffer.get([0, 1], n_step=3, gamma=0.5)
    assert (batch.next_obs.tolist(), batch.discount.tolist()) == (
        reached,
        [0.5**n for n in reached],
    )
    assert (batch.truncated.any(), buffer.stats()["silent_resets"]) == (False, 0)
