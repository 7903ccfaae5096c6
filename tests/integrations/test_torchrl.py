import io
import pickle

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, datasets

from ..support.environments import Corridor, Wanderer

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:(torch|tensordict).*",
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:.*experimental",
)


@pytest.fixture
def torch(extra):
    library = extra("torch")
    library.set_num_threads(1)
    library.manual_seed(0)
    return library


@pytest.fixture
def rl(extra, torch):
    for name in ["collectors", "envs", "modules", "objectives", "trainers.algorithms"]:
        extra(f"torchrl.{name}")
    return extra("torchrl")


@pytest.fixture
def ours(extra, rl):
    return extra("replaymem.integrations.torchrl").ReplayBuffer


def collector(rl, make, envs, frames, total, policy=None, **options):
    wrapped = rl.envs.SerialEnv(envs, lambda: rl.envs.GymWrapper(make()))
    env = rl.envs.TransformedEnv(wrapped, rl.envs.StepCounter())
    env.set_seed(0)
    return rl.collectors.Collector(
        env, policy, frames_per_batch=frames, total_frames=total, **options
    )


@pytest.fixture
def batches(rl):
    return [batch.clone() for batch in collector(rl, lambda: Wanderer(reuse=False), 3, 12, 120)]


@pytest.mark.parametrize("flatten", [False, True])
def test_a_sample_is_the_rows_that_were_given(rl, ours, torch, batches, flatten):
    buffer, given = ours(50), torch.cat([batch.reshape(-1) for batch in batches])
    hook = rl.trainers.ReplayBufferTrainer(buffer, 500, flatten_tensordicts=flatten)
    for batch in batches:
        hook.extend(batch.clone())
    sample = hook.sample(None)
    assert (len(buffer), buffer.write_count, sample["index"].min()) == (50, 120, 70)
    given["next", "truncated"] = given["next", "done"] & ~given["next", "terminated"]
    assert set(sample.keys(True, True)) == {*given.keys(True, True), "index"}
    for key, values in given[sample["index"]].items(True, True):
        torch.testing.assert_close(sample[key], values, rtol=0, atol=0)
    steps = buffer.buffer.locate(sample["index"]).step
    assert steps.tolist() == sample["step_count"].ravel().tolist()  # across the batches too


def test_n_step_windows_follow_each_trajectory(rl, ours, torch, batches):
    buffer, given = ours(999, n_step=3, gamma=0.5), torch.cat([b.reshape(-1) for b in batches])
    given["next", "row"] = torch.arange(120)
    for part in given.split(12):
        buffer.extend(part)
    trajectories = given["collector", "traj_ids"]
    for row in buffer.sample(100):
        later = (trajectories == trajectories[row["index"]]) & (
            given["next", "row"] >= row["index"]
        )
        window = given[later][:3]["next"]
        assert row["steps_to_next_obs"] == len(window)
        rewards = window["reward"].ravel() * 0.5 ** torch.arange(len(window))
        torch.testing.assert_close(row["next", "reward"][0], rewards.sum())
        for key in ["observation", "terminated", "done", "row"]:
            assert (row["next", key] == window[-1][key]).all()


def test_equal_states_join_no_two_trajectories(ours, torch, batches):
    steps = batches[0].reshape(-1)[:4].select("action", ("next", "reward"))
    for key in ["observation", ("next", "observation"), ("next", "done")]:
        steps[key] = torch.zeros(4, 1, dtype=torch.bool)
    buffer = ours(99, num_envs=2)
    buffer.extend(steps.reshape(2, 2))
    steps["collector", "traj_ids"] = torch.tensor([0, 1, 2, 1])
    named = ours(99, num_envs=2)
    named.extend(steps)
    assert buffer.buffer.locate(range(4)).episode.tolist() == [0, 0, 2, 2]
    assert named.buffer.locate(range(4)).episode.tolist() == [0, 1, 2, 1]


def test_a_step_of_each_of_many_environments_joins_its_own(ours, torch, extra):
    buffer, zeros = ours(9999, n_step=3, gamma=1), torch.zeros(1100, 1)
    after = {"observation": zeros, "done": zeros.bool(), "reward": torch.arange(1100.0)[:, None]}
    step = extra("tensordict").TensorDict({"observation": zeros, "next": after}, [1100])
    assert [buffer.add(step).shape for _ in range(3)] == [(1100,)] * 3
    sample = buffer.sample(99)
    steps, env = 3 - sample["index"] // 1100, sample["index"] % 1100
    assert sample["next", "reward"].ravel().tolist() == (steps * env).tolist()
    with pytest.raises(ValueError, match="pass it to add"):
        buffer.extend(step.clone().set("observation", zeros + 1))
    with pytest.raises(ValueError, match="needs num_envs=1100"):
        ours(9, n_step=3, num_envs=9).add(step)
    with pytest.raises(ValueError, match="one reward a step"):
        buffer.add(step.set(("next", "agents", "reward"), zeros))


