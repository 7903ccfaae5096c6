"""Plain adds leave the index behind. Whatever comes first afterwards must catch it up."""

import copy
import dataclasses
import os

import numpy as np
import pytest

from replaymem import Field, Mixture, ReplayBuffer, hindsight
from replaymem._buffer.backing import mapping
from replaymem._core.store.layout import SIZES
from replaymem.blocks import NEWEST, Arrivals

from ..support.buffer_model import as_bytes
from ..support.saves import contents
from .test_checkpoint import forge
from .test_plain_steps import extend_each

ENVS, CAPACITY = 5, 173
GOALS = dict.fromkeys(["achieved_goal", "desired_goal"], Field(1, "int64"))


def state(values):
    return dict.fromkeys(GOALS, np.reshape(values, (-1, 1)))


def plain(result):
    if dataclasses.is_dataclass(result):
        result = {part.name: getattr(result, part.name) for part in dataclasses.fields(result)}
    return as_bytes(result)


def add_episode(buffer):
    buffer.add_episode(state(range(4)), range(3), np.ones(3))


def extend(buffer):
    buffer.extend(state([1]), [0], [0], state([2]), [False], env=2)


def blocks_since(buffer, mark):
    return buffer._export(lambda export: tuple(copy.deepcopy(b) for b in export.added), mark)


READS = {
    "locate": lambda buffer: buffer.locate(buffer.ids()),
    "walk": lambda buffer: buffer.walk(buffer.ids(), -3),
    "walk across": lambda buffer: buffer.walk(buffer.ids(), 4, across=True),
    "padded windows": lambda buffer: buffer.sample_windows(20, 3, before=2, pad=True),
    "whole windows": lambda buffer: buffer.sample_windows(20, 3),
    "rare windows": lambda buffer: buffer.sample_ids(20, after=25, across=True),
    "sequences": lambda buffer: buffer.sample_sequences(20, 3),
    "mass": lambda buffer: buffer._mass(3, False, None),
    "goals": lambda buffer: hindsight(buffer, 50, lambda a, b: (a - b)[:, 0], terminated_fn=None),
    "episodes": lambda buffer: buffer.episodes(),
    "first steps": lambda buffer: buffer.take(buffer.ids()),
    "checkpoint": contents,
    "add_episode": add_episode,
    "extend": extend,
    "repair": lambda buffer: buffer._engine.rebuild(),
}


class Twins:
    """One is added to plainly, and the other by the general path, which keeps its index."""

    def __init__(self, envs=ENVS, **options):
        self.late, self.prompt = (
            ReplayBuffer(CAPACITY, GOALS, Field((), "int64"), num_envs=envs, seed=0, **where)
            for where in [options, {}]
        )
        self.rng, self.obs = np.random.default_rng(0), np.zeros(ENVS, np.int64)

    def add(self, steps):
        for _ in range(steps):
            envs = self.rng.permutation(ENVS)[: self.rng.integers(ENVS - 1, ENVS + 1)]
            obs, ends = self.obs[envs], self.rng.random(len(envs)) < 0.02 * envs
            values = state(obs), obs, obs, state(obs + 1), ends, np.zeros_like(ends)
            self.late.add_vector(*values, envs=envs)
            extend_each(self.prompt, values, envs)
            self.obs[envs] += 1

    def assert_agree(self, call):
        assert plain(call(self.late)) == plain(call(self.prompt))


@pytest.mark.parametrize("envs", [ENVS, 14 * ENVS, 99])  # with many idle, a call's rows are few
@pytest.mark.parametrize("name", READS)
def test_the_first_call_after_adds_sees_them_all(name, envs):
    twins = Twins(envs)
    for steps in [30, 1, 5, 20, 37, 38, 39, 1, 1, 100, 2]:  # a lap is about 38
        twins.add(steps)
        twins.assert_agree(READS[name])
    twins.assert_agree(READS["locate"])
    twins.assert_agree(READS["walk across"])


