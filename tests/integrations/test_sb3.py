import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import replaymem

from ..support.environments import Wanderer
from ..support.helpers import assert_frequencies, assert_identical

BOX = spaces.Box(-9, 9, (2,))


@pytest.fixture
def sb3(extra):
    library = extra("stable_baselines3")
    extra("torch").set_num_threads(1)
    return library


@pytest.fixture
def ours(sb3):
    return replaymem.integrations.sb3.ReplayBuffer


def dict_env():
    space = spaces.Dict(position=BOX, side=spaces.Discrete(2))
    observe = lambda obs: {"position": obs.copy(), "side": int(obs[0] > 0)}  # noqa: E731
    return wrappers.TransformObservation(Wanderer(), observe, space)


CASES = {
    "DQN": ("DQN", "MlpPolicy", lambda: gymnasium.make("CartPole-v1", max_episode_steps=15)),
    "SAC": ("SAC", "MlpPolicy", lambda: gymnasium.make("Pendulum-v1", max_episode_steps=15)),
    "TD3": ("TD3", "MlpPolicy", lambda: gymnasium.make("Pendulum-v1", max_episode_steps=15)),
    "dict": ("DQN", "MultiInputPolicy", dict_env),
    "discrete": ("DQN", "MlpPolicy", lambda: gymnasium.make("FrozenLake-v1", max_episode_steps=9)),
}


def train(sb3, case, folder, again=True, **options):
    """Through two environments, VecNormalize, time-outs, a wrap, a second learn and a reload."""
    name, policy, make = CASES[case]
    vec = sb3.common.vec_env
    env = vec.DummyVecEnv([make] * 2)
    if case != "discrete":  # SB3 itself fails on those
        keys = ["position"] if case == "dict" else None
        env = vec.VecNormalize(env, clip_reward=1, norm_obs_keys=keys)
    options |= {"buffer_size": 71, "learning_starts": 20, "batch_size": 16, "train_freq": 1}
    options |= {"policy_kwargs": {"net_arch": [16]}, "seed": 3, "device": "cpu"}
    model = getattr(sb3, name)(policy, env, **options).learn(120)
    if again:
        model.learn(60)
        model.save(folder / "model")
        model.save_replay_buffer(folder / "buffer")
        model = getattr(sb3, name).load(folder / "model", env, device="cpu")
        model.load_replay_buffer(folder / "buffer")
        model.learn(60, reset_num_timesteps=False)
    return model


def assert_same_weights(model, stock):
    for ours, theirs in zip(model.policy.parameters(), stock.policy.parameters(), strict=True):
        assert_identical(ours.detach().numpy(), theirs.detach().numpy())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("case", CASES)
def test_training_ends_with_the_stock_buffers_weights(sb3, ours, case, tmp_path):
    model = train(sb3, case, tmp_path, replay_buffer_class=ours)
    assert isinstance(model.replay_buffer.buffer, replaymem.ReplayBuffer)
    assert model.replay_buffer.buffer.stats()["added"] == 240
    assert_same_weights(model, train(sb3, case, tmp_path))


@pytest.mark.parametrize("case", ["DQN", "SAC"])
def test_n_step_returns_normalize_each_reward_as_the_stock_buffer_does(sb3, ours, case):
    options = {"replay_buffer_class": ours, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.9}}
    model = train(sb3, case, None, again=False, gamma=0.9, **options)
    assert_same_weights(model, train(sb3, case, None, again=False, gamma=0.9, n_steps=3))


@pytest.mark.filterwarnings("ignore:The last trajectory", "ignore::ResourceWarning")
def test_optimize_memory_usage_changes_nothing(sb3, ours, tmp_path):
    model = train(sb3, "DQN", tmp_path, replay_buffer_class=ours, optimize_memory_usage=True)
    assert_same_weights(model, train(sb3, "DQN", tmp_path))


def add(buffer, obs, next_obs, reward=1.0, done=False, info=None):
    states = (np.full((1, 2), state, np.float32) for state in [obs, next_obs])
    buffer.add(*states, np.array([0]), np.array([reward]), np.array([done]), [info or {}])


def test_no_window_crosses_a_reset_that_has_no_flag(ours):
    buffer = ours(9, BOX, spaces.Discrete(2), "cpu", n_steps=3, gamma=0.5)
    add(buffer, 0, 1)
    add(buffer, 5, 6, reward=100)
    batch = buffer._get_samples(np.array([0]))
    assert (batch.rewards.item(), batch.discounts.item(), batch.dones.item()) == (1, 0.5, 0)


