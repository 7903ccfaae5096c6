"""Hindsight, priorities and extras under Stable-Baselines3's own algorithms."""

import gymnasium
import numpy as np
import pytest

from replaymem import Field, ReplayBuffer

from ..support.environments import Corridor, Echo, Wanderer
from ..support.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
QUICK = {"learning_rate": 2e-3, "train_freq": 2, "batch_size": 64, "seed": 0, "device": "cpu"}
STEPS = {"steps": Field((), "int64")}


@pytest.fixture
def sb3(extra):
    extra("torch").set_num_threads(1)
    extra("stable_baselines3.common.envs")
    return extra("stable_baselines3")


@pytest.fixture
def ours(extra):
    return extra("replaymem.integrations.sb3")


def resumed(model, env, folder):
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    model = type(model).load(folder / "model", env, device="cpu")
    model.load_replay_buffer(folder / "buffer")
    return model


def last_rewards(model, env, episodes):
    for seed in range(episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, reward, *flags, _ = env.step(model.predict(obs, deterministic=True)[0].item())
            ended = any(flags)
        yield reward


@pytest.mark.slow
def test_hindsight_solves_bit_flipping_across_a_save_and_a_load(sb3, ours, tmp_path):
    env = sb3.common.envs.BitFlippingEnv(12)
    options = {"replay_buffer_class": ours.HerReplayBuffer, "target_update_interval": 200}
    model = sb3.DQN("MultiInputPolicy", env, gamma=0.9, **options, **QUICK).learn(1005)
    model = resumed(model, env, tmp_path).learn(4000, reset_num_timesteps=False)
    assert len(model.replay_buffer.buffer) > 5000
    assert list(last_rewards(model, env, 50)).count(0) >= 45  # by chance, about none


@pytest.mark.parametrize("strategy", ["future", "FINAL", "episode"])
def test_new_goals_are_of_the_episode_and_rewards_see_the_infos(sb3, ours, strategy):
    class Counting(sb3.common.envs.BitFlippingEnv):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, info | {"steps": self.current_step}

        def compute_reward(self, achieved, desired, infos):
            return np.array([100 + info["steps"] for info in infos] if infos is not None else -1.0)

    options = {"goal_selection_strategy": strategy, "copy_info_dict": True, "extras": STEPS}
    options = {"replay_buffer_class": ours.HerReplayBuffer, "replay_buffer_kwargs": options}
    model = sb3.DQN("MultiInputPolicy", Counting(20), learning_starts=99, **options, **QUICK)
    replay = model.learn(60).replay_buffer
    batch, stored = replay.sample(50), replay.buffer.take(range(60))
    assert batch.rewards.ravel().tolist() == [-1] * 10 + (100 + batch.extras["steps"][10:]).tolist()
    for id, goal in zip(batch.ids[10:], batch.observations["desired_goal"][10:], strict=True):
        first = {"future": id, "FINAL": id // 20 * 20 + 19, "episode": id // 20 * 20}[strategy]
        assert (
            goal.tolist() in stored.next_obs["achieved_goal"][first : id // 20 * 20 + 20].tolist()
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"copy_info_dict": True}, "needs extras="),
        ({"n_steps": 3}, "single steps"),
        ({"goal_selection_strategy": "next"}, "must be in"),
    ],
)
def test_hindsight_refuses_what_it_cannot_do(sb3, ours, options, cause):
    env = sb3.common.envs.BitFlippingEnv(3)
    with pytest.raises(ValueError, match=cause):
        ours.HerReplayBuffer(9, env.observation_space, env.action_space, None, **options)


def test_prioritized_dqn_learns_across_a_save_and_a_load(sb3, ours, tmp_path):
    options = {"n_steps": 3, "gamma": 0.9, "target_update_interval": 50, "exploration_fraction": 1}
    model = ours.PrioritizedDQN("MlpPolicy", Corridor(), alpha=0.7, **options, **QUICK).learn(600)
    model = resumed(model, Corridor(), tmp_path).learn(900, reset_num_timesteps=False)
    replay = model.replay_buffer
    assert (replay.buffer.alpha, replay.n_steps, replay.gamma, replay.beta) == (0.7, 3, 0.9, 1)
    assert list(last_rewards(model, Corridor(), 10)) == [1] * 10
    assert replay.sample(200).weights.min() < 0.5
    with pytest.raises(ValueError, match="alpha=None"):
        replay.buffer = ReplayBuffer.for_env(Corridor(), model.buffer_size)


def test_priorities_are_refused_to_an_algorithm_that_would_never_set_them(sb3, ours):
    options = {"replay_buffer_class": ours.ReplayBuffer, "replay_buffer_kwargs": {"alpha": 0.6}}
    with pytest.raises(ValueError, match="DQN sets no priorities: use PrioritizedDQN"):
        sb3.DQN("MlpPolicy", Corridor(), **options)
    own = type("Own", (sb3.DQN,), {"__module__": __name__})("MlpPolicy", Corridor(), **options)
    assert own.replay_buffer.buffer.alpha == 0.6


