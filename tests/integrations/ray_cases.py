"""`ShardedBuffer` on a real Ray. `test_ray.py` runs these in a network namespace."""

import os
import pickle
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from benchmarks.ray_sandbox import local_ray
from examples import actor_learner
from replaymem import Field, Mixture, RateLimit, ReplayBuffer, Text, hindsight
from replaymem.integrations.ray import ShardedBuffer

from ..buffer.test_history import EPISODE, NINE, TERMS, one_episode
from ..support.buffer_model import as_bytes
from ..support.helpers import assert_frequencies, pairs, walk
from ..support.protocol_machine import (
    ALPHA,
    CAPACITY,
    FIELDS,
    OPTIONS,
    Lane,
    Subject,
    check_protocol,
)
from ..support.redis_server import wait_until

pytestmark = pytest.mark.filterwarnings("default")  # Ray has warnings of its own
SCALARS = Field((), "float32"), Field((), "int64")


@pytest.fixture(scope="module", autouse=True)
def ray():
    with local_ray() as ray:
        yield ray


@pytest.fixture
def buffer():
    """One shard with 0>1 up to 5>6, and the other with 100>101 up to 102>103."""
    with ShardedBuffer(40, *SCALARS, num_envs=2, alpha=1, seed=0) as buffer:
        walk(buffer, range(7))
        walk(buffer, range(100, 104), env=1)
        yield buffer


def kill(ray, buffer, shard):
    pid = ray.get(buffer._cluster._actors[shard].__ray_call__.remote(lambda _: os.getpid()))
    os.kill(pid, signal.SIGKILL)


def test_text_reaches_its_shard_and_comes_back():
    with ShardedBuffer(40, *SCALARS, extras={"task": Text()}, num_envs=2) as buffer:
        for task in [["a\0", "\ud800"], "both"]:
            step = [0, 1], [0, 0], [0, 0], [0, 1], [False] * 2, [False] * 2
            buffer.add_vector(*step, extras={"task": task})
        buffer.add_episode([0, 1], [0], [0], extras={"task": "whole"})
        buffer.update([2], extras={"task": "new"})
        found = buffer.take(np.sort(buffer.ids())).extras["task"].tolist()
        assert found == ["a\0", "\ud800", "new", "both", "whole"]


def test_it_holds_what_one_buffer_holds():
    fields = {"image": Field((3, 400), "uint8"), "pair": SCALARS}, Field((), "int64")
    options = {"num_envs": 5, "frame_stack": {"image": 3}, "compress": True}
    options["extras"] = {"env": Field((), "int8")}
    plain, rng = ReplayBuffer(999, *fields, **options), np.random.default_rng(0)

    def obs(steps):
        image = (steps[:, None, None] + np.arange(3)[:, None]).repeat(400, 2)
        return {"image": image, "pair": [steps / 2, steps.tolist()]}

    with ShardedBuffer(999, *fields, shards=3, **options) as sharded:
        steps = np.zeros(5, int)
        for turn in range(30):
            envs = rng.permutation(5)[: rng.integers(1, 6)]
            step = obs(steps[envs]), 10 * turn + envs, envs, obs(steps[envs] + 1)
            flags = rng.random((2, len(envs))) < 0.1
            for each in [plain, sharded]:
                each.add_vector(*step, *flags, envs, {"env": envs})
            steps[envs] += 1
        for each in [plain, sharded]:
            each.add_episode(obs(np.arange(3)), [900, 901], [1, 2], extras={"env": [9, 9]})
            each.relabel(lambda batch: batch.reward + batch.action)
        got, expected = (
            each.get(each.ids()[each.get(each.ids()).action.argsort()], n_step=3)
            for each in [sharded, plain]
        )
    for name in ["obs", "action", "reward", "next_obs", "truncated", "discount", "extras"]:
        assert as_bytes(getattr(got, name)) == as_bytes(getattr(expected, name))


