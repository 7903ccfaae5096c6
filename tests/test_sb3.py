import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import replaymem

from .environments import Wanderer
from .helpers import assert_identical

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
    both = [kind(4, BOX, spaces.Discrete(2), "cpu") for kind in [ours, ours.__base__]]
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
    layout = replaymem.ReplayBuffer.for_env(env, 9)._storage.layout["obs"]
    assert (layout["frame_stack"], layout["stack_axis"]) == (4, 0 if transposed else -1)
    arguments = 400, env.observation_space, env.action_space, "cpu", 2
    both, obs = [ours(*arguments, frame_stack=4), ours.__base__(*arguments)], env.reset()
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
        (BOX, {"alpha": 0.6}, "alpha"),
        (BOX, {"frame_stack": 3}, "frame_stack=3"),
        (BOX, {"store": "uint8"}, "store must be float16"),
        (BOX, {"n_steps": 0}, "n_steps"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(ours, space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(9, space, spaces.Discrete(2), **options)
