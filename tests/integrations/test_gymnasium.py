import copy
import os
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from replaymem import Field, ReplayBuffer
from replaymem._options import description
from replaymem._util.nested import map_arrays
from replaymem.blocks import spec_of
from replaymem.integrations.gymnasium import Record

from ..support.environments import Echo, Wanderer
from ..support.helpers import ids_by_episode


def row(obs, action, reward, next_obs, terminated, truncated):
    def plain(value):
        flat = []
        ordered = dict(sorted(value.items())) if isinstance(value, dict) else value
        map_arrays(lambda array: flat.append(np.asarray(array).tobytes()), ordered)
        return tuple(flat)

    flags = bool(terminated), bool(truncated)
    return plain(obs), int(action), float(np.float32(reward)), plain(next_obs), *flags


def stored_episodes(buffer):
    def rows(batch):
        parts = batch.obs, batch.action, batch.reward, batch.next_obs
        parts += batch.terminated, batch.truncated
        return [row(*map_arrays(lambda a, n=n: a[n], parts)) for n in range(len(batch.ids))]

    return sorted(rows(buffer.get(ids)) for ids in ids_by_episode(buffer))


def play_alone(env, seed, actions):
    """The episodes that one environment gives for the actions, by the plain loop."""
    episodes, obs = [[]], copy.deepcopy(env.reset(seed=seed)[0])
    for action in actions:
        next_obs, reward, terminated, truncated, _ = copy.deepcopy(env.step(action))
        episodes[-1].append(row(obs, action, reward, next_obs, terminated, truncated))
        obs = next_obs
        if terminated or truncated:
            obs = copy.deepcopy(env.reset()[0])
            episodes.append([])
    return [episode for episode in episodes if episode]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_each_mode_stores_what_the_environments_give_alone(mode, nested, kind):
    # Gymnasium keeps final_obs uncopied through the reset, so there the array cannot be reused.
    make = partial(Wanderer, nested, reuse=mode != AutoresetMode.SAME_STEP)
    inner = kind([make] * 3, copy=False, autoreset_mode=mode)
    envs = Record(inner, ReplayBuffer.for_env(inner, 1000))
    envs.reset(seed=10)
    rng, taken, resetting = np.random.default_rng(0), [[], [], []], np.zeros(3, bool)
    for _ in range(60):
        actions = rng.integers(3, size=3)
        _, _, terminated, truncated, _ = envs.step(actions)
        for env in np.flatnonzero(~resetting):
            taken[env].append(actions[env])
        ended = terminated | truncated
        by_hand = mode == AutoresetMode.DISABLED or (
            mode == AutoresetMode.NEXT_STEP and kind is SyncVectorEnv and rng.random() < 0.3
        )
        if by_hand and ended.any():
            envs.reset(options={"reset_mask": ended})
        resetting = ended & (mode == AutoresetMode.NEXT_STEP and not by_hand)
    envs.close()
    alone = [play_alone(make(), 10 + env, actions) for env, actions in enumerate(taken)]
    assert stored_episodes(envs.buffer) == sorted(sum(alone, []))  # noqa: RUF017


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_environment(autoreset):
    inner = wrappers.Autoreset(Wanderer(True)) if autoreset else Wanderer(True)
    env = Record(inner, ReplayBuffer.for_env(inner, 100))
    assert isinstance(env, gymnasium.Wrapper)
    env.reset(seed=1)
    actions = [step % 3 for step in range(40)]
    for action in actions:
        if any(env.step(action)[2:4]):
            env.step(0) if autoreset else env.reset()
    assert stored_episodes(env.buffer) == sorted(play_alone(Wanderer(True), 1, actions))


def test_a_natively_vectorized_environment_stores_no_reset():
    inner = gymnasium.make_vec("CartPole-v1", num_envs=4)
    envs = Record(inner, ReplayBuffer.for_env(inner, 1000))
    envs.reset(seed=0)
    for _ in range(100):
        envs.step(np.ones(4, int))
    batch = envs.buffer.get(envs.buffer.ids())
    assert batch.terminated.sum() > 20
    assert (batch.reward == 1).all()
    assert envs.buffer.stats()["silent_resets"] == 0


