"""Pickles that the real Stable-Baselines3 wrote."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from replaymem import Field, datasets
from replaymem.cli import main
from replaymem.datasets import steps as stepping

from ..support.helpers import assert_identical
from .layouts import expected, flat, loaded, play, write_sb3

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
WIDTH = 3000  # so that the states stay in the file


@pytest.fixture
def sb3(extra):
    return extra("stable_baselines3")


@pytest.mark.parametrize("block", [3, 1000])
@pytest.mark.parametrize("size", [4, 11, 20])
@pytest.mark.parametrize("lean", [False, True])
def test_each_environments_steps_come_back_in_order(sb3, lean, size, block, tmp_path, monkeypatch):
    monkeypatch.setattr(stepping, "_BLOCK_ROWS", block)
    ends = [[1, 1, 1, 1, 0], [1, 1, 0]] if lean else [[1, 0, 0, 1, 0], [0, 1, 1]]
    played = [play([3, 1, 4, 1, 2], ends[0], WIDTH), play([5, 5, 1], ends[1], WIDTH)]
    box = spaces.Box(0, 1, (WIDTH,))
    stock = sb3.common.buffers.ReplayBuffer(
        2 * size, box, spaces.Box(-1, 1), "cpu", 2, lean, not lean
    )
    rows = {name: np.stack([flat(each)[name] for each in played], 1) for name in flat(played[0])}
    rows["timeouts"][-1] = False  # those episodes are still open
    for obs, action, reward, terminal, timeout, next_obs in zip(*rows.values(), strict=True):
        infos = [{"TimeLimit.truncated": flag} for flag in timeout]
        stock.add(obs, next_obs, action, reward, terminal | timeout, infos)
    sb3.common.save_util.save_to_pkl(tmp_path / "buffer.pkl", stock)

    buffer, kept = datasets.load(tmp_path / "buffer.pkl"), size - (lean and size <= 11)
    assert buffer.locate(buffer.ids()).env.tolist() == [0, 1] * min(kept, 11)
    for env, episodes in enumerate(played):
        steps = expected(episodes[:-1], finals=not lean) + expected(episodes[-1:])
        assert loaded(buffer, ids=buffer.ids()[env::2]) == steps[-kept:]


def test_a_models_buffer_with_hindsight_loads_and_is_inspected(sb3, tmp_path, capsys):
    from stable_baselines3.common.envs import BitFlippingEnv

    env = sb3.common.vec_env.DummyVecEnv([lambda: BitFlippingEnv(4)] * 2)
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "buffer_size": 99, "seed": 0}
    model = sb3.DQN("MultiInputPolicy", env, learning_starts=99, **options).learn(40)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    stock, steps = model.replay_buffer, datasets.load(tmp_path / "buffer.pkl").take(range(40))
    for key, array in stock.next_observations.items():
        assert_identical(steps.next_obs[key], array[:20].reshape(40, -1))
    assert_identical(steps.action, stock.actions[:20].reshape(40, 1))
    assert main(["inspect", str(tmp_path / "buffer.pkl"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["terminated"] == (stock.dones * (1 - stock.timeouts)).sum()


class Noted(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=50))
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


@pytest.mark.parametrize("kind", ["stock", "lean", "ours"])
def test_a_pendulums_actions_and_time_limits_come_back(sb3, extra, kind, tmp_path, capsys):
    envs, path = [Noted(), Noted()], tmp_path / "buffer.pkl"
    ours = extra("replaymem.integrations.sb3").ReplayBuffer if kind == "ours" else None
    model = sb3.SAC(
        "MlpPolicy",
        sb3.common.vec_env.DummyVecEnv([lambda env=env: env for env in envs]),
        buffer_size=340,
        learning_starts=999,
        optimize_memory_usage=kind == "lean",
        replay_buffer_class=ours,
        replay_buffer_kwargs={"handle_timeout_termination": False},
    )
    model.learn(2 * 210).save_replay_buffer(path)
    with pytest.raises(ValueError, match=r"from -2 to 2.*actions='env'.*actions='scaled'"):
        datasets.load(path)
    buffer = datasets.load(path, actions="env", last="repeat")
    steps, turns = buffer.take(buffer.ids()), 170 - (kind == "lean")
    assert_identical(
        steps.action, np.stack([env.actions[-turns:] for env in envs], 1).reshape(-1, 1)
    )
    assert buffer.locate(buffer.ids()).env.tolist() == [0, 1] * turns
    assert (steps.terminated.sum(), steps.truncated.sum()) == (0, 10)
    assert main(["convert", str(path), f"{path}.npz", "--actions=scaled", "--last=repeat"]) == 0
    scaled = datasets.load(f"{path}.npz").take(buffer.ids()).action
    np.testing.assert_allclose(2 * scaled, steps.action, atol=1e-6)
    assert main(["inspect", str(path)]) == 0
    assert "10: 0 terminated, 10 truncated" in capsys.readouterr().out


def test_actions_that_were_never_scaled_are_not_unscaled(tmp_path):
    changes = {"action_space": spaces.Box(-2, 2), "actions": np.full((11, 1, 1), 1.5)}
    with pytest.raises(ValueError, match="beyond ±1, so none was scaled"):
        datasets.load(write_sb3(tmp_path / "buffer.pkl", play(), **changes), actions="env")


@pytest.mark.parametrize("width", [2, WIDTH])
def test_our_own_class_gives_episodes_that_were_added_in_any_way(sb3, extra, width, tmp_path):
    ours = extra("replaymem.integrations.sb3").ReplayBuffer
    box, extras = spaces.Box(0, 1, (width,)), {"cost": {"at": Field((), "int64")}}
    held = ours(99, spaces.Dict(x=box), spaces.Box(-1, 1), "cpu", 2, extras=extras)
    for episode in (episodes := play(width=width)):
        steps = {"x": episode.obs}, episode.action, episode.reward, episode.terminated
        held.buffer.add_episode(*steps, {"cost": {"at": range(len(episode.action))}})
    sb3.common.save_util.save_to_pkl(tmp_path / "buffer.pkl", held)
    buffer = datasets.load(tmp_path / "buffer.pkl")
    assert loaded(buffer, "x") == expected(episodes)
    assert_identical(
        buffer.take(buffer.ids()).extras["cost"]["at"], buffer.locate(buffer.ids()).step
    )