@pytest.mark.parametrize("handled", [True, False])
def test_a_time_out_is_done_only_if_not_handled(ours, handled):
    buffer = ours(9, BOX, spaces.Discrete(2), "cpu", handle_timeout_termination=handled)
    add(buffer, 0, 1, done=True, info={"TimeLimit.truncated": True})
    assert buffer.sample(1).dones.item() == (not handled)


def test_positions_follow_the_stock_buffer_through_a_reset_and_a_pickle(sb3, ours):
    both = [kind(4, BOX, spaces.Discrete(2), "cpu") for kind in [ours, ours.__bases__[-1]]]
    for step in range(20):
        seen = []
        for buffer in both:
            if step == 7:
                buffer.reset()
            add(buffer, step, step + 1)
            np.random.seed(step)
            seen.append((buffer.pos, buffer.full, buffer.sample(8).observations.tolist()))
        assert seen[0] == seen[1]
        both[0] = pickle.loads(pickle.dumps(both[0]))


def test_a_checkpoint_can_take_the_buffers_place(ours, tmp_path):
    first, second = (ours(4, BOX, spaces.Discrete(2), "cpu", store="float16") for _ in range(2))
    add(first, 0.1, 1)
    first.buffer.save(tmp_path / "buffer")
    second.buffer = replaymem.ReplayBuffer.load(tmp_path / "buffer")
    assert second.sample(1).observations[0, 0].item() == np.float16(0.1)
    with pytest.raises(ValueError, match="capacity=4, and this one needs 5"):
        ours(5, BOX, spaces.Discrete(2)).buffer = first.buffer