def test_a_refused_step_does_not_spoil_the_next():
    rewards = iter([np.nan, 1])
    inner = wrappers.TransformReward(Wanderer(), lambda _: next(rewards))
    env = Record(inner, ReplayBuffer.for_env(inner, 9))
    env.reset(seed=0)
    with pytest.raises(ValueError, match="reward must be finite"):
        env.step(0)
    between = env.unwrapped.position.copy()
    env.step(0)
    assert (env.buffer.get([0]).obs == between).all()


def test_wrappers_share_a_buffer_by_number():
    buffer = ReplayBuffer.for_env(Wanderer(), 100, num_envs=2)
    envs = [Record(Wanderer(), buffer, first_env=n) for n in range(2)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    for env in envs * 3:
        env.step(1)
    assert buffer.stats()["silent_resets"] == 0


def test_what_does_not_fit_is_refused_when_built():
    envs, buffer = SyncVectorEnv([Wanderer] * 2), ReplayBuffer.for_env(Wanderer(), 9)
    with pytest.raises(ValueError, match="needs num_envs=2"):
        Record(envs, buffer)
    with pytest.raises(ValueError, match=r"obs has shape \[4\], and the buffer's \[2\]"):
        Record(gymnasium.make("CartPole-v1"), buffer)
    with pytest.raises(TypeError, match="got str"):
        Record("CartPole-v1", buffer)
    with pytest.raises(gymnasium.error.ResetNeeded):
        Record(Wanderer(), buffer).step(0)
    env = Wanderer()
    env.observation_space = spaces.Dict(mission=spaces.Text(9))
    with pytest.raises(TypeError, match=r"obs\['mission'\] is a Text space"):
        ReplayBuffer.for_env(env, 9)
    with pytest.raises(TypeError, match="n_steps"):
        ReplayBuffer.for_env(Wanderer(), 9, n_steps=3)


def test_fields_come_from_the_spaces():
    env = Wanderer(True)
    env.action_space = spaces.MultiDiscrete([[2, 3]])
    assert ReplayBuffer.for_env(env, 9, store="float16").fields == {
        "obs": {
            "pair": (Field((), "int64"), Field((2,), "int8")),
            "position": Field((2,), "float32", "float16"),
        },
        "action": Field((1, 2), "int64"),
        "extras": {},
    }


def stacking(buffer):
    return description.unpack(spec_of(buffer)["fields"]["obs"])[1:]


def stacked():
    return wrappers.FrameStackObservation(Wanderer(), 3)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [lambda makers: makers[0](), SyncVectorEnv, AsyncVectorEnv])
def test_the_stack_depth_is_found(kind):
    env = kind([stacked] * 2)
    assert stacking(ReplayBuffer.for_env(env, 9)) == (3, 0)
    assert stacking(ReplayBuffer.for_env(env, 9, frame_stack=1)) == (1, 0)
    env.close()


def atari(extra, count, **options):
    kind = extra("ale_py.vector_env").AtariVectorEnv
    return kind("breakout", count, max_num_frames_per_episode=400, noop_max=0, **options)


def play_atari_alone(env, seed, actions):
    """ALE in next-step mode, where a reset shows as a stack of zeros."""
    episodes, obs = [[]], env.reset(seed=seed)[0][0]
    for action in actions:
        after, reward, terminated, truncated, _ = env.step(np.array([action]))
        if not (after[0, :3] == obs[1:]).all():
            obs = after[0]
            after, reward, terminated, truncated, _ = env.step(np.array([action]))
        episodes[-1].append(row(obs, action, reward[0], after[0], terminated[0], truncated[0]))
        obs = after[0]
        if terminated[0] or truncated[0]:
            episodes.append([])
    return [episode for episode in episodes if episode]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("batch_size", [3, 2])
