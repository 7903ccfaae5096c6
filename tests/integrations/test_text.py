"""Each integration passes text on, or refuses it by name."""

from importlib import import_module

import numpy as np
import pytest

from replaymem import PrefDB, ReplayBuffer, Text
from replaymem.integrations import prefetch

from ..buffer.test_text import NUMBER, extend, holding, tasks_of

TASKS = np.array(["a\0", "b", "", "d"], object)


def ours(extra, name, needs=None):
    extra(needs or name)
    return import_module(f"replaymem.integrations.{name}")


def check(batch, kind):
    assert isinstance(batch.reward, kind)
    assert batch.extras["task"].dtype == object
    assert (batch.extras["task"] == TASKS[np.asarray(batch.ids)]).all()


def test_text_stays_as_it_is_among_tensors(extra):
    torch, buffer = extra("torch"), holding(TASKS)
    check(buffer.sample(9).torch(), torch.Tensor)
    check(buffer.sample(9).torch(torch.device("cpu")), torch.Tensor)
    check(next(prefetch(buffer, 9, count=1, device="cpu")), torch.Tensor)
    dataset = ours(extra, "torch").ReplayDataset(buffer, 9, count=1)
    [batch] = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1)
    check(batch, torch.Tensor)
    assert buffer.sample_windows(1, 4).torch()[0]["extras"] == {"task": TASKS.tolist()}


def test_pinning_passes_text_by(extra, monkeypatch):
    torch, pinned = extra("torch"), []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(1) or tensor)
    check(holding(TASKS).sample(9).pin_memory(), torch.Tensor)
    assert pinned


def test_and_among_the_arrays_of_jax(extra):
    kind = extra("jax").Array
    check(holding(TASKS).sample(9).jax(), kind)


def test_a_reward_model_is_given_the_text(extra):
    (db := PrefDB(9)).append(*holding(TASKS).sample_windows(2, 4), (1.0, 0.0))

    def reward(clips):
        assert clips["extras"]["task"].tolist() == [TASKS.tolist()]
        return clips["reward"]

    assert float(ours(extra, "torch").preference_loss(reward, db.sample(1))) == pytest.approx(
        np.log(2)
    )


@pytest.mark.parametrize("resident", [False, True])
def test_a_device_sampler_gives_the_text_of_its_rows(extra, staging, resident):
    extras = {"task": Text(), "more": (NUMBER, Text()), "cost": NUMBER}
    twins = [ReplayBuffer(5, NUMBER, NUMBER, extras=extras, summed=["cost"], seed=0) for _ in "ab"]
    sampler = ours(extra, "torch").DeviceSampler(twins[0], "cpu", resident=resident)
    kept = []
    for turn in range(3):
        for buffer in twins:
            values = {"task": TASKS, "more": (range(4), str(turn)), "cost": range(4)}
            buffer.add_episode(range(5), range(4), range(4), extras=values)
            buffer.update([4 * turn], extras={"task": "new", "cost": [9]})
        for draw in [
            lambda source: source.sample((2, 3), n_step=2),
            lambda source: source.sample_windows(3, 2, fields=[("extras", "more")]),
            lambda source: source.sample_sequences(3, 3, pad=True),
        ]:
            kept.append([draw(each) for each in [sampler, twins[1]]])
    for pair in kept:
        found, expected = (batch.map(lambda array: array.tolist()).as_dict() for batch in pair)
        assert found == expected


def test_a_device_buffer_refuses_text(extra, tmp_path):
    kind = ours(extra, "torch").DeviceBuffer
    holding(TASKS).save(tmp_path / "saved")
    for build in [
        lambda: kind(9, NUMBER, NUMBER, {"task": Text()}, num_envs=1, device="cpu"),
        lambda: kind.from_buffer(holding(TASKS), "cpu"),
        lambda: kind.load(tmp_path / "saved", device="cpu"),
    ]:
        with pytest.raises(ValueError, match=r"^extras\['task'\] is a Text, and a DeviceBuffer"):
            build()


def test_so_does_that_for_torchrl(extra):
    with pytest.raises(ValueError, match=r"extras\['task'\] is a Text"):
        ours(extra, "torchrl").ReplayBuffer(holding(TASKS))


def test_and_that_for_stable_baselines(extra):
    kind, box = ours(extra, "sb3", "stable_baselines3").ReplayBuffer, extra("gymnasium").spaces.Box
    with pytest.raises(ValueError, match=r"extras\['task'\] is a Text"):
        kind(16, box(0, 1), box(0, 1), extras={"task": Text()})
    with pytest.raises(ValueError, match=r"extras\['task'\] is a Text"):
        kind(16, box(0, 1), box(0, 1)).buffer = holding(TASKS)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("task", ["both", ["a\0", "b"]])
def test_record_takes_one_text_or_one_for_each_environment(extra, mode, task):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 2}
    env = extra("gymnasium").make_vec("CartPole-v1", 2, "sync", **options)
    buffer = ReplayBuffer.for_env(env, 99, extras={"task": Text()})
    env = ours(extra, "gymnasium").Record(env, buffer, extras=lambda _: {"task": task})
    env.reset(seed=0)
    for _ in range(5):
        env.step(np.zeros(2, int))
    assert tasks_of(buffer)[:8] == ([task] * 2 if isinstance(task, str) else task) * 4


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minari_gets_text_as_infos(extra, tmp_path):
    export, buffer = ours(extra, "minari").export_dataset, holding(["pick", "é"])
    [episode] = export(buffer, "text-v0", root=tmp_path).iterate_episodes()
    assert [text.decode() for text in episode.infos["task"]] == ["pick", "é"]
    extend(buffer, ["a\0"])
    with pytest.raises(ValueError, match="NUL"):
        export(buffer, "text-v1", root=tmp_path)
    assert not (tmp_path / "text-v1").exists()