@pytest.mark.parametrize("kind", ["episodes", "without"])
def test_a_view_sees_the_adds_since_it_was_made(kind):
    twins = Twins()
    twins.add(50)
    chosen = twins.prompt.episodes()
    chosen = chosen.id[chosen.open][:3]
    late, prompt = (buffer.view(**{kind: chosen}) for buffer in [twins.late, twins.prompt])
    for steps in [1, 5, 9]:
        twins.add(steps)
        assert plain(late.sample_ids(50, after=2)) == plain(prompt.sample_ids(50, after=2))


def test_an_export_since_a_mark_resumes_the_episodes():
    twins = Twins()
    for steps in [30, 1, 20, 3, *[37] * 9]:
        marks = {b: b._export(lambda export: export.mark) for b in [twins.late, twins.prompt]}
        twins.add(steps)
        twins.assert_agree(lambda buffer, marks=marks: blocks_since(buffer, marks[buffer]))


def test_a_remote_episode_does_not_go_on_from_the_row_that_evicted_its_last():
    buffer = ReplayBuffer(4, *[Field((), "int64")] * 2)
    buffer.add_episode([0, 0], [0], [0])
    steps = buffer.take([0])
    for _ in range(4):
        buffer.add(0, 0, 0, 0, False)
    envs, follows, ends, priorities = np.array([[-1], [NEWEST], [True], [0]])
    buffer._add_arrivals(Arrivals(7, 0, steps, envs, follows, ends > 0, priorities + np.inf))
    assert buffer.locate(buffer.ids()).env.tolist() == [0, 0, 0, -1]


@pytest.mark.parametrize("capacity", [64, 200])
def test_one_broken_environment_of_many_is_noticed(capacity):
    buffer = ReplayBuffer(capacity, *[Field((), "int64")] * 2, num_envs=9)
    for _ in range(120):
        buffer.add(0, 0, 0, 1, False)
    with pytest.raises(ValueError, match="silent_resets"):
        buffer.sample(4, n_step=2)


@pytest.mark.linux
def test_an_episode_counts_on_past_32_bits_while_it_lags(tmp_path):
    buffer, start = ReplayBuffer(9, *[Field((), "int64")] * 2), 2**32 - 5
    buffer.add(0, 0, 0, 1, False)
    buffer.save(path := tmp_path / "saved")

    def age(manifest, arrays):
        manifest["counters"].update(tail=start, head=start + 1)
        arrays["episode_step"] += start

    forge(path, age)
    buffer = ReplayBuffer.load(path, directory=tmp_path / "ring")
    file, (tracks, _) = buffer._engine.file, buffer._engine.layout.placement.sections["tracks"]
    reopened = np.int64(start + 1).tobytes()  # loading has ended the episode
    os.pwrite(file.descriptor, reopened, file.offset + tracks + SIZES["Track"])
    for step in range(1, 12):
        buffer.add(step, 0, 0, step + 1, False)
    assert not buffer.take(buffer.ids()).first.any()
    for each in [copy.deepcopy(buffer), buffer]:
        assert each.locate(each.ids()).step.tolist() == list(range(start + 3, start + 12))
    buffer.close()


def nodes_of(buffer):
    return buffer._engine.usage()[1]["nodes"]


def test_a_loop_of_adds_draws_and_saves_never_builds_it(tmp_path):
    twins = Twins(alpha=1)
    twins.add(50)
    batch = twins.late.sample(10, n_step=3)
    twins.late.update_priorities(batch.ids, batch.reward + 1)
    twins.late.save(tmp_path / "saved")
    twins.late.stats()
    Mixture([twins.late], [1]).sample(4)
    assert nodes_of(twins.late) == 0
    twins.late.locate(batch.ids)
    assert nodes_of(twins.late) > 0


@pytest.mark.linux
def test_another_process_catches_it_up_for_all(tmp_path):
    twins = Twins(directory=tmp_path)
    with twins.late, ReplayBuffer.open(tmp_path) as other:
        for steps in [20, 30, 3]:
            twins.add(steps)
            assert as_bytes(READS["walk"](other)) == as_bytes(READS["walk"](twins.prompt))
            twins.assert_agree(READS["locate"])


@pytest.mark.linux
def test_it_never_lags_in_a_directory_that_an_older_release_can_open(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "LATE_INDEX", "text")
    twins = Twins(directory=tmp_path)
    with twins.late:
        twins.add(50)
        assert nodes_of(twins.late) == nodes_of(twins.prompt) > 0
