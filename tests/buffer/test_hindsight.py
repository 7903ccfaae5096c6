"""`hindsight` draws its goals with the stated probabilities."""

import functools
import pickle

import numpy as np
import pytest

import replaymem
from replaymem import Field, Mixture, ReplayBuffer

from ..support.helpers import assert_frequencies

GOAL = Field((1,), "float32")
hindsight = functools.partial(replaymem.hindsight, terminated_fn=None)


def goal_buffer(**fields):
    """Row n achieves n + 1. Rows 2 to 4 are what is left of one episode, and 5 to 8 are another."""
    obs = {"achieved_goal": GOAL, "desired_goal": GOAL} | fields
    buffer = ReplayBuffer(7, obs, Field((), "int64"), seed=0)
    for states in [np.arange(6), np.arange(5, 10)]:
        values = {key: np.full((len(states), *field.shape), -1) for key, field in obs.items()}
        values["achieved_goal"] = states[:, None]
        buffer.add_episode(values, states[1:], -np.ones(len(states) - 1))
    return buffer


def distance(achieved, goal):
    return abs(goal - achieved)[:, 0]


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("mixed", [False, True])
def test_goals_are_uniform_over_the_live_steps_that_the_strategy_names(strategy, mixed):
    buffer = goal_buffer()
    stored = pickle.dumps(buffer.take(buffer.ids()))
    source = Mixture([buffer, goal_buffer()]) if mixed else buffer
    batch = hindsight(source, 100_000, distance, strategy=strategy, gamma=0.5)
    rows, goals, chances = batch.action - 1, batch.obs["desired_goal"][:, 0].astype(int), {}
    for episode in [range(2, 5), range(5, 9)]:
        for n, row in enumerate(episode):
            sources = episode[{"future": n, "final": -1, "episode": 0}[strategy] :]
            chances |= {100 * row + source + 1: 0.8 / len(sources) for source in sources}
            chances[100 * row - 1] = 0.2
    assert_frequencies(100 * rows + goals, chances)
    assert (goals >= 0).sum() == 80_000
    assert (batch.reward == np.where(goals < 0, -1, abs(goals - rows - 1))).all()
    assert (batch.next_obs["desired_goal"] == batch.obs["desired_goal"]).all()
    assert (batch.discount == np.where(np.isin(rows, [4, 8]), 0, 0.5)).all()
    assert pickle.dumps(buffer.take(buffer.ids())) == stored


def reaches(achieved, goal):
    return (achieved == goal)[:, 0]


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize(("old_goal", "is_a_fall"), [(3, False), (9, True)])
def test_a_row_is_terminated_by_its_new_goal_or_by_a_fall(strategy, old_goal, is_a_fall):
    buffer = ReplayBuffer(9, {"achieved_goal": GOAL, "desired_goal": GOAL}, GOAL, seed=0)
    states = {"achieved_goal": np.arange(4)[:, None], "desired_goal": np.full((4, 1), old_goal)}
    buffer.add_episode(states, np.zeros((3, 1)), np.zeros(3))
    batch = hindsight(buffer, 1000, reaches, terminated_fn=reaches, strategy=strategy, gamma=0.5)
    at, goal = batch.next_obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0]
    wanted = (at == goal) | ((at == 3) & is_a_fall)
    assert batch.terminated.tolist() == wanted.tolist()
    assert batch.discount.tolist() == np.where(wanted, 0, 0.5).tolist()
    assert ((at == 3) & (goal < 3)).any() == (strategy == "episode")


def test_whether_goals_end_the_task_must_be_said():
    with pytest.raises(TypeError, match="terminated_fn"):
        replaymem.hindsight(goal_buffer(), 4, distance)
    with pytest.raises(ValueError, match="terminated_fn's result"):
        hindsight(goal_buffer(), 4, distance, terminated_fn=lambda *_: True)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_every_place_in_a_small_batch_has_the_share(share):
    buffer = goal_buffer()
    picked = np.stack(
        [hindsight(buffer, 2, distance, share=share).reward >= 0 for _ in range(3000)]
    )
    for place in picked.T:
        assert_frequencies(place, {False: 1 - share, True: share})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "random"}, "strategy must be one of"),
        ({"share": 1.5}, "share must be from 0 to 1"),
        ({"goal": "goal"}, r"goal is 'goal', but obs has the keys \['achieved_goal'"),
        ({"achieved": ()}, "achieved is"),
        ({"goal": "wide"}, r"the goal has shape \[2\], and what is achieved \[1\]"),
        ({"goal": "whole"}, "int8, which cannot hold the float32"),
        ({"reward_fn": None}, "must be a function"),
        ({"terminated_fn": True}, "must be a function or None"),
    ],
)
def test_bad_options_are_refused_before_anything_is_drawn(options, message):
    buffer = goal_buffer(wide=Field((2,), "float32"), whole=Field((1,), "int8"))
    before = pickle.dumps(buffer)
    with pytest.raises((TypeError, ValueError), match=message):
        hindsight(buffer, 4, **{"reward_fn": distance} | options)
    assert pickle.dumps(buffer) == before


@pytest.mark.parametrize("result", [0.0, np.zeros((4, 1)), np.full(4, np.nan), None])
def test_a_reward_for_each_row_is_required(result):
    with pytest.raises(ValueError, match="reward_fn's result"):
        hindsight(goal_buffer(), 4, lambda *_: result, share=1)


def test_a_goal_that_its_dtype_cannot_hold_is_refused():
    buffer = ReplayBuffer(9, (Field((), "float16"), Field((), "float32")), GOAL)
    buffer.add((0, 0), [0], 0, (0, 1e6), False)
    with pytest.raises(ValueError, match=r"1000000.0, which float16 cannot hold"):
        hindsight(buffer, 1, np.subtract, share=1, goal=0, achieved=1)