def test_an_entry_that_cannot_be_kept_is_refused(rl, ours, torch, batches):
    buffer = ours(99)
    buffer.extend(batches[0].exclude("collector"))
    for key, value in [("loc", torch.ones(3, 4)), ("mission", "go")]:
        batches[1][key] = value
        with pytest.raises(ValueError, match=rf"ExcludeTransform\('{key}', inverse=True\)"):
            buffer.extend(batches[1])
        buffer.append_transform(rl.envs.ExcludeTransform(key, inverse=True))
    buffer.extend(batches[1])
    assert len(buffer) == 24


def test_a_transform_may_hold_steps_back(rl, ours, batches):
    transform = rl.envs.transforms.MultiStepTransform(9, 1)
    assert not len(ours(9, transform=transform).extend(batches[2]))


def test_bfloat16_is_widened(ours, batches):
    batches[0]["value"] = batches[0]["observation"].bfloat16()
    (buffer := ours(99)).extend(batches[0])
    sample = buffer.sample(9)
    assert (sample["value"] == sample["observation"].bfloat16()).all()


def test_steps_that_are_sums_already_are_not_summed_again(rl, ours, batches):
    summed = rl.data.MultiStep(0.9, 3)(batches[0])
    with pytest.raises(ValueError, match="sums already"):
        ours(99, n_step=3).extend(summed)
    (plain := ours(99)).extend(summed)
    sample = plain.sample(50)
    wanted = summed["steps_to_next_obs"].ravel()[sample["index"]].tolist()
    assert sample["steps_to_next_obs"].tolist() == wanted != [1] * 50
    with pytest.raises(ValueError, match="sums already"):
        ours(plain.buffer, n_step=3).sample(1)


def test_a_recurrent_network_does_not_run_along_a_sample(rl, ours, torch, extra):
    gru = rl.modules.GRUModule(input_size=2, hidden_size=3, in_key="observation", out_key="seen")
    extras = rl.envs.Compose(rl.envs.InitTracker(), gru.make_tensordict_primer())
    env = rl.envs.TransformedEnv(rl.envs.GymWrapper(Wanderer(reuse=False)), extras)
    policy = extra("tensordict.nn").TensorDictSequential(
        gru, rl.modules.RandomPolicy(env.action_spec)
    )
    with torch.no_grad():
        steps = env.rollout(30, policy, break_when_any_done=False)
    (buffer := ours(99, alpha=1)).extend(steps)
    sample = buffer.sample(50)
    with rl.modules.set_recurrent_mode(True):  # as in every loss
        torch.testing.assert_close(gru(sample.clone())["seen"], sample["seen"])
    buffer.update_tensordict_priority(sample.set("td_error", sample["next", "reward"].abs()))


def test_priorities_state_and_emptying(ours, torch, batches):
    buffer = ours(99, alpha=1, beta=1, batch_size=400, seed=0)
    assert buffer.extend(batches[0]).tolist() == list(range(12))
    buffer.update_priority(torch.arange(12), 0.0)
    sample = buffer.sample(2).update({"index": torch.tensor([3, 5])})
    buffer.update_tensordict_priority(sample.set("td_error", torch.tensor([[1.0, 0], [1, 4]])))
    torch.save(buffer.state_dict(), file := io.BytesIO())
    loaded = ours(99, beta=1, batch_size=400)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in [pickle.loads(pickle.dumps(buffer)), buffer, loaded]:
        sample = next(iter(each))
        drawn = zip(sample["index"].tolist(), sample["priority_weight"].tolist(), strict=True)
        assert dict(drawn) == {3: 1, 5: 0.25}
    loaded.empty(empty_write_count=False)
    assert (len(loaded), loaded.write_count) == (0, 12)
    loaded.empty()
    loaded.add(batches[1][0, 0])
    assert (len(loaded), loaded.write_count) == (1, 1)


