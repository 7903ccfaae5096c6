"""`finals=True`. The protocol's machine checks the windows' steps on every kind of buffer."""

import numpy as np
import pytest

from replaymem import Field, Mixture, RateLimit, ReplayBuffer, Text
from replaymem.integrations import prefetch

from ..support.buffer_model import as_bytes
from ..support.helpers import assert_frequencies, scalar_buffer, walk


def filled(capacity=16, **options):
    """Its steps are 0 1 2 3 | 10 11 | 20 21 22 | 30 31, and 32 has no action yet."""
    buffer = scalar_buffer(capacity, **options)
    walk(buffer, [0, 1, 2, 3], [1, 2, 3], terminated=True)
    walk(buffer, [10, 11], [11], truncated=True)
    walk(buffer, [20, 21, 22], [21, 22])
    buffer.end_episode()
    walk(buffer, [30, 31, 32], [31, 32])
    return buffer


def test_the_one_window_that_has_every_step():
    steps = filled().sample_windows(1, 11, across=True, finals=True).map(lambda a: a[0].tolist())
    assert steps.obs == [0, 1, 2, 3, 10, 11, 20, 21, 22, 30, 31]
    assert steps.reward == [0, 1, 2, 3, 0, 11, 0, 21, 22, 0, 31]
    assert steps.ids == [0, 1, 2, -1, 3, -1, 4, 5, -1, 6, 7]
    flags = steps.first, steps.terminated, steps.truncated
    assert [np.flatnonzero(flag).tolist() for flag in flags] == [[0, 4, 6, 9], [3], [5]]
    assert steps.next_obs is None


@pytest.mark.parametrize(
    ("capacity", "length", "options", "starts"),
    [
        (16, 1, {}, [0, 1, 2, 3, 10, 11, 20, 21, 22, 30, 31]),
        (16, 9, {"pad": True}, [0, 1, 2, 3, 10, 11, 20, 21, 22, 30, 31]),
        (16, 2, {}, [0, 1, 2, 10, 20, 21, 30]),
        (16, 3, {"before": 2}, [0, 1, 20]),
        (16, 6, {"across": True}, [0, 1, 2, 3, 10, 11]),
        (7, 6, {"across": True}, [2, 3, 10, 11]),  # the reward of arriving at 1 is gone
        (6, 6, {"across": True}, [3, 10, 11]),
    ],
)
def test_every_window_is_as_likely_as_any_other(capacity, length, options, starts):
    steps = filled(capacity).sample_windows(20_000, length, finals=True, **options)
    assert_frequencies(steps.obs[:, options.get("before", 0)], dict.fromkeys(starts, 1))


def test_a_final_step_has_the_priority_of_the_row_before_it_even_in_small_batches():
    buffer = filled(alpha=1)
    buffer.update_priorities(range(8), [1, 0, 4, 2, 0, 0, 0, 1])
    steps = buffer.sample_windows((1500, 1), 1, finals=True)
    assert_frequencies(steps.obs.ravel(), {0: 1, 2: 4, 3: 4, 10: 2, 11: 2, 31: 1})


def test_both_steps_of_a_lone_row_are_drawn():
    buffer = scalar_buffer()
    walk(buffer, [0, 1], terminated=True)
    assert_frequencies(buffer.sample_windows((200, 1), 1, finals=True).obs.ravel(), {0: 1, 1: 1})


def test_a_views_windows_keep_to_its_episodes_and_weights():
    view = filled().view([0, 3, 6], weights=[1, 3, 1])
    steps = view.sample_windows(9000, 2, across=True, finals=True)
    assert_frequencies(steps.obs @ [100, 1], {1: 1, 102: 1, 203: 1, 310: 1, 1011: 3, 3031: 1})


def test_a_rare_window_is_found_and_a_missing_one_is_refused():
    buffer = scalar_buffer(4000, num_envs=1000)
    for env in range(1000):
        walk(buffer, [0, 1, 2], env=env)
    with pytest.raises(ValueError, match="no episode in the buffer has 3 consecutive steps"):
        buffer.sample_windows(4, 3, finals=True)
    with pytest.raises(ValueError, match="no environment in the buffer has 99 consecutive steps"):
        buffer.sample_windows(4, 99, across=True, finals=True)
    buffer.end_episode(7)
    assert buffer.sample_windows(256, 3, finals=True).ids.tolist() == [[14, 15, -1]] * 256


