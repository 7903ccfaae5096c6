import numpy as np
import pytest

from replaymem import Field, ReplayBuffer
from replaymem.integrations.gymnasium import Record

from ..support.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore::DeprecationWarning")


@pytest.fixture
def make(extra):
    library = extra("envpool")
    return lambda name, **options: library.make_gymnasium(name, num_threads=2, **options)


def steps_of(buffer, env):
    ids = buffer.ids()
    return buffer.take(ids[buffer.locate(ids).env == env])


@pytest.mark.parametrize("style", ["send", "step", "dict", "in step"])
def test_each_environment_stores_what_it_gives_alone(make, style):
    options = {"max_episode_steps": 15}
    pool = make("CartPole-v1", num_envs=5, batch_size=5 if style == "in step" else 2, **options)
    buffer = ReplayBuffer.for_env(pool, 9999, extras={"count": Field((), "int32")})
    envs = Record(pool, buffer, extras=lambda info: {"count": info["elapsed_step"]})
    if style == "send":
        envs.async_reset()
    obs, *_, info = envs.recv() if style == "send" else envs.reset()
    while len(buffer) < 400:
        actions = np.int32(obs[:, 0] * 1e4) % 2
        if style == "send":
            envs.send(actions, info["env_id"])
            obs, *_, info = envs.recv()
        elif style == "dict":
            envs.send({"action": actions, "env_id": info["env_id"]})
            obs, *_, info = envs.recv()
        else:
            obs, *_, info = envs.step(actions, info["env_id"] if style == "step" else None)
    assert buffer.stats()["silent_resets"] == 0
    for env in range(5):
        steps, alone = steps_of(buffer, env), make("CartPole-v1", seed=42 + env, **options)
        obs = alone.reset()[0]
        for row in range(len(steps.ids)):
            assert_identical(steps.obs[row], obs[0])
            assert steps.action[row] == np.int32(obs[0, 0] * 1e4) % 2
            obs, reward, terminated, truncated, info = alone.step(steps.action[row : row + 1])
            assert_identical(steps.next_obs[row], obs[0])
            actual = steps.reward, steps.terminated, steps.truncated, steps.extras["count"]
            wanted = reward, terminated, truncated, info["elapsed_step"]
            assert [part[row] for part in actual] == [part[0] for part in wanted]
            obs = alone.reset()[0] if terminated or truncated else obs


@pytest.mark.parametrize("grey", [True, False])
def test_atari_frames_are_stored_once_and_a_lost_life_adds_no_false_step(make, grey):
    pool = make("Breakout-v5", num_envs=2, stack_num=3, gray_scale=grey, episodic_life=True)
    buffer = ReplayBuffer.for_env(pool, 999)
    envs, ends = Record(pool, buffer), 0
    envs.reset()
    for _ in range(100):
        ended = envs.step(np.ones(2, int))[2]
        ends += ended.sum()
    assert ends > 2
    assert len(buffer) == 200 - ends + ended.sum()
    assert buffer.nbytes < 1.2 * len(buffer) * 84 * 84 * (1 if grey else 3)


def test_some_environments_are_reset_alone(make):
    pool = make("CartPole-v1", num_envs=3)
    envs = Record(pool, buffer := ReplayBuffer.for_env(pool, 99))
    envs.reset()
    envs.step({"action": np.zeros(3, np.int32)})
    fresh = envs.reset(np.array([2, 1]))[0]
    envs.step(np.zeros(3, int))
    assert buffer.locate([3, 4, 5]).step.tolist() == [1, 0, 0]
    assert_identical(buffer.take([5, 4]).obs, fresh)