def test_a_bad_batch_changes_nothing(ours, torch, batches):
    buffer = ours(99)
    with pytest.raises(RuntimeError, match="empty"):
        buffer.sample(1)
    buffer.extend(batches[0])
    batches[1]["next", "reward"][-1, -1] = torch.inf
    batches[2]["observation"] = batches[2]["observation"].double()
    batches[2]["observation"][-1, -1] = 1e300
    for bad, cause in [(1, "not finite"), (2, "cannot hold")]:
        with pytest.raises(ValueError, match=cause):
            buffer.extend(batches[bad])
    with pytest.raises(ValueError, match="extras"):
        buffer.extend(batches[3].exclude("collector"))
    assert len(buffer) == 12


def test_a_dataset_is_drawn_from_through_a_transform(rl, ours):
    buffer = ours(datasets.from_arrays(np.float32([[0], [1]]), [4], [2], [True]))
    sample = buffer.append_transform(rl.envs.RewardScaling(1, 10, [("next", "reward")])).sample(1)
    keys = ["observation", "action", ("next", "observation"), ("next", "reward"), ("next", "done")]
    assert [sample[key].item() for key in keys] == [0, 4, 1, 21, True]
    buffer.transforms.clear()
    buffer.extend(sample)
    assert buffer.buffer.take([1]).reward.tolist() == [21]


def test_a_transforms_state_is_saved_too(rl, ours, torch):
    saved, loaded = (ours(9, transform=rl.envs.RewardScaling(loc, 1)) for loc in [5, 0])
    loaded.load_state_dict(saved.state_dict())
    assert loaded.transforms[0].loc == 5


def test_a_collector_writes_into_it(rl, ours):
    buffer = ours(99)
    list(collector(rl, Corridor, 2, 10, 30, replay_buffer=buffer))
    assert len(buffer) == 30


def test_the_dqn_trainer_learns_across_a_save_and_a_load(rl, ours, torch, extra, tmp_path):
    def trainer(total):
        spec = rl.envs.GymWrapper(Corridor()).action_spec
        q = rl.modules.QValueActor(torch.nn.Linear(6, 2), in_keys=["observation"], spec=spec)
        loss = rl.objectives.DQNLoss(q, action_space=spec, delay_value=True)
        loss.make_value_estimator(gamma=0.9)
        random = rl.modules.EGreedyModule(spec, eps_init=1, eps_end=1)
        policy = extra("tensordict.nn").TensorDictSequential(q, random)
        return q, rl.trainers.algorithms.DQNTrainer(
            collector=collector(rl, Corridor, 2, 50, total, policy),
            total_frames=total,
            frame_skip=1,
            optim_steps_per_batch=20,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters(), 0.02),
            replay_buffer=ours(2000, batch_size=128, alpha=0.6, n_step=2, gamma=0.9, seed=0),
            target_net_updater=rl.objectives.SoftUpdate(loss, tau=0.2),
            greedy_module=random,
            progress_bar=False,
            enable_logging=False,
            save_trainer_file=tmp_path / "saved",
            checkpoint=extra("torchrl.checkpoint").Checkpoint(),
        )

    trainer(200)[1].train()
    q, resumed = trainer(1000)
    assert len(resumed.load_from_file(tmp_path / "saved").replay_buffer) == 200
    resumed.train()
    assert len(resumed.replay_buffer) == 1000
    assert q(torch.eye(6)[:5])[0].argmax(1).tolist() == [1, 0, 0, 1, 0]
    assert resumed.replay_buffer.sample()["priority_weight"].min() < 0.9


def test_a_terminal_step_in_mid_episode_ends_a_sum(ours):
    number = Field((), "float32")
    source = ReplayBuffer(9, number, number, extras={"next": {"row": number}})
    flags, extras = [False, True, False, False], {"next": {"row": range(4)}}
    source.add_episode(range(5), [0] * 4, [1, 2, 100, 200], flags, extras)
    sample = ours(source, n_step=3, gamma=0.5).sample(99)
    keys = ["reward", "terminated", "observation", "row"]
    found = {int(s["index"]): [s["next", key].item() for key in keys] for s in sample}
    assert found == {0: [2, 1, 2, 1], 1: [2, 1, 2, 1], 2: [200, 0, 4, 3], 3: [200, 0, 4, 3]}


LOSSES = [
    "CQL", "CrossQ", "DDPG", "DiscreteCQL", "DiscreteIQL", "DiscreteSAC", "DQN", "IQL", "REDQ",
    "SAC", "TD3", "TD3BC", "TQC",
]  # fmt: skip


