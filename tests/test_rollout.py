"""`Rollout` on a host buffer. The machine in device/ holds a device's to the same results."""

import numpy as np
import pytest

from replaymem import Field, Mixture, ReplayBuffer, Rollout

from .support.helpers import pairs, scalar_buffer

NO, ZEROS = [False] * 4, [0] * 4
TERMINATED, TRUNCATED = [False, True, False, True], [False, False, True, True]


def three_steps(**options):
    """Environment e counts from 10e, and after a reset from 100 + 10e."""
    buffer = scalar_buffer(num_envs=4)
    rollout = Rollout(buffer, [0, 10, 20, 30])
    rollout.step(ZEROS, ZEROS, [1, 11, 21, 31], NO, NO)
    rollout.step(ZEROS, ZEROS, [2, 110, 120, 130], TERMINATED, TRUNCATED, **options)
    rollout.step(ZEROS, ZEROS, [3, 111, 121, 131], NO, NO)
    assert buffer.stats()["silent_resets"] == 0
    batch = buffer.get(buffer.ids()[:4], 9, 0.5)
    assert pairs(buffer)[-3:] == [(110, 111), (120, 121), (130, 131)]
    return batch.next_obs.tolist(), batch.discount.tolist()


@pytest.mark.parametrize("ignored", [-5, np.nan, 1e300, None])
def test_an_episode_ends_on_its_final_observation(ignored):
    assert three_steps(final_obs=[ignored, 12, 22, 32]) == ([3, 12, 22, 32], [0.125, 0, 0.25, 0])


def test_without_one_nothing_bootstraps_from_a_reset():
    assert three_steps() == ([3, 11, 21, 31], [0.125, 0, 0.5, 0])


def test_a_time_limit_ends_the_episode_even_if_the_reset_lands_on_the_same_state():
    buffer = scalar_buffer()
    rollout = Rollout(buffer, [0])
    for obs, truncated in [(1, False), (1, True), (2, False)]:
        rollout.step([0], [0], [obs], [False], [truncated])
    assert pairs(buffer, n_step=9) == [(0, 1), (1, 2)]


def test_it_copies_observations_that_the_simulator_overwrites():
    buffer, obs = scalar_buffer(), np.zeros(1, np.float32)
    rollout = Rollout(buffer, obs)
    for _ in range(2):
        obs += 1
        rollout.step([0], [0], obs, [False], [False])
    assert pairs(buffer) == [(0, 1), (1, 2)]


@pytest.fixture(params=["host", "device"])
def buffer(request):
    if request.param == "host":
        return scalar_buffer(num_envs=3)
    kind = request.getfixturevalue("extra")("replaymem.integrations.torch").DeviceBuffer
    return kind(18, Field((), "float32"), Field((), "int64"), num_envs=3, device="cpu")


def test_it_may_serve_some_environments_and_reset_some_of_those(buffer):
    some, other = Rollout(buffer, [20, 0], envs=[2, 0]), Rollout(buffer, [10], envs=[1])
    for at in 1, 2:
        some.step([0, 0], [0, 0], [20 + at, at], NO[:2], NO[:2])
        other.step([0], [0], [10 + at], [False], [False])
        some.reset([21, -9], mask=[True, False])
    assert sorted(pairs(buffer, n_step=9)) == [
        (0, 2), (1, 2), (10, 12), (11, 12), (20, 21), (21, 22),
    ]  # fmt: skip


def test_a_step_of_the_wrong_shape_changes_nothing(buffer):
    rollout, step = Rollout(buffer, [0, 10, 20]), [ZEROS[:3], ZEROS[:3], [1, 11, 21]]
    step += [TERMINATED[:3], TRUNCATED[:3], [0, 12, 22]]
    for index in range(len(step)):
        for finals in [6, max(5, index + 1)]:
            buffer.clear()
            rollout.reset([0, 10, 20])
            with pytest.raises(ValueError, match=r"shape|a row for each"):
                rollout.step(*[*step[:index], step[index][:2], *step[index + 1 :]][:finals])
            rollout.step(*step)
            assert pairs(buffer) == [(0, 1), (10, 12), (20, 22)]


@pytest.mark.parametrize("wrong", range(5))
def test_no_step_follows_one_that_was_refused(buffer, wrong):
    def step_to(at):
        return [[at] * 3, ZEROS[:3], [at] * 3, NO[:3], NO[:3]]

    rollout, refused = Rollout(buffer, ZEROS[:3]), step_to(1)
    refused[wrong] = refused[wrong][:2]
    with pytest.raises(ValueError, match="shape"):
        rollout.step(*refused)
    for call in lambda: rollout.step(*step_to(2)), lambda: rollout.reset([2] * 3, TRUNCATED[:3]):
        with pytest.raises(RuntimeError, match="call reset"):
            call()
    rollout.reset([2] * 3)
    rollout.step(*step_to(3))
    assert pairs(buffer) == [(2, 3)] * 3


def test_nor_one_that_was_interrupted(buffer, monkeypatch):
    def interrupt(obs):
        raise KeyboardInterrupt

    rollout, step = Rollout(buffer, ZEROS[:3]), [ZEROS[:3], ZEROS[:3], [1] * 3, NO[:3], NO[:3]]
    monkeypatch.setattr(rollout, "_keep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rollout.step(*step)
    with pytest.raises(RuntimeError, match="call reset"):
        rollout.step(*step)
    assert pairs(buffer) == [(0, 1)] * 3


def test_bad_arguments_are_refused():
    buffer = ReplayBuffer(9, {"x": Field((), "int8")}, Field((), "int8"), num_envs=2)
    for arguments, options, message in [
        ([buffer, [0, 0]], {}, "obs must be a dict"),
        ([buffer, {"x": [0]}], {}, r"obs\['x'\] has shape \(1,\), expected \(2,\)"),
        ([buffer, {"x": [0, 0]}], {"envs": [1, 1]}, "envs must be different numbers below 2"),
        ([Mixture([buffer]), {"x": [0, 0]}], {}, "has no add_vector"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Rollout(*arguments, **options)