@pytest.mark.parametrize("lives", [{}, {"life_loss_info": True}, {"episodic_life": True}])
def test_ale_stores_what_its_environments_give_alone(extra, mode, batch_size, lives):
    inner = atari(extra, 3, autoreset_mode=mode, batch_size=batch_size, **lives)
    atari(extra, 1, autoreset_mode="NextStep" if mode == "SameStep" else "SameStep")
    envs = Record(inner, ReplayBuffer.for_env(inner, 2000))
    assert stacking(envs.buffer) == (4, 0)
    obs, info = envs.reset(seed=5)
    rng, taken, waiting = np.random.default_rng(0), [[], [], []], {}
    for _ in range(250):
        actions = rng.integers(4, size=batch_size)
        waiting |= {env: (a, o) for env, a, o in zip(info["env_id"], actions, obs, strict=True)}
        envs.send(actions)
        obs, *_, info = envs.recv()
        for env, after in zip(info["env_id"], obs, strict=True):
            action, before = waiting.pop(env, (None, None))
            if action is not None and (mode == "SameStep" or (after[:3] == before[1:]).all()):
                taken[env].append(action)
    alone = [play_atari_alone(atari(extra, 1, **lives), 5 + n, taken[n]) for n in range(3)]
    assert sum(map(len, alone)) > 4
    assert stored_episodes(envs.buffer) == sorted(sum(alone, []))  # noqa: RUF017


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_a_forked_copy_of_a_buffer_is_refused():
    buffer = ReplayBuffer.for_env(Wanderer(), 9)
    if (child := os.fork()) == 0:
        try:
            Record(Wanderer(), buffer)
        except ValueError as error:
            os._exit("shared=True" in str(error))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def lake():
    return gymnasium.make("FrozenLake-v1", is_slippery=False)


@pytest.mark.parametrize("vector", [False, True])
def test_a_reset_onto_an_equal_state_ends_the_episode(vector):
    inner = SyncVectorEnv([lake]) if vector else lake()
    env = Record(inner, ReplayBuffer.for_env(inner, 9))
    for actions in [[0], [2, 2]]:
        env.reset()
        for action in actions:
            env.step([action] if vector else action)
    batch = env.buffer.get([0, 1], n_step=3, gamma=0.5)
    assert (batch.next_obs.tolist(), batch.discount.tolist()) == ([0, 2], [0.5, 0.25])
    assert not batch.truncated.any()


def test_a_masked_reset_ends_only_its_own_episodes():
    inner = SyncVectorEnv([lake] * 2)
    envs = Record(inner, ReplayBuffer.for_env(inner, 9, num_envs=3), first_env=1)
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step([2, 2])
    assert envs.buffer.get([0, 1], n_step=3).next_obs.tolist() == [0, 1]


@pytest.mark.parametrize("vector", [False, True])
def test_no_window_passes_over_a_refused_step(vector):
    rewards = iter([1, np.nan, 100])
    inner = wrappers.TransformReward(lake(), lambda _: next(rewards))
    inner = SyncVectorEnv([lambda alone=inner: alone]) if vector else inner
    env, action = Record(inner, ReplayBuffer.for_env(inner, 9)), [0] if vector else 0
    env.reset()
    env.step(action)
    with pytest.raises(ValueError, match="reward must be finite"):
        env.step(action)
    env.step(action)
    assert env.buffer.get([0, 1], n_step=3).reward.tolist() == [1, 100]


def test_an_environment_can_be_reset_after_its_buffer_is_closed():
    with ReplayBuffer.for_env(lake(), 9) as buffer:
        env = Record(lake(), buffer)
    assert env.reset()[0] == 0


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_extras_come_from_the_info_of_the_step_and_never_of_a_reset(mode):
    make = partial(Wanderer, reuse=False)
    env = SyncVectorEnv([make] * 3, autoreset_mode=mode) if mode else wrappers.Autoreset(make())
    buffer = ReplayBuffer.for_env(env, 999, extras={"twice": Field((), "int64")})
    env = Record(env, buffer, extras=lambda info: {"twice": 2 * info["steps"]})
    env.reset(seed=0)
    for _ in range(60):
        env.step(np.ones(3, int) if mode else 1)
    twice, ids = buffer.take(buffer.ids()).extras["twice"], buffer.ids()
    assert twice.tolist() == (2 * buffer.locate(ids).step + 2).tolist()


