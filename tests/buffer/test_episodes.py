"""The index of episodes and environments, beyond the sizes that the state machine reaches."""

import pickle

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, ReplayMemory

from ..support.helpers import numbered_episode, scalar_buffer, walk


@pytest.fixture
def buffer():
    """Ids 2 to 7 are live: 2 and 5 of environment 0, 3 and 4 of environment 1, and an episode."""
    buffer = scalar_buffer(6, num_envs=2)
    walk(buffer, [0, 1, 2, 3], terminated=True)
    walk(buffer, [10, 11, 12], env=1)
    walk(buffer, [20, 21])
    buffer.add_episode([30, 31, 32], [0, 0], [0, 0])
    return buffer


def test_locate(buffer):
    where = buffer.locate([[2, 3, 4], [5, 6, 7]])
    assert where.env.tolist() == [[0, 1, 1], [0, -1, -1]]
    assert where.episode.tolist() == [[0, 3, 3], [5, 6, 6]]
    assert where.step.tolist() == [[2, 0, 1], [0, 0, 1]]
    assert where.before.tolist() == [[0, 0, 1], [0, 0, 1]]
    assert where.after.tolist() == [[0, 1, 0], [0, 1, 0]]
    assert where.open.tolist() == [[False, True, True], [True, False, False]]
    assert (buffer.locate(2).step.shape, buffer.locate([]).step.shape) == ((), (0,))


def test_walk(buffer):
    assert [a.tolist() for a in buffer.walk(3, [-1, 0, 1, 2])] == [[3, 3, 4, 4], [0, 1, 1, 0]]
    assert buffer.walk([2, 5], [1, -1])[0].tolist() == [2, 5]
    assert buffer.walk([2, 5], [1, -1], across=True)[0].tolist() == [5, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.locate([2, 1]), ValueError, "1, which has been evicted"),
        (lambda b: b.locate(8), ValueError, "8, which was never issued"),
        (lambda b: b.locate([2.0]), ValueError, "ids must be integers"),
        (lambda b: b.walk(-1, 0), ValueError, "-1, which was never issued"),
        (lambda b: b.walk(2, 0.5), ValueError, "offsets must be integers"),
        (lambda b: b.walk([2, 3], [1, 2, 3]), ValueError, r"shape \(2,\) and offsets of shape"),
        (lambda b: b.walk(2, 1, across="yes"), TypeError, "across must be True or False"),
    ],
)
def test_bad_input_is_refused(buffer, call, error, message):
    with pytest.raises(error, match=message):
        call(buffer)


@pytest.mark.parametrize("capacity", [15, 16, 17, 256, 4097, 70_000])
def test_environments_that_swell_and_stall_over_many_laps(capacity):
    """A track's tree gains its levels at 16, 256, 4,096 and 65,536 rows."""
    rng, count = np.random.default_rng(capacity), 5
    buffer = ReplayBuffer(capacity, Field((), "int64"), Field((), "int64"), num_envs=count - 1)
    envs, steps = [], np.zeros(count, int)
    for turn in range(14):
        chances = rng.dirichlet(np.full(count, 0.15))
        for env in rng.choice(count, rng.integers(1, capacity // 2 + 9), p=chances).tolist():
            if env == 0:
                buffer.add_episode([0, 1, 2], [0, 0], [0, 0])
                envs += [-1, -1]
            else:
                buffer.add(steps[env], 0, 0, steps[env] + 1, steps[env] % 999 == 0, env=env - 1)
                steps[env] += 1
                envs.append(env - 1)
        if turn == 9:
            buffer._engine.rebuild()
        ids, live = buffer.ids(), np.array(envs[-capacity:])
        for each in [buffer, pickle.loads(pickle.dumps(buffer))]:
            assert (each.locate(ids).env == live).all()
            for own in (ids[live == env] for env in np.unique(live)):
                places = np.arange(len(own)) + (
                    offsets := rng.integers(-len(own), len(own), len(own))
                )
                rows, valid = each.walk(own, offsets, across=True)
                assert (rows == own[places.clip(0, len(own) - 1)]).all()
                assert (valid == ((places >= 0) & (places < len(own)))).all()


def test_the_index_takes_under_16_bytes_a_row():
    buffer = scalar_buffer(100_000, num_envs=8)
    for step in range(40_000):
        buffer.add_vector(
            [step] * 8, [0] * 8, [0] * 8, [step + 1] * 8, *[[step % 500 == 0] * 8] * 2
        )
    rows, used = buffer._engine.usage()
    assert 8 + (68 * used["nodes"] + 36 * used["episodes"]) / rows < 13


@pytest.mark.parametrize("reload", [False, True])
def test_sequences_stop_at_a_mask_that_was_written_in_mid_episode(reload):
    memory = ReplayMemory(5000, (2,), 1)
    memory.add_episode(*numbered_episode(0, 5000))
    memory.terminal_mask[3::4] = 0
    buffer = pickle.loads(pickle.dumps(memory.buffer)) if reload else memory.buffer
    assert set((buffer.sample_sequences(99, 3).ids % 4).tolist()) == {0, 1}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_terminal_step_ends_a_sum_and_not_the_rollout(streamed):
    buffer, flags, rewards = scalar_buffer(), [False, True, True, False], [1, 2, 4, 8]
    if streamed:
        for n, flag in enumerate(flags):
            buffer.extend([n], [0], [rewards[n]], [n + 1], [flag], [n == 3], goes_on=[True])
    else:
        buffer.add_episode(range(5), [0] * 4, rewards, terminated=flags)
    for each in [buffer, pickle.loads(pickle.dumps(buffer))]:
        batch = each.get(each.ids(), n_step=3, gamma=0.5)
        assert batch.reward.tolist() == [2, 2, 4, 8]
        assert batch.discount.tolist() == [0, 0, 0, 0.5]
        assert batch.next_obs.tolist() == [2, 2, 3, 4]
        assert batch.truncated.tolist() == [False, False, False, True]
        assert each.locate(each.ids()).step.tolist() == [0, 1, 2, 3]
        assert each.walk(0, 3) == (3, True)
        assert each.sample_windows(1, 4).terminated.tolist() == [flags]
        assert each.sample_sequences(1, 4).obs.tolist() == [[0, 1, 2, 3, 4]]


def test_an_episode_takes_one_flag_or_one_for_each_step():
    with pytest.raises(ValueError, match=r"terminated has shape \(1,\), expected \(2,\)"):
        scalar_buffer().add_episode([0, 1, 2], [0, 0], [0, 0], terminated=[True])
    with pytest.raises(ValueError, match=r"goes_on has shape \(\), expected \(1,\)"):
        scalar_buffer().extend([0], [0], [0], [1], [True], goes_on=True)