@pytest.mark.parametrize("name", ["QRDQN", "TQC", "CrossQ"])
def test_priorities_are_refused_to_sb3_contribs_algorithms(ours, extra, name):
    kind, env = getattr(extra("sb3_contrib"), name), Corridor() if name == "QRDQN" else Echo()
    options = {"replay_buffer_class": ours.ReplayBuffer, "replay_buffer_kwargs": {"alpha": 0.6}}
    with pytest.raises(ValueError, match=f"{name} sets no priorities"):
        kind("MlpPolicy", env, buffer_size=9, **options)


def test_a_plain_dqn_draws_evenly_from_a_loaded_buffer_with_priorities(sb3, ours, tmp_path):
    first = ours.PrioritizedDQN("MlpPolicy", Corridor(), **QUICK).learn(4)
    first.replay_buffer.buffer.update_priorities(range(4), [0, 0, 0, 1])
    first.save_replay_buffer(tmp_path / "buffer")
    model, drawn = sb3.DQN("MlpPolicy", Corridor(), **QUICK).learn(2), set()
    model.load_replay_buffer(tmp_path / "buffer")
    sample = model.replay_buffer.sample
    model.replay_buffer.sample = lambda *a, **k: drawn.update((b := sample(*a, **k)).ids) or b
    model.train(1)
    assert drawn == {0, 1, 2, 3}


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_hindsight_refuses_a_model_with_n_steps(sb3, ours):
    env, kind = sb3.common.envs.BitFlippingEnv(3), ours.HerReplayBuffer
    with pytest.raises(ValueError, match="single steps"):
        sb3.DQN("MultiInputPolicy", env, n_steps=3, replay_buffer_class=kind)


def test_a_step_follows_the_weighted_loss_and_sets_the_errors_as_priorities(sb3, ours):
    def trained(kind, alter):
        model = kind("MlpPolicy", "CartPole-v1", learning_starts=99, **QUICK).learn(20)
        batch = source.replay_buffer._get_samples(np.arange(4))
        model.replay_buffer.sample = lambda *_, **__: alter(batch)
        model.policy.optimizer = torch.optim.SGD(model.policy.parameters(), 1)
        model.train(1)
        return model, torch.nn.utils.parameters_to_vector(model.q_net.parameters()).detach()

    def weighted(batch):
        batch.weights = torch.tensor([[3.0], [0], [1], [0]])
        return batch

    import torch

    source = ours.PrioritizedDQN("MlpPolicy", "CartPole-v1", learning_starts=99, **QUICK).learn(20)
    model, actual = trained(ours.PrioritizedDQN, weighted)
    _, repeated = trained(sb3.DQN, lambda b: type(b)(*(part[[0, 0, 0, 2]] for part in b[:5])))
    torch.testing.assert_close(actual, repeated)

    batch = source.replay_buffer._get_samples(np.arange(4))
    ahead = source.q_net_target(batch.next_observations).max(1).values
    values = source.q_net(batch.observations)[range(4), batch.actions.ravel()]
    priorities = np.append(abs(1 + 0.99 * ahead - values).detach(), 1)  # a new row has 1
    ids, weight = model.replay_buffer.buffer.sample_ids(2000, beta=1)
    ratios = [weight[ids == id][0] / weight[ids == 4][0] for id in range(5)]
    np.testing.assert_allclose(ratios, priorities**-0.6, rtol=1e-4)


def test_extras_are_filled_from_the_infos(sb3, ours):
    env = sb3.common.vec_env.DummyVecEnv([Wanderer] * 2)
    options = {"replay_buffer_class": ours.ReplayBuffer, "replay_buffer_kwargs": {"extras": STEPS}}
    replay = sb3.DQN("MlpPolicy", env, **options, **QUICK).learn(150).replay_buffer
    batch = replay.sample(99)
    assert_identical(batch.extras["steps"].numpy(), replay.buffer.locate(batch.ids).step + 1)
    model = sb3.DQN("MlpPolicy", gymnasium.make("CartPole-v1"), **options)
    with pytest.raises(ValueError, match="info of environment 0 has no 'steps'"):
        model.learn(1)
    assert len(model.replay_buffer.buffer) == 0


def test_a_plain_dqn_goes_on_with_priorities(sb3, ours, tmp_path):
    sb3.DQN("MlpPolicy", Corridor(), n_steps=2, **QUICK).save(tmp_path / "model")
    replay = ours.PrioritizedDQN.load(tmp_path / "model", Corridor()).learn(110).replay_buffer
    assert (replay.buffer.alpha, replay.n_steps) == (0.6, 2)