def test_it_draws_and_weighs_as_one_buffer(buffer):
    rows = buffer.get(buffer.ids())
    assert_frequencies(buffer.sample(9000).obs, dict.fromkeys(rows.obs.tolist(), 1))
    priorities = dict(zip(rows.obs.tolist(), [1, 2, 0, 1, 1, 3, 8, 4, 0.5], strict=True))
    buffer.update_priorities(rows.ids, list(priorities.values()))
    batch = buffer.sample(20_000, beta=0.5)
    assert_frequencies(batch.obs[:10_000], priorities)
    expected = [(0.5 / priorities[obs]) ** 0.5 for obs in batch.obs.tolist()]
    np.testing.assert_allclose(batch.weight, expected, rtol=1e-6)
    starts = {start: priorities[start] for start in [0, 1, 2, 3, 100]}
    assert_frequencies(buffer.sample_sequences(9000, 3).obs[:, 0], starts)
    assert_frequencies(buffer.sample_sequences(9000, 3, pad=True).obs[:, 0], priorities)
    walk(buffer, [50, 51])  # it gets the largest priority, which the other shard saw
    assert_frequencies(buffer.sample(9000).obs, priorities | {50: 8})


def test_a_refused_call_changes_no_shard(buffer):
    before = buffer.stats(), buffer.get(buffer.ids()).reward.tolist()
    for call, message in [
        (lambda: buffer.add_vector([0, 0], [0, 0], [0, np.nan], [1, 1], [0, 0], [0, 0]), "reward"),
        (lambda: buffer.update_priorities([0, 1], [5, -1]), "not negative"),
        (lambda: buffer.update_priorities([0, 99], [5, 5]), "never issued"),
        (lambda: buffer.relabel(lambda b: np.where(b.obs > 99, np.nan, 1)), "finite"),
        (lambda: buffer.add_episode([0], [0], [0]), "obs"),
        (lambda: buffer.sample_sequences(1, 7), "7 consecutive steps"),
        (lambda: buffer.sample(1, gamma=2), "gamma"),
        (lambda: ShardedBuffer(9, *SCALARS, shared=True), "shared= is for one machine"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert (buffer.stats(), buffer.get(buffer.ids()).reward.tolist()) == before


def test_a_lost_shard_is_an_error_until_it_is_allowed(ray, buffer, tmp_path):
    buffer.save(tmp_path)
    saved, ids, other = pairs(buffer), buffer.ids(), pickle.loads(pickle.dumps(buffer))
    walk(buffer, [200, 201], env=1)
    kill(ray, buffer, 1)
    for call in [
        lambda: buffer.sample(1),
        lambda: len(buffer),
        lambda: walk(other, [300, 301], env=1),
        lambda: buffer.update_priorities(ids, np.ones(9)),
        lambda: buffer.save(tmp_path),
    ]:
        with pytest.raises(RuntimeError, match="shard 1 was lost"):
            call()
    buffer.allow_loss = True
    assert pairs(pickle.loads(pickle.dumps(buffer))) == saved
    assert other.stats()["restarts"] == 1


def test_an_allowed_loss_comes_back_while_the_other_serves(ray, buffer, tmp_path):
    buffer.allow_loss = True
    buffer.save(tmp_path / "saved")
    saved, old_ids = pairs(buffer), buffer.ids()
    walk(buffer, [7, 8])
    walk(buffer, [200, 201], env=1)
    kill(ray, buffer, 1)
    assert buffer.sample(50).obs.max() < 100
    walk(buffer, [300, 301], env=1)  # waits for the shard
    assert sorted(pairs(buffer)) == sorted([*saved, (7, 8), (300, 301)])
    buffer.update_priorities(old_ids[-3:], [0, 0, 0])
    assert (buffer.stats()["restarts"], buffer.stats()["stale_updates"]) == (1, 3)
    assert len(set(buffer.sample(500).obs)) == 11


def test_a_shard_that_is_slow_to_return_is_not_asked(ray, buffer, tmp_path):
    buffer.save(tmp_path)
    manifest = tmp_path / "manifest.json"
    contents = manifest.read_bytes()
    manifest.unlink()
    os.mkfifo(manifest)  # the restart waits here
    kill(ray, buffer, 1)
    with pytest.raises(RuntimeError, match="shard 1 was lost"):  # and it does not wait for ever
        buffer.sample(1)
    buffer.allow_loss = True
    buffer.sample(1)
    send, asked = buffer._cluster._send, set()
    buffer._cluster._send = lambda *call: (asked.update(call[1]), send(*call))[1]
    buffer.update_priorities(buffer.sample(9).ids, np.ones(9))
    assert asked == {0}
    manifest.write_bytes(contents)
    wait_until(lambda: buffer.sample(50).obs.max() >= 100)


def test_a_shard_takes_no_other_buffers_rows(ray, buffer, tmp_path):
    buffer.allow_loss = True
    buffer.save(tmp_path)
    with ShardedBuffer.load(tmp_path) as other:
        walk(other, [500, 501], env=1)
        other.save(tmp_path)
    kill(ray, buffer, 1)
    assert pairs(buffer) == [(n, n + 1) for n in range(6)]
    assert buffer.sample(0).obs.shape == (0,)


def test_a_retried_add_is_stored_once_even_across_a_restart(ray, buffer, tmp_path, monkeypatch):
    buffer.allow_loss = True
    sent, call = [], buffer._cluster.call
    with monkeypatch.context() as patch:
        patch.setattr(buffer._cluster, "call", lambda *both: sent.append(both) or call(*both))
        walk(buffer, [7, 8])
    call(*sent[0])
    buffer.save(tmp_path / "saved")
    kill(ray, buffer, 0)
    call(*sent[0])
    assert pairs(buffer).count((7, 8)) == 1


def test_a_checkpoint_resumes_the_stream_and_damage_is_refused(buffer, tmp_path):
    for _ in range(2):
        buffer.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    with ShardedBuffer.load(tmp_path) as loaded:
        assert loaded.sample(50).ids.tolist() == buffer.sample(50).ids.tolist()
    with pytest.raises(ValueError, match="closed"):
        loaded.sample(1)
    next(tmp_path.glob("shard-1*")).write_bytes(b"cut")
    with pytest.raises(ValueError, match="damaged"):
        ShardedBuffer.load(tmp_path)


def test_it_takes_copies_and_has_views_and_a_summary(buffer, monkeypatch):
    monkeypatch.setattr("replaymem.compose.epochs._CHUNK_ROWS", 2)
    rows = pairs(buffer)
    assert buffer.extend_from(buffer) == 9
    table = buffer.episodes()
    copies = buffer.view(table.id[table.env < 0], weights=[1, 2])
    assert (sorted(table.length), sorted(pairs(copies))) == ([3, 3, 6, 6], rows)
    assert set(table.id[table.env < 0] % 2) == {0, 1}
    ids = copies.ids()
    weights = 1 + (copies.locate(ids).episode > copies.episodes().id[0])
    assert_frequencies(copies.sample(9999).ids, dict(zip(ids.tolist(), weights, strict=True)))
    assert "up to 40, in 2 shards" in str(buffer)
    buffer.close()
    assert str(copies) == "<view of 2 episodes, weighted, of <ShardedBuffer: closed>>"


def test_it_keeps_to_the_protocol():
    options = {"num_envs": 3, "alpha": ALPHA, **OPTIONS}
    with ShardedBuffer(2 * CAPACITY, *FIELDS, **options) as sharded:

        def emptied():  # new shards would take seconds
            sharded.clear()
            return Subject(sharded, [Lane(sharded, env, env % 2) for env in range(3)])

        check_protocol(emptied, examples=4)


def test_final_steps_are_drawn_evenly_though_rows_are_evicted_on_the_way(buffer, monkeypatch):
    def evicting(ids):
        monkeypatch.undo()
        buffer.clear()
        walk(buffer, range(3), terminated=True)
        walk(buffer, range(100, 104), env=1)
        return buffer.locate(ids)

    monkeypatch.setattr(buffer, "locate", evicting)
    steps = buffer.sample_windows(3000, 2, across=True, finals=True)
    assert_frequencies(steps.obs[:, 0], dict.fromkeys([0, 1, 100, 101], 1))


def test_the_largest_priority_outlasts_a_checkpoint_in_every_shard(buffer, tmp_path):
    buffer.update_priorities([0], [7])
    buffer.save(tmp_path / "saved")
    with ShardedBuffer.load(tmp_path / "saved") as loaded:
        assert loaded.priorities(loaded.extend([8], [0], [0], [9], [0], env=1)).tolist() == [7]


def test_a_history_is_stored_once_in_every_shard(tmp_path):
    with ShardedBuffer(18, NINE, Field((), "int64"), frame_stack=TERMS) as buffer:
        for _ in range(2):
            buffer.add_episode(EPISODE, range(4), range(4))
        buffer.save(tmp_path)
    with ShardedBuffer.load(tmp_path) as loaded:
        assert loaded.get(loaded.ids()).next_obs.tolist() == EPISODE[1:] * 2
        assert loaded.nbytes == 2 * one_episode().nbytes


def test_format_1_opens(data):
    with ShardedBuffer.load(data / "sharded_format_1") as buffer:
        assert pairs(buffer) == [(0, 1), (1, 2), (100, 101)]


def test_actors_feed_a_learner():
    assert 7 < actor_learner.on_ray(actors=2, steps=100) < 10


def test_the_manuals_example(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/scaling.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    (source,) = re.findall(r"```py\n(.*?)```", text, re.DOTALL)
    exec(source, {})


@pytest.mark.parametrize(("env", "reached"), [(1, [7, 103]), (None, [6, 103])])
def test_an_ended_episode_is_not_continued(buffer, env, reached):
    buffer.end_episode(env)
    walk(buffer, [6, 7])
    walk(buffer, [103, 104], env=1)
    windows = dict(pairs(buffer, n_step=2))
    assert [windows[5], windows[102]] == reached


def test_seed_restarts_this_copys_stream_alone(buffer, tmp_path):
    def draws(source):
        return [source.sample(30).ids.tolist() for _ in range(2)]

    other, first = pickle.loads(pickle.dumps(buffer)), draws(buffer)
    buffer.seed(0)
    draws(other)
    assert draws(buffer) == first != draws(buffer)
    buffer.save(tmp_path / "saved")
    with ShardedBuffer.load(tmp_path / "saved") as loaded:
        assert draws(loaded) == draws(buffer)


def twins(**options):
    """A sharded buffer and a plain one with the same rows, whose actions number them."""
    options |= {"num_envs": 3, "extras": {"cost": Field((2,), "float32")}, "summed": ["cost"]}
    fields, rng = ({"at": SCALARS[0], "goal": SCALARS[0]}, SCALARS[1]), np.random.default_rng(0)
    sharded, plain = (
        kind(999, *fields, seed=0, **options) for kind in [ShardedBuffer, ReplayBuffer]
    )
    named = []
    for turn in range(9):
        rows, env = len(plain) + np.arange(rng.integers(1, 9)), turn % 3
        obs, next_obs = ({"at": rows + step, "goal": -np.ones(len(rows))} for step in range(2))
        steps = obs, rows, rows / 2, next_obs, rng.random(len(rows)) < 0.2
        more = {"env": env, "extras": {"cost": rng.random((len(rows), 2))}}
        more["priority"] = None if plain.alpha is None else rows % 4
        named += sharded.extend(*steps, **more).tolist()
        plain.extend(*steps, **more)
    return sharded, plain, np.array(named)


def test_episodes_are_read_and_written_as_in_one_buffer():
    sharded, plain, named = twins()
    rows = np.random.default_rng(0).integers(len(plain), size=(4, 9))
    with sharded:
        values = {"reward": rows * 2.0, "extras": {"cost": np.stack([rows, -rows], -1)}}
        assert sharded.update(named[rows], **values) == plain.update(rows, **values) == 36
        with pytest.raises(ValueError, match="never issued"):
            sharded.update([named[0], 9999], reward=[1, 1])
        for read in [
            lambda each, ids: each.take(ids),
            lambda each, ids: each.get(ids[0], n_step=3),
            lambda each, ids: each.take(ids[0, 0]),
        ]:
            found, expected = read(sharded, named[rows]), read(plain, rows)
            expected.ids = named[expected.ids]
            assert as_bytes(found.as_dict()) == as_bytes(expected.as_dict())
        found, expected = sharded.locate(named[rows]), plain.locate(rows)
        expected.episode = named[expected.episode]
        assert as_bytes(found.as_dict()) == as_bytes(expected.as_dict())
        reached, valid = plain.walk(rows, range(-4, 5), across=True)
        found = sharded.walk(named[rows], range(-4, 5), across=True)
        assert as_bytes(found) == as_bytes((named[reached], valid))
        epoch = list(sharded.epoch(7))
        assert sorted(np.concatenate([batch.ids for batch in epoch])) == sorted(named)
        assert {len(batch) for batch in epoch[:-1]} == {7}


@pytest.mark.parametrize("across", [False, True])
def test_windows_have_the_distribution_and_weights_of_one_buffer(across):
    sharded, plain, named = twins(alpha=1)
    chances = {row: row % 4 for row in plain.ids() if plain.walk(row, 2, across=across)[1]}
    with sharded:
        steps = sharded.sample_windows(
            20_000, 3, before=1, across=across, fields=["action"], beta=1
        )
        assert_frequencies(steps.action[:, 1], chances)
        np.testing.assert_allclose(steps.weight, 1 / (steps.action[:, 1] % 4))
        assert (
            steps.action == plain.walk(steps.action[:, [1]], range(-1, 3), across=across)[0]
        ).all()
        assert (steps.obs, steps.ids.tolist()) == (None, named[steps.action].tolist())
        ids = sharded.sample_ids(20_000, after=2, across=across)[0]
        assert_frequencies(ids, {named[row]: chance for row, chance in chances.items()})
        with pytest.raises(ValueError, match="fields holds"):
            sharded.sample_windows(1, 1, fields=["pixels"])
        with pytest.raises(ValueError, match="has 99 consecutive steps"):
            sharded.sample_windows(1, 99, across=across)


def test_hindsight_and_mixtures_take_a_sharded_buffer():
    sharded, plain, _ = twins()
    with sharded:
        for source in [sharded, Mixture([plain, sharded])]:
            options = {"strategy": "final", "share": 1, "goal": "goal", "achieved": "at"}
            batch = hindsight(source, 99, lambda at, goal: goal - at, terminated_fn=None, **options)
            assert (batch.reward == plain.locate(batch.action).after).all()
        assert source.update(batch.ids, reward=-batch.action) == 99
        assert (source.take(batch.ids).reward == -batch.action).all()


def test_each_shard_takes_its_part_of_the_newest_rows(buffer):
    assert set(buffer.take(buffer.sample_ids(999, newest=3)[0]).obs) == {4, 5, 102}


def test_a_priority_that_comes_with_a_row_reaches_every_shard(buffer):
    buffer.add_vector([50], [0], [0], [51], [0], [0], envs=[0], priority=[900])
    buffer.add(60, 0, 0, 61, False, env=1)
    buffer.add_episode([70, 71], [0], [0], priority=0)
    chances = dict.fromkeys([*range(6), 100, 101, 102], 1) | {50: 900, 60: 900}
    assert_frequencies(buffer.sample(99_999).obs, chances)


def test_options_change_on_loading_and_outlast_a_restart(ray, buffer, tmp_path):
    buffer.save(tmp_path / "saved")
    options = {"capacity": 4, "alpha": None, "num_envs": 4, "allow_loss": True}
    with ShardedBuffer.load(tmp_path / "saved", **options) as loaded:
        walk(loaded, [7, 8], env=3)
        kill(ray, loaded, 0)
        assert pairs(loaded) == [(4, 5), (5, 6), (102, 103), (7, 8)]
        assert (loaded.alpha, loaded.locate(loaded.ids()).env.tolist()) == (None, [0, 0, 1, 3])
        assert loaded.update([8], reward=[1]) == 0  # an id of the shard's earlier life
    with pytest.raises(ValueError, match="limit= is for one machine"):
        ShardedBuffer(9, *SCALARS, limit=RateLimit(1))


def test_steps_that_would_fill_only_some_shards_are_refused():
    with ShardedBuffer(40, *SCALARS) as buffer:
        buffer.add_episode([0, 1], [0], [0])
        with pytest.raises(ValueError, match="num_envs=1 would fill only part of 2 shards"):
            walk(buffer, [5, 6])
        assert pairs(buffer) == [(0, 1)]


def test_a_terminal_step_may_lie_in_mid_episode(buffer):
    buffer.clear()
    flags = [False, True, False]
    buffer.add_episode(range(4), [0] * 3, [1] * 3, terminated=flags)
    buffer.extend(range(3), [0] * 3, [1] * 3, range(1, 4), flags, env=1, goes_on=flags)
    assert buffer.take(buffer.ids()).terminated.tolist() == flags * 2
    assert buffer.locate(buffer.ids()).step.tolist() == [0, 1, 2] * 2


def test_a_vector_step_may_be_of_bfloat16(buffer, extra):
    torch = extra("torch")
    obs = torch.tensor([50, 60], dtype=torch.bfloat16)
    buffer.add_vector(obs, [0, 0], obs, obs + 1, [0, 0], [0, 0], priority=obs)
    assert {(50, 51), (60, 61)} < set(pairs(buffer))


def test_tensors_reach_the_shards_as_arrays(buffer, extra):
    torch = extra("torch")

    class Unsendable(torch.Tensor):
        def __reduce_ex__(self, protocol):
            raise RuntimeError("a shard has no such device")

    two = (torch.tensor([7.0, 8.0], requires_grad=True) * 1).as_subclass(Unsendable)
    buffer.clear()
    buffer.add(two[0], two[0], two[0], two[1], True, priority=two[0])
    buffer.extend(two, two, two, two, [True, True], priority=two)
    buffer.add_episode(two, two[:1], two[:1])
    assert sorted(buffer.get(buffer.ids()).next_obs) == [7, 8, 8, 8]