@pytest.mark.parametrize("transposed", [False, True])
def test_real_atari_frames_come_back_exactly_in_a_seventh_of_the_bytes(
    sb3, ours, extra, transposed
):
    gymnasium.register_envs(extra("ale_py"))
    extra("cv2")
    vec, make = sb3.common.vec_env, extra("stable_baselines3.common.env_util").make_atari_env
    env = vec.VecFrameStack(make("PongNoFrameskip-v4", 2, seed=0), 4)
    env = vec.VecTransposeImage(env) if transposed else env
    layout = replaymem.ReplayBuffer.for_env(env, 9)._spec["fields"]["obs"]
    assert (layout["frame_stack"], layout["stack_axis"]) == (4, 0 if transposed else -1)
    arguments = 400, env.observation_space, env.action_space, "cpu", 2
    both, obs = [ours(*arguments, frame_stack=4), ours.__bases__[-1](*arguments)], env.reset()
    for _ in range(200):
        next_obs, rewards, dones, infos = env.step(np.array([2, 3]))
        for buffer in both:
            buffer.add(obs, next_obs, np.array([2, 3]), rewards, dones, infos)
        obs = next_obs
    batches = [(np.random.seed(0), buffer.sample(64))[1] for buffer in both]
    for got, expected in zip(batches[0][:5], batches[1][:5], strict=True):
        assert_identical(got.numpy(), expected.numpy())
    assert 7 * both[0].buffer.nbytes < 2 * both[1].observations.nbytes


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (spaces.Tuple([BOX]), {}, "observation_space is a Tuple"),
        (spaces.Dict(inner=spaces.Dict(a=BOX)), {}, r"observation_space\['inner'\] is a Dict"),
        (spaces.Text(5), {}, "observation_space is a Text"),
        (BOX, {"frame_stack": 3}, "frame_stack=3"),
        (BOX, {"store": "uint8"}, "store must be float16"),
        (BOX, {"n_steps": 0}, "n_steps"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(ours, space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(9, space, spaces.Discrete(2), **options)


def dqn(sb3, ours, env="CartPole-v1", buffer_options=None, **options):
    options |= {"replay_buffer_class": ours, "replay_buffer_kwargs": buffer_options or {}}
    return sb3.DQN("MlpPolicy", env, buffer_size=40, device="cpu", **options)


class Constant(gymnasium.Env):
    observation_space, action_space = BOX, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), 1.0, False, False, {}


def test_each_reset_by_the_model_ends_the_episode(sb3, ours):
    model = dqn(sb3, ours, Constant(), train_freq=1).learn(2).learn(2)
    model.learn(1, reset_num_timesteps=False)
    model.set_env(Constant())
    buffer = model.learn(1, reset_num_timesteps=False).replay_buffer.buffer
    assert buffer.get(buffer.ids(), n_step=9, gamma=1).reward.tolist() == [2, 1, 3, 2, 1, 1]


def test_n_step_returns_take_the_models_gamma(sb3, ours, tmp_path):
    model = dqn(sb3, ours, Constant(), {"n_steps": 3}, gamma=0.9).learn(20)
    assert model.replay_buffer.sample(99).discounts.min().item() == pytest.approx(0.729)
    model.save_replay_buffer(tmp_path / "buffer")
    model = dqn(sb3, ours, Constant(), {"n_steps": 3}, gamma=0.5)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(4).replay_buffer.sample(99).discounts.min().item() == 0.125


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_settings_that_the_model_and_the_buffer_disagree_on_are_named(sb3, ours):
    with pytest.warns(UserWarning, match=r"gamma=0\.5, and the model has gamma=0\.9"):
        dqn(sb3, ours, buffer_options={"n_steps": 3, "gamma": 0.5}, gamma=0.9)
    with pytest.warns(UserWarning, match="the model's n_steps=3 is ignored"):
        dqn(sb3, ours, n_steps=3)


@pytest.mark.parametrize("steps", [1, 7, 8, 43])
def test_every_preloaded_step_is_drawn_evenly(ours, steps):
    buffer = ours(40, BOX, spaces.Discrete(2), "cpu", n_envs=4)
    obs = np.arange(steps + 1).repeat(2).reshape(-1, 2)
    buffer.buffer.add_episode(obs, np.zeros((steps, 1)), np.zeros(steps))
    np.random.seed(0)
    drawn = buffer.sample(4000).observations[:, 0].numpy()
    assert_frequencies(drawn, dict.fromkeys(range(max(steps - 40, 0), steps), 1))


@pytest.mark.parametrize("case", CASES)
def test_a_buffer_built_for_the_same_spaces_can_take_its_place(sb3, ours, case):
    name, policy, make = CASES[case]
    options = {"buffer_size": 41, "learning_starts": 9, "batch_size": 8, "seed": 0, "device": "cpu"}
    options |= {"policy_kwargs": {"net_arch": [8]}, "replay_buffer_class": ours}
    models = []
    for replaced in [False, True]:
        env = sb3.common.vec_env.DummyVecEnv([make] * 2)
        model = getattr(sb3, name)(policy, env, **options)
        if replaced:
            model.replay_buffer.buffer = replaymem.ReplayBuffer.for_env(env, 40, num_envs=3)
        models.append(model.learn(60))
    assert_same_weights(*models)


def test_preloaded_actions_that_are_not_scaled_are_named(sb3, ours):
    model = sb3.TD3("MlpPolicy", "Pendulum-v1", buffer_size=9, replay_buffer_class=ours)
    model.replay_buffer.buffer.add_episode(np.zeros((2, 3)), [[2.0]], [0])
    model.set_logger(sb3.common.logger.Logger(None, []))
    with pytest.warns(UserWarning, match="scale_action"):
        model.train(1)


@pytest.mark.parametrize("infos", [{}, {"episode": np.ones(2), "_episode": np.ones(2)}, None])
def test_gymnasiums_infos_are_ignored_unless_time_outs_must_be_read(ours, infos):
    step = np.zeros((2, 2)), np.ones((2, 2)), np.zeros(2), np.ones(2), np.zeros(2, bool), infos
    buffer = ours(8, BOX, spaces.Discrete(2), "cpu", 2, handle_timeout_termination=False)
    buffer.add(*step)
    assert len(buffer.buffer) == 2
    with pytest.raises(ValueError, match="pass handle_timeout_termination=False"):
        ours(8, BOX, spaces.Discrete(2), "cpu", 2).add(*step)


def test_a_buffer_of_actions_within_narrow_bounds_is_named(ours):
    buffer, rng = ours(99, BOX, spaces.Box(0, 1, (1,)), "cpu"), np.random.default_rng(0)
    scaled, raw = (replaymem.ReplayBuffer(99, **buffer.buffer.fields) for _ in range(2))
    for other, low in [(scaled, -1), (raw, 0)]:
        other.add_episode(np.zeros((51, 2)), rng.uniform(low, 1, (50, 1)), np.zeros(50))
    buffer.buffer = scaled
    with pytest.warns(UserWarning, match="scale_action"):
        buffer.buffer = raw


def test_the_model_leaves_other_writers_episodes_open(sb3, ours):
    model, obs = dqn(sb3, ours, Constant()), np.zeros(2)
    buffer = model.replay_buffer.buffer = replaymem.ReplayBuffer.for_env(Constant(), 40, num_envs=2)
    for _ in range(2):
        buffer.add(obs, 0, 10, obs, False, env=1)
        model.learn(4)
    assert buffer.get([0], n_step=2, gamma=1).reward.tolist() == [20]