@pytest.fixture
def module(extra, torch):
    class Constant(torch.nn.Module):
        def __init__(self, *values):
            super().__init__()
            self.values = torch.nn.Parameter(torch.tensor(values))

        def forward(self, obs, *others):
            return tuple(value + 0 * obs for value in self.values)

    def build(outputs, *inputs):
        kind = extra("tensordict.nn").TensorDictModule
        return kind(Constant(*outputs.values()), ["observation", *inputs], list(outputs))

    return build


def loss_of(name, rl, module, gamma):
    kind, actors = getattr(rl.objectives, f"{name}Loss"), rl.modules
    spec, choice = rl.data.Bounded(-1, 1, (1,)), rl.data.OneHot(2)
    no_entropy = {"alpha_init": 1e-9, "fixed_alpha": True}
    value = module({"state_value": [10.0]})
    if name.startswith("Discrete") or name == "DQN":
        key = "state_action_value" if name == "DiscreteIQL" else "action_value"
        q, options = module({key: [10.0, 10.0 * (name == "DiscreteSAC")]}), {"action_space": choice}
        actor = actors.ProbabilisticActor(
            module({"logits": [0.0, 0.0]}), ["logits"], distribution_class=actors.OneHotCategorical
        )
        parts = {"DiscreteSAC": [actor, q], "DiscreteIQL": [actor, q, value]}.get(name)
        parts = parts or [actors.QValueActor(q, spec=choice)]
        options |= no_entropy | {"num_actions": 2} if name == "DiscreteSAC" else {}
    else:
        q = module({"state_action_value": [10.0] * (9 if name == "TQC" else 1)}, "action")
        actor = actors.ProbabilisticActor(
            module({"loc": [0.0], "scale": [1.0]}),
            ["loc", "scale"],
            spec=spec,
            distribution_class=actors.TanhNormal,
            return_log_prob=name == "REDQ",
        )
        plain = module({"action": [0.0]})
        parts, options = {
            "DDPG": ([plain, q], {}),
            "TD3": ([plain, q], {"action_spec": spec}),
            "TD3BC": ([plain, q], {"action_spec": spec}),
            "IQL": ([actor, q, value], {}),
            "REDQ": ([actor, q], no_entropy | {"min_alpha": 1e-9}),
        }.get(name, ([actor, q], no_entropy))
    loss = kind(*parts, **options)
    loss.make_value_estimator(gamma=gamma)
    return loss


def sample_of(ours, action):
    """Every reward is 1, so with values of 10 and gamma 0.9 the right target is 10 for any n."""
    source = ReplayBuffer(99, Field((1,), "float32"), Field(action.shape, action.dtype))
    source.add_episode(np.zeros((9, 1)), [action] * 8, np.ones(8), terminated=False)
    return ours(source, n_step=5, gamma=0.9).sample(64)


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_has_the_right_target_and_refuses_another_gamma(rl, ours, module, name):
    is_discrete = name.startswith("Discrete") or name == "DQN"
    sample = sample_of(ours, np.int64([1, 0]) if is_discrete else np.float32([0]))
    loss, targets = loss_of(name, rl, module, 0.9), []
    estimate = loss.value_estimator.value_estimate
    loss.value_estimator.value_estimate = lambda *a, **k: (
        targets.append(estimate(*a, **k)) or targets[-1]
    )
    loss(sample.clone())
    np.testing.assert_allclose(targets[0].detach(), 10, rtol=1e-5)
    with pytest.raises(ValueError, match=r"gamma=0\.9, and the loss has gamma=0\.99"):
        loss_of(name, rl, module, 0.99)(sample)


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_the_distributional_loss_too(rl, ours, torch, extra):
    class Peaked(torch.nn.Module):
        def forward(self, obs):
            return torch.tensor([[-9.0], [9], [-9]]).expand(len(obs), 3, 2)

    support, spec = torch.tensor([0.0, 10, 20]), rl.data.OneHot(2)
    q = rl.modules.DistributionalQValueActor(Peaked(), support=support, spec=spec)
    sample, kind = sample_of(ours, np.int64([1, 0])), rl.objectives.DistributionalDQNLoss
    assert kind(q, gamma=0.9)(sample)["loss"] < 1e-3  # all the target's mass lies on 10
    with pytest.raises(ValueError, match="give them the same"):
        kind(q, gamma=0.99)(sample)
