import os
import pickle
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from replaymem import discounted_returns
from replaymem.compat.common_utils import ReturnTracker, Storage

from ..support.helpers import assert_frequencies, assert_identical


def step(state, reward, is_terminal=False):
    return SimpleNamespace(
        state=state, action=0, reward=reward, next_state=None, is_terminal=is_terminal
    )


def play(storage, rewards, states=None, finish=True):
    storage.on_episode_start(0, True)
    for number, reward in enumerate(rewards):
        storage.on_action_planned(number, [1, 3], None)
        state = np.full(2, number) if states is None else states[number]
        storage.on_step_taken(
            number, step(state, reward, finish and number + 1 == len(rewards)), {}
        )


def returns_of(storage):
    return [value for _, _, value in storage.big_bag]


@given(st.data(), st.integers(0, 9), st.integers(1, 3), st.floats(-1, 1))
def test_returns_agree_with_a_loop(data, steps, envs, gamma):
    rewards = data.draw(arrays(np.float32, (steps, envs), elements=st.integers(-9, 9)))
    done, later = data.draw(arrays(bool, (steps, envs))), np.arange(envs)
    actual = discounted_returns(rewards, gamma, done, later)
    for time in reversed(range(steps)):
        later = rewards[time] + gamma * np.where(done[time], 0, later)
        assert actual[time].tolist() == later.tolist()
    assert (actual.dtype, actual.shape) == (np.float64, rewards.shape)


def test_returns_leave_their_input_alone():
    rewards = np.array([0.0, 0.0, 1.0])
    assert discounted_returns(rewards, -1).tolist() == [1, -1, 1]
    assert rewards.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0.5), "axis"),
        (([np.nan], 0.5), "rewards must be finite"),
        (([1], None), "gamma"),
        (([1], 0.5, [True, False]), "done has shape"),
        (([1], 0.5, [0.5]), "done holds"),
        (([1], 0.5, None, [1, 2]), "last_value"),
        (([1] * 2000, 2), "too large"),
    ],
)
def test_bad_returns_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        discounted_returns(*arguments)


def test_an_episode_moves_last_step_first():
    storage = Storage("unused", 10, 0.5)
    assert storage._recent_action_probs is None
    play(storage, [1, 2, 4])
    assert [state[0] for state, _, _ in storage.big_bag] == [2, 1, 0]
    assert returns_of(storage) == [4, 4, 3]
    assert storage.big_bag[0][1].tolist() == [0.25, 0.75]
    assert (storage.metrics, len(storage.small_bag)) == ({"# samples": 3}, 0)


def test_both_bags_drop_from_the_left():
    storage = Storage("unused", 2, 0)
    play(storage, [1, 2, 3])
    assert returns_of(storage) == [3, 2]
    play(storage, [4])
    assert returns_of(storage) == [2, 4]


def test_a_cut_episode_does_not_leak_into_the_next():
    storage = Storage("unused", 10, 1)
    play(storage, [100], finish=False)
    play(storage, [1])
    assert returns_of(storage) == [1]


def test_states_are_copied_whatever_a_subclass_packs():
    class Boards(Storage):
        def _create_small_package(self, transition):
            return transition.state["board"], transition.reward, None

    board = np.zeros(1)
    for storage, read in [(Storage("", 9, 1), lambda s: s["board"]), (Boards("", 9, 1), np.array)]:
        for number in range(3):
            board[0] = number
            storage.on_step_taken(number, step({"board": board}, 0, number == 2), None)
        assert [read(state)[0] for state, _, _ in storage.big_bag] == [2, 1, 0]


def test_visit_counts():
    storage = Storage("unused", 10, 1)
    storage.on_action_planned(0, np.zeros(4, np.float32), None)
    for bad in [[1, -1], [np.nan, 1], [], None]:
        with pytest.raises(ValueError, match="logits"):
            storage.on_action_planned(0, bad, None)
    assert_identical(storage._recent_action_probs, np.full(4, 0.25, np.float32))


