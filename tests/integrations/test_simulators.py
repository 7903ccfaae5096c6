"""`Record` around environments that reset within the step."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

import replaymem as rm
from replaymem.integrations import gymnasium as recording
from replaymem.integrations.gymnasium import Record

from ..support.environments import Wanderer
from .test_gymnasium import play_alone, stored_episodes

ENVS = 3


@pytest.fixture
def torch(extra):
    return extra("torch")


class Simulator:
    """A state is its environment, episode and step. It reuses its tensors, and logs the truth."""

    num_envs = ENVS
    single_observation_space = spaces.Dict(policy=spaces.Box(0, 999, (3,)))
    single_action_space = spaces.Box(-9, 9, (1,))

    def __init__(self, torch, gives_finals=True):
        self.torch, self.gives_finals, self.log, self.extras = torch, gives_finals, [], {}
        self.state, self.rng = torch.zeros(ENVS, 3), np.random.default_rng(0)
        self.state[:, 0] = torch.arange(ENVS)

    def restart(self, envs):
        self.state[envs, 1] += 1
        self.state[envs, 2] = 0

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).get("env_idx", slice(None)))
        return {"policy": self.state}, {}

    def move(self, action):
        before = self.state.clone()
        self.state[:, 2] += 1
        reward = self.torch.tensor(self.rng.integers(9, size=ENVS)).double()
        flags = self.torch.tensor(self.rng.random(ENVS) < 0.2), self.state[:, 2] == 4
        columns = before, action, reward, self.state, *flags
        self.log += zip(*(column.tolist() for column in columns), strict=True)
        action.zero_()
        return reward, *flags

    def expected(self):
        if self.gives_finals:
            return sorted(self.log)
        kept = [row for row in self.log if row[4] or not row[5]]
        return sorted((*row[:3], row[0] if row[4] else row[3], *row[4:]) for row in kept)


class IsaacLab(Simulator, gymnasium.Env):
    """No `VectorEnv`, and its last `final_obs` stays in the extras of later steps."""

    is_vector_env = True

    def step(self, action):
        reward, terminated, truncated = self.move(action)
        if (ended := terminated | truncated).any() and self.gives_finals:
            self.extras["final_obs"] = {"policy": self.state.clone()}
        self.restart(ended)
        return {"policy": self.state}, reward, terminated, truncated, self.extras


class ManiSkill(Simulator, VectorEnv):
    metadata, auto_reset = {"autoreset_mode": AutoresetMode.SAME_STEP}, True

    def step(self, action):
        reward, terminated, truncated = self.move(action)
        info = {"elapsed_steps": self.state[:, 2].int()}
        if (ended := terminated | truncated).any() and self.auto_reset:
            final = {"policy": self.state.clone()}
            self.restart(ended)
            finals = {"final_observation": final, "_final_observation": ended}
            info = {"elapsed_steps": self.state[:, 2].int(), "final_info": info}
            info |= finals if self.gives_finals else {}
        return {"policy": self.state}, reward, terminated, truncated, info


@pytest.fixture(params=["host", "device"])
def build(request, torch):
    def build(env, **options):
        buffer = rm.ReplayBuffer.for_env(env, 9999, **options)
        if request.param == "host":
            return buffer
        return rm.integrations.torch.DeviceBuffer.from_buffer(buffer, "cpu")

    return build


def stored(buffer):
    steps = buffer.take(buffer.ids())
    columns = steps.obs["policy"], steps.action, steps.reward, steps.next_obs["policy"]
    columns += steps.terminated, steps.truncated
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def play(torch, env, steps=30):
    for _ in range(steps):
        env.step(torch.rand(ENVS, 1))


@pytest.mark.parametrize("gives_finals", [True, False])
@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill])
def test_a_simulators_steps_are_stored_and_none_leads_to_a_reset(torch, build, kind, gives_finals):
    simulator = kind(torch, gives_finals)
    wrapper = gymnasium.wrappers.OrderEnforcing if kind is IsaacLab else VectorWrapper
    env = Record(wrapper(simulator), build(simulator, num_envs=ENVS + 1), first_env=1)
    for options in [None, {"env_idx": torch.tensor([1])}, None]:
        env.reset(options=options)
        play(torch, env, 15)
    assert stored(env.buffer) == simulator.expected()
    assert {row[4:] for row in simulator.log} == {(a, b) for a in (0, 1) for b in (0, 1)}

    ids = env.buffer.ids()
    states, where = env.buffer.take(ids).obs["policy"], env.buffer.locate(ids)
    assert where.env.tolist() == (states[:, 0] + 1).tolist()
    assert where.step.tolist() == states[:, 2].tolist()  # so no episode was cut or joined
    assert env.buffer.stats()["silent_resets"] == 0


def test_maniskill_without_its_own_resets_loses_no_time_limit(torch, build):
    simulator = ManiSkill(torch)
    simulator.auto_reset = False
    env = Record(VectorWrapper(simulator), build(simulator))
    env.reset()
    for _ in range(30):
        *_, terminated, truncated, _ = env.step(torch.rand(ENVS, 1))
        env.reset(options={"env_idx": (terminated | truncated).nonzero()[:, 0]})
    assert stored(env.buffer) == simulator.expected()


def test_a_reset_whose_flag_a_wrapper_cleared_still_ends_its_episode(torch, build):
    class Endless(VectorWrapper):
        def step(self, action):
            obs, reward, terminated, truncated, info = self.env.step(action)
            return obs, reward, 0 * terminated, truncated, info

    simulator = ManiSkill(torch)
    env = Record(Endless(simulator), build(simulator))
    env.reset()
    play(torch, env)
    assert stored(env.buffer) == [(*row[:4], False, any(row[4:])) for row in simulator.expected()]


def test_extras_are_tensors_of_the_step_and_not_of_its_reset(torch, build):
    simulator = ManiSkill(torch)
    buffer = build(simulator, extras={"time": rm.Field((), "int64")})
    env = Record(simulator, buffer, extras=lambda info: {"time": info["elapsed_steps"].long()})
    env.reset()
    play(torch, env)
    steps = buffer.take(buffer.ids())
    assert steps.extras["time"].tolist() == steps.next_obs["policy"][:, 2].tolist()


def test_after_a_refused_step_it_goes_on_from_the_right_state(torch, build):
    simulator = IsaacLab(torch)
    env = Record(simulator, build(simulator))
    with pytest.raises(gymnasium.error.ResetNeeded):
        play(torch, env)
    env.reset()
    play(torch, env, 1)
    with pytest.raises(ValueError, match="action has shape"):
        env.step(torch.rand(ENVS, 2))
    del simulator.log[-ENVS:]
    assert not env.buffer.locate(env.buffer.ids()).open.any()
    play(torch, env)
    assert stored(env.buffer) == simulator.expected()


def test_tensors_stay_on_their_device(torch):
    class Unreadable(Simulator, gymnasium.Env):
        is_vector_env, obs = True, {"policy": torch.zeros(ENVS, 3, device="meta")}

        def reset(self, **_):
            return self.obs, {}

        def step(self, action):
            value = action[:, 0]
            info = {"final_observation": self.obs, "_final_observation": value > 0, "cost": value}
            return self.obs, value, value > 0, value.long(), info | {"final_info": {"cost": value}}

    action = torch.zeros(ENVS, 1, device="meta")
    like = Unreadable.obs, action, {"cost": action[:, 0]}
    buffer = rm.integrations.torch.DeviceBuffer.like(*like, capacity=99)
    env = Record(Unreadable(torch), buffer, extras=lambda info: {"cost": info["cost"]})
    env.reset()
    env.step(action)
    assert buffer.sample(5).extras["cost"].is_meta


def wanderers(mode=AutoresetMode.SAME_STEP):
    return SyncVectorEnv([partial(Wanderer, True, reuse=False)] * ENVS, autoreset_mode=mode)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_gymnasiums_environments_fill_a_device_buffer_as_they_do_a_hosts(torch, mode):
    host = rm.ReplayBuffer.for_env(wanderers(), 999)
    device = rm.integrations.torch.DeviceBuffer.from_buffer(host, "cpu")
    env = Record(Record(wanderers(mode), host), device)
    env.reset(seed=0)
    for _ in range(30):
        env.step([0, 1, 2])
    ours, theirs = (
        sorted(zip(batch.next_obs["position"].tolist(), batch.steps.tolist(), strict=True))
        for batch in (device.get(device.ids(), 3), host.get(host.ids(), 3))
    )
    assert ours == theirs
    with pytest.raises(TypeError, match="DeviceBuffer needs a vector environment"):
        Record(Wanderer(True), device)


def test_gymnasiums_same_step_mode_without_final_observations():
    class Forgetful(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    env = Record(Forgetful(wanderers()), rm.ReplayBuffer.for_env(wanderers(), 999))
    env.reset(seed=0)
    for _ in range(60):
        env.step([1] * ENVS)
    expected = []
    for seed in range(ENVS):
        for *steps, last in play_alone(Wanderer(True), seed, [1] * 60):
            ending = [(*last[:3], last[0], *last[4:])] if last[4] else [] if last[5] else [last]
            expected.append(steps + ending)
    assert stored_episodes(env.buffer) == sorted(expected)


def test_a_masked_reset_in_the_same_step_mode_ends_only_its_own_episodes():
    env = Record(wanderers(), rm.ReplayBuffer.for_env(wanderers(), 99))
    env.reset(seed=0)
    assert not np.any(env.step([1] * ENVS)[2:4])
    env.reset(options={"reset_mask": np.array([False, True, False])})
    env.step([1] * ENVS)
    assert env.buffer.locate([3, 4, 5]).step.tolist() == [1, 0, 1]
    env.buffer.close()
    env.reset()


@pytest.mark.parametrize("as_released", [False, True])
def test_a_pickled_wrapper_goes_on(as_released):
    env = Record(wanderers(), rm.ReplayBuffer.for_env(wanderers(), 999))
    obs, _ = env.reset(seed=0)
    if as_released:
        del env._rollout
        env.__class__, env._obs = recording._RecordVector, obs
        env._start()
    env = pickle.loads(pickle.dumps(env))
    for _ in range(20):
        env.step([1] * ENVS)
    alone = [play_alone(Wanderer(True), seed, [1] * 20) for seed in range(ENVS)]
    assert stored_episodes(env.buffer) == sorted(episode for each in alone for episode in each)