def test_a_step_whose_extras_fail_ends_the_episode():
    buffer = ReplayBuffer.for_env(Wanderer(), 9, extras={"x": Field((), "int64")})
    env = Record(Wanderer(), buffer, extras=lambda info: {"x": {1: 5}[info["steps"]]})
    env.reset(seed=0)
    env.step(0)
    with pytest.raises(KeyError):
        env.step(0)
    assert buffer.locate(buffer.ids()).open.tolist() == [False]
    with pytest.raises(ValueError, match="no extras to fill"):
        Record(Wanderer(), ReplayBuffer.for_env(Wanderer(), 9), extras=dict)


def test_an_outer_wrappers_info_reaches_the_extras_of_a_last_step():
    inner = SyncVectorEnv([partial(Wanderer, reuse=False)] * 2, autoreset_mode="SameStep")
    buffer = ReplayBuffer.for_env(inner, 99, extras={"length": Field((), "int64")})
    extras = lambda info: {"length": info.get("episode", {"l": [0, 0]})["l"]}  # noqa: E731
    env = Record(wrappers.vector.RecordEpisodeStatistics(inner), buffer, extras=extras)
    env.reset(seed=0)
    for _ in range(6):
        env.step([1, 1])
    first = ids_by_episode(buffer)[0]
    assert buffer.take(first).extras["length"][-1] == len(first)


@pytest.mark.parametrize("style", ["HIL-SERL", "flagged", "LeRobot", "older LeRobot"])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_an_intervention_is_stored_in_place_of_the_policys_action(style, mode):
    make = partial(Echo, style)
    env = SyncVectorEnv([make] * 3, autoreset_mode=mode) if mode else wrappers.Autoreset(make())
    env, given = Record(env, ReplayBuffer.for_env(env, 999)), np.ones(env.action_space.shape)
    env.reset(seed=0)
    for _ in range(60):
        env.step(given)
    steps = env.buffer.take(env.buffer.ids())
    assert steps.action.ravel().tolist() == steps.reward.tolist()
    assert set(steps.reward[steps.terminated]) == {1, 2, 3, 4}
    assert (given == 1).all()


@pytest.mark.parametrize("vector", [False, True])
def test_an_intervention_may_be_nested_or_none(vector):
    class Nested(gymnasium.Wrapper):
        def step(self, action):
            *outcome, info = self.env.step(action["arm"])
            own = info["intervene_action"]
            return *outcome, {} if own is None else {"intervene_action": {"arm": own}}

    env = Nested(Echo("None"))
    env.action_space = spaces.Dict(arm=Echo.action_space)
    env = SyncVectorEnv([partial(copy.deepcopy, env)] * 2) if vector else env
    env = Record(env, ReplayBuffer.for_env(env, 99))
    for seed in range(9):
        env.reset(seed=seed)
        env.step({"arm": np.ones(env.action_space["arm"].shape)})
    steps = env.buffer.take(env.buffer.ids())
    assert steps.action["arm"].ravel().tolist() == steps.reward.tolist() != [1] * len(env.buffer)


@pytest.mark.parametrize("vector", [False, True])
def test_an_intervention_from_inside_a_rescaling_is_refused(vector):
    env, kinds = (SyncVectorEnv([Echo]), wrappers.vector) if vector else (Echo(), wrappers)
    env = kinds.RescaleAction(env, np.float32(-1), np.float32(1))
    env = Record(env, ReplayBuffer.for_env(env, 99))

    def play():
        for seed in range(99):
            env.reset(seed=seed)
            env.step(np.zeros(env.action_space.shape, np.float32))

    with pytest.raises(ValueError, match="put Record inside RescaleAction"):
        play()
    assert not env.buffer.take(env.buffer.ids()).action.any()


def test_inside_other_wrappers_it_stores_the_steps_of_what_it_wraps():
    inner = Record(Wanderer(), ReplayBuffer.for_env(Wanderer(), 99))
    env = wrappers.TimeLimit(wrappers.NormalizeObservation(inner), 1)
    for seed in range(3):
        env.reset(seed=seed)
        env.step(1)
    alone = [play_alone(Wanderer(), seed, [1])[0] for seed in range(3)]
    assert stored_episodes(inner.buffer) == sorted(alone)