@pytest.mark.parametrize("reward", [np.nan, None, "1", [1, 2]])
def test_a_bad_reward_changes_nothing(reward):
    storage = Storage("unused", 10, 1)
    play(storage, [1], finish=False)
    with pytest.raises(ValueError, match="reward"):
        storage.on_step_taken(1, step(0, reward, True), None)
    assert (len(storage.small_bag), len(storage.big_bag)) == (1, 0)


def test_samples_are_stacked_uniform_and_seeded():
    storage = Storage("unused", 10, 0)
    with pytest.raises(ValueError, match="no episode"):
        storage.sample(1)
    play(storage, [0, 1, 2], [{"board": np.full(2, n, np.int8)} for n in range(3)])
    state, policy, returns = storage.sample(3000, seed=0)
    assert_identical(state["board"], np.int8([returns, returns]).T)
    assert policy.shape == (3000, 2)
    assert_frequencies(returns, {0: 1, 1: 1, 2: 1})
    np.random.seed(1)
    first = storage.sample(20).returns
    np.random.seed(1)
    assert_identical(storage.sample(20).returns, first)


def test_the_fixture_opens_and_is_written_back_alike(data, tmp_path):
    storage = Storage(data / "storage/data.examples", 10, -1)
    storage.load()
    assert returns_of(storage) == [1, -1, 1]
    old = pickle.loads(storage.out_path.read_bytes())
    fresh = Storage(tmp_path / "new/data.examples", 10, -1)
    for state, probs, _ in reversed(old):
        fresh.on_action_planned(0, probs, None)
        last = state is old[0][0]
        fresh.on_step_taken(0, step(state, int(last), last), None)
    fresh.store()
    new = pickle.loads(fresh.out_path.read_bytes())
    assert (type(new), new.maxlen) == (deque, old.maxlen)
    for ours, theirs in zip(new, old, strict=True):
        assert [type(part) for part in (ours, *ours)] == [type(part) for part in (theirs, *theirs)]
        list(map(assert_identical, ours, theirs))


def test_a_bare_name_stores_and_load_trims(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    storage, smaller = Storage("examples", 10, 0), Storage("examples", 2, 0)
    play(storage, [1, 2, 3])
    storage.load()
    assert "no examples" in caplog.text
    storage.store()
    smaller.load()
    assert returns_of(smaller) == [2, 1]


def test_a_bad_file_leaves_the_bag_and_trusted_lifts_the_list(tmp_path):
    storage = Storage(tmp_path / "examples", 10, 0)
    play(storage, [1])
    for contents, message in [([1], "examples"), ([(os.getcwd, 0, 5)], "getcwd")]:
        storage.out_path.write_bytes(pickle.dumps(contents))
        with pytest.raises(ValueError, match=message):
            storage.load()
        assert returns_of(storage) == [1]
    storage.load(trusted=True)
    assert returns_of(storage) == [5]


def test_the_tracker_sums_each_episode():
    tracker = ReturnTracker()
    assert tracker.metrics == {"return": 0}
    tracker.on_loop_start()
    for rewards in [[5], [1, 2]]:
        play(tracker, rewards)
        tracker.on_episode_end(0, True)
    tracker.on_loop_end(False)
    assert (tracker.ret, tracker.metrics) == (3, {"return": 3})


def test_tuple_states_are_stacked_by_field_and_the_size_may_be_endless():
    storage = Storage("unused", float("inf"), 1)
    play(storage, [0, 1], [(np.zeros((3, 3)), 1), (np.ones((3, 3)), -1)])
    boards, players = storage.sample(5).state
    assert (boards[:, 0, 0] == (players < 0)).all()


def test_a_reused_tensor_is_copied(extra):
    state, storage = extra("torch").zeros(1), Storage("unused", 9, 1)
    for number in range(3):
        storage.on_step_taken(number, step(state.add_(1), 0, number == 2), {})
    assert [state.item() for state, _, _ in storage.big_bag] == [3, 2, 1]


def test_narrow_rewards_do_not_wrap_around():
    tracker = ReturnTracker()
    for number in range(200):
        tracker.on_step_taken(number, step(0, np.int8(1)), {})
    assert tracker.ret == 200