@pytest.mark.parametrize("weights", [None, [1, 1, 3]])
def test_windows_that_no_draw_would_find_have_their_chances_and_weights(weights):
    buffer = scalar_buffer(num_envs=3, alpha=0.5, limit=RateLimit(1, slack=10**6))
    for env in range(3):
        walk(buffer, 10 * env + np.arange(3), env=env, terminated=env > 0)
    buffer.update_priorities([0, 2, 4], [1e24, 1, 4])  # the first's episode is open, and too short
    replay = buffer.view([0, 2, 4], weights=weights) if weights else buffer
    steps = replay.sample_windows(5000, 3, finals=True, beta=1)
    assert_frequencies(steps.obs[:, 0], {10: 1, 20: 6 if weights else 2})
    assert steps.weight.tolist() == (10 / steps.obs[:, 0]).tolist()
    buffer.update_priorities([2, 4], [0, 0])
    with pytest.raises(ValueError, match="has 3 consecutive steps"):
        replay.sample_windows(1, 3, finals=True)
    assert buffer.stats()["drawn"] == 5000


def test_a_seed_decides_and_a_rate_limit_counts_each_window_once():
    ours, twin = filled(limit=RateLimit(1, slack=99)), filled()
    drawn = [of.sample_windows((2, 3), 4, across=True, finals=True) for of in [ours, twin]]
    assert as_bytes(drawn[0].as_dict()) == as_bytes(drawn[1].as_dict())
    assert ours.sample_windows(0, 4, finals=True).obs.shape == (0, 4)
    with pytest.raises(ValueError, match="no episode"):
        ours.sample_windows(3, 5, finals=True)
    with pytest.raises(ValueError, match="in member 1"):
        Mixture([ours, filled(2)]).sample_windows(40, 3, across=True, finals=True)
    assert ours.stats()["drawn"] == 6


def test_only_the_fields_that_are_asked_for_are_read_and_stacks_are_whole():
    obs = {"stack": Field((2,), "uint8"), "other": Field((), "uint8")}
    buffer = ReplayBuffer(8, obs, Field((), "int8"), frame_stack={"stack": 2}, compress=True)
    buffer.add_episode({"stack": [[1, 1], [1, 2], [2, 3]], "other": [0, 0, 0]}, [5, 6], [7, 8])
    steps = buffer.sample_windows(1, 3, finals=True, fields=iter([("obs", "stack"), "action"]))
    assert (list(steps.obs), steps.obs["stack"].tolist()) == (["stack"], [[[1, 1], [1, 2], [2, 3]]])
    assert (steps.action.tolist(), steps.reward, steps.terminated) == ([[5, 6, 0]], None, None)


def test_a_final_step_has_no_text_and_its_update_is_skipped():
    buffer = scalar_buffer(extras={"task": Text()})
    buffer.add_episode([0, 1, 2], [0, 0], [0, 0], extras={"task": ["lift", "drop"]})
    steps = buffer.sample_windows(1, 3, finals=True)
    assert steps.extras["task"].tolist() == [["lift", "drop", ""]]
    assert buffer.update(steps.ids, extras={"task": [["a", "b", "c"]]}) == 2
    assert buffer.take([0, 1]).extras["task"].tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["next_obs"]}, "there is no next_obs"),
        ({"fields": "obs"}, "fields must be a list"),
        ({"fields": ["pixels"]}, "fields holds 'pixels'"),
        ({"out": filled().sample_windows(1, 2)}, "out= cannot be filled"),
        ({"finals": 1}, "finals must be True or False"),
        ({"beta": -1}, "beta must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        filled().sample_windows(1, 2, **{"finals": True} | options)


def test_the_loaders_draw_them(extra, staging):
    kind, options = extra("replaymem.integrations.torch").DeviceSampler, {"finals": True}
    twin, samplers = filled(), [kind(filled(), "cpu", resident=own) for own in [False, True]]
    for ahead in prefetch(filled(), 9, count=2, windows=True, length=3, **options):
        expected = as_bytes(twin.sample_windows(9, 3, **options).as_dict())
        for batch in [ahead, *(sampler.sample_windows(9, 3, **options) for sampler in samplers)]:
            assert as_bytes(batch.map(np.asarray).as_dict()) == expected
