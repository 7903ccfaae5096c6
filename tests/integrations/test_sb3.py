import pickle
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import replaymem
from replaymem.blocks import spec_of

from ..support.environments import Echo, Wanderer
from ..support.helpers import assert_frequencies, assert_identical
from ..support.plain_replay import PlainReplay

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
    layout = spec_of(replaymem.ReplayBuffer.for_env(env, 9))["fields"]["obs"]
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


def test_the_model_is_found_once_and_again_if_another_takes_over(sb3, ours, monkeypatch):
    module, searches = sys.modules[ours.__module__], []
    first, second = (dqn(sb3, ours, Constant(), train_freq=1) for _ in range(2))
    find = module._calling_model
    monkeypatch.setattr(module, "_calling_model", lambda: searches.append(1) or find())
    first.learn(3).train(2)
    assert searches == []
    second.replay_buffer = first.replay_buffer
    buffer = second.learn(2).learn(2).replay_buffer.buffer
    assert (searches, buffer.locate(buffer.ids()).step.tolist()) == ([1], [0, 1, 2, 0, 1, 0, 1])


def test_n_step_returns_take_the_models_gamma(sb3, ours, tmp_path):
    model = dqn(sb3, ours, Constant(), {"n_steps": 3}, gamma=0.9).learn(20)
    assert model.replay_buffer.sample(99).discounts.min().item() == pytest.approx(0.729)
    model.save_replay_buffer(tmp_path / "buffer")
    model = dqn(sb3, ours, Constant(), {"n_steps": 3}, gamma=0.5)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(4).replay_buffer.sample(99).discounts.min().item() == 0.125


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored", "ignore::ResourceWarning")
def test_the_models_n_steps_gives_the_stock_buffers_weights(sb3, ours):
    options = {"again": False, "gamma": 0.9, "n_steps": 3}
    model = train(sb3, "DQN", None, replay_buffer_class=ours, **options)
    assert_same_weights(model, train(sb3, "DQN", None, **options))


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"buffer_options": {"n_steps": 3}}])
def test_a_loaded_buffer_takes_the_new_models_n_steps(sb3, ours, options, tmp_path):
    dqn(sb3, ours, Constant()).learn(20).save_replay_buffer(tmp_path / "buffer")
    model = dqn(sb3, ours, Constant(), gamma=0.5, **options)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(4).replay_buffer.sample(99).rewards.max() == 1.75


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_steps": 3, "gamma": 0.5}, r"gamma=0\.5, and the model gamma=0\.9"),
        ({"n_steps": 1}, "n_steps=1, and the model n_steps=3"),
    ],
)
def test_settings_that_contradict_the_model_are_refused(sb3, ours, options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        dqn(sb3, ours, buffer_options=options, gamma=0.9, n_steps=3)
    model = dqn(sb3, ours, gamma=0.9, n_steps=3).learn(4)
    model.replay_buffer_kwargs = options
    model.save(tmp_path / "model")
    model = sb3.DQN.load(tmp_path / "model", model.env)  # one that was saved so still opens
    with pytest.raises(ValueError, match=cause):
        model.learn(4)


def test_a_failed_save_leaves_the_old_file(sb3, ours, tmp_path):
    model, folder = dqn(sb3, ours).learn(8), tmp_path / "new"
    model.save_replay_buffer(str(folder / "buffer"))
    model.learn(8).replay_buffer.unpicklable = (n for n in [])
    with pytest.raises(TypeError, match="pickle"):
        model.save_replay_buffer(folder / "buffer")
    assert [path.name for path in folder.iterdir()] == ["buffer.pkl"]
    model.load_replay_buffer(folder / "buffer")
    assert len(model.replay_buffer.buffer) == 8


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


def td3(sb3, ours, env):
    options = {"buffer_size": 99, "policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}
    return sb3.TD3("MlpPolicy", env, replay_buffer_class=ours, **options)


def demonstration(env, actions):
    source, count = replaymem.ReplayBuffer.for_env(env, 99), len(actions)
    obs = np.zeros((count + 1, *env.observation_space.shape))
    source.add_episode(obs, np.reshape(actions, (count, 1)), np.zeros(count))
    return source


@pytest.mark.parametrize(("bounds", "sign"), [((0, 4), "beyond ±1"), ((0, 1), "all lie within")])
@pytest.mark.parametrize("assigned", [False, True])
def test_a_model_refuses_actions_that_were_not_scaled(sb3, ours, bounds, sign, assigned):
    env = Echo()
    env.action_space = spaces.Box(*bounds, (1,))
    model, actions = td3(sb3, ours, env).learn(3), np.linspace(*bounds, 41)[:, None]
    replay, source = model.replay_buffer, demonstration(env, actions)
    if assigned:
        replay.buffer = demonstration(env, actions)
    else:
        replay.buffer.add_episode(np.zeros((42, 1)), actions, np.zeros(41))
    for use in [model.learn, model.train]:
        with pytest.raises(ValueError, match=f"{sign}.*preload"):
            use(1)
    replay.reset()
    replay.preload(source, actions="scaled")  # the caller's word is taken
    model.train(1)
    replay.buffer = demonstration(env, model.policy.scale_action(actions))
    model.train(1)


def test_preload_scales_actions_as_the_model_does(sb3, ours):
    env = gymnasium.make("Pendulum-v1")
    model, actions = td3(sb3, ours, env), np.float32([[-1.836], [2], [0.3]])
    source = demonstration(env, actions)
    model.replay_buffer.preload(source)
    model.replay_buffer.preload(source, actions="scaled")
    stored = model.replay_buffer.buffer.take(range(6)).action
    assert_identical(stored, np.concatenate([model.policy.scale_action(actions), actions]))
    assert stored[0, 0] == pytest.approx(-0.918)
    assert_identical(source.take(range(3)).action, actions)


@pytest.mark.parametrize("chunk", [1, 50, 9999])
def test_preload_keeps_episodes_and_flags(ours, chunk, monkeypatch):
    monkeypatch.setattr("replaymem.compose.epochs._CHUNK_BYTES", chunk)
    number, rng = replaymem.Field((), "int64"), np.random.default_rng(0)
    source = replaymem.ReplayBuffer(70, number, number, num_envs=3, extras={"a": number})
    for turn in range(25):  # every state is the same, so only the source knows its episodes
        rows, flags = 3 * turn + np.arange(3), rng.random((2, 3)) < 0.15
        source.add_vector([0] * 3, rows, rows, [0] * 3, *flags, extras={"a": rows})
    source.add_episode([0] * 5, range(75, 79), [1] * 4, [False, True, True, False], {"a": [0] * 4})
    replay = ours(99, spaces.Discrete(1), spaces.Discrete(99), "cpu")
    replay.buffer.add([0], [99], 0, [0], False)
    replay.preload(source)
    replay.buffer.add([0], [99], 0, [0], False)

    def episodes(buffer):
        found = [buffer.take(ids) for ids in ids_of_episodes(buffer)]
        parts = [(s.action.ravel(), s.reward, s.terminated, s.truncated) for s in found]
        return sorted(np.stack(part).tolist() for part in parts)

    assert episodes(replay.buffer) == episodes(source) + [[[99], [0], [0], [0]]] * 2


def ids_of_episodes(buffer):
    ids = buffer.ids()
    episode = buffer.locate(ids).episode
    return [ids[episode == first] for first in np.unique(episode)]


def test_preload_takes_any_replay(ours):
    fields = replaymem.Field((2,), "float32"), replaymem.Field((), "int64")
    sources = PlainReplay(9, *fields), replaymem.ReplayBuffer(9, *fields)
    for first, source in zip([0, 10], sources, strict=True):
        for at in range(first, first + 2):
            source.add([at, at], 0, at, [at + 1, at + 1], False)
    replay = ours(8, BOX, spaces.Discrete(2), "cpu")
    replay.preload(replaymem.Mixture(sources))
    assert replay.buffer.get(range(4), n_step=3, gamma=1).reward.tolist() == [1, 1, 21, 11]


def test_a_terminal_step_in_mid_episode_ends_a_sum(ours):
    replay = ours(9, BOX, spaces.Discrete(2), "cpu", n_steps=3, gamma=0.5)
    source = replaymem.ReplayBuffer(9, **replay.buffer.fields)
    obs, flags = np.arange(5).repeat(2).reshape(5, 2), [False, True, False, False]
    source.add_episode(obs, np.zeros((4, 1)), [1, 2, 100, 200], flags)
    replay.preload(source)
    batch = replay._get_samples(np.arange(3))
    assert batch.rewards.ravel().tolist() == [2, 2, 200]
    assert batch.dones.ravel().tolist() == [1, 1, 0]
    assert batch.next_observations[:, 0].tolist() == [2, 2, 4]


def test_preload_transposes_images_and_takes_the_keys_that_it_has(ours):
    image, cost = replaymem.Field((5, 4, 3), "uint8"), {"cost": replaymem.Field((), "float32")}
    source = replaymem.ReplayBuffer(9, {"image": image, **cost}, cost["cost"], extras=cost)
    frames = np.arange(120).reshape(2, 5, 4, 3)
    source.add_episode({"image": frames, "cost": [0, 0]}, [1], [0], extras={"cost": [7]})
    space = spaces.Dict(image=spaces.Box(0, 255, (3, 5, 4), np.uint8))
    replay = ours(9, space, spaces.Discrete(2), "cpu", extras=cost)
    replay.preload(source)
    batch = replay.sample(1)
    assert batch.next_observations["image"][0].tolist() == frames[1].transpose(2, 0, 1).tolist()
    assert batch.extras["cost"].item() == 7


def test_steps_that_form_no_episodes_are_not_preloaded_for_sums(ours):
    single, summing = (ours(999, BOX, spaces.Discrete(2), "cpu", n_steps=n) for n in [1, 3])
    source = replaymem.ReplayBuffer(999, **single.buffer.fields)
    single.preload(source)
    for step in range(200):
        source.add([step, 0], [0], 0, [step + 1, 1e-3], False)
    single.preload(source)
    with pytest.raises(ValueError, match="silent_resets"):
        summing.preload(source)
    assert (len(single.buffer), len(summing.buffer)) == (200, 0)


def test_a_refused_preload_changes_nothing(ours):
    def source(last=0.0, action=0, count=2, width=2):
        fields = replaymem.Field((width,), "float32"), replaymem.Field((), "float32")
        built = replaymem.ReplayBuffer(99, *fields)
        built.add_episode(np.zeros((count + 1, width)), np.zeros(count), np.zeros(count))
        built.add_episode(np.full((2, width), last), [action], [0])
        return built

    replay = ours(9, BOX, spaces.Discrete(2), "cpu", store="float16")
    add(replay, 0, 1)
    for bad, cause in [
        (source(last=1e9), "cannot hold"),
        (source(action=0.5), "action"),
        (source(count=9), "10 steps do not fit"),
        (source(width=3), r"obs has shape \[3\], and this buffer's \[2\]"),
        (replay.buffer, "itself"),
        ("demos.hdf5", "got str"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            replay.preload(bad)
    with pytest.raises(ValueError, match="'env' or 'scaled'"):
        replay.preload(source(), actions="raw")
    assert replay.buffer.locate(replay.buffer.ids()).open.tolist() == [True]


def test_an_intervention_is_stored_scaled_in_place_of_the_policys_action(sb3, ours):
    model = td3(sb3, ours, sb3.common.vec_env.DummyVecEnv([Echo] * 2)).learn(40)
    steps = model.replay_buffer.buffer.take(range(40))
    np.testing.assert_allclose(steps.action.ravel(), steps.reward / 2 - 1, atol=1e-6)


@pytest.mark.parametrize("infos", [{}, {"episode": np.ones(2), "_episode": np.ones(2)}, None])
def test_gymnasiums_infos_are_ignored_unless_time_outs_must_be_read(ours, infos):
    step = np.zeros((2, 2)), np.ones((2, 2)), np.zeros(2), np.ones(2), np.zeros(2, bool), infos
    buffer = ours(8, BOX, spaces.Discrete(2), "cpu", 2, handle_timeout_termination=False)
    buffer.add(*step)
    assert len(buffer.buffer) == 2
    with pytest.raises(ValueError, match="pass handle_timeout_termination=False"):
        ours(8, BOX, spaces.Discrete(2), "cpu", 2).add(*step)


def test_the_model_leaves_other_writers_episodes_open(sb3, ours):
    model, obs = dqn(sb3, ours, Constant()), np.zeros(2)
    buffer = model.replay_buffer.buffer = replaymem.ReplayBuffer.for_env(Constant(), 40, num_envs=2)
    for _ in range(2):
        buffer.add(obs, 0, 10, obs, False, env=1)
        model.learn(4)
    assert buffer.get([0], n_step=2, gamma=1).reward.tolist() == [20]
