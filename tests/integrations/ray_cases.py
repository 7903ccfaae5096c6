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
from replaymem import Field, ReplayBuffer
from replaymem.integrations.ray import ShardedBuffer

from ..support.buffer_model import as_bytes
from ..support.helpers import assert_frequencies, pairs, walk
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


def test_a_lost_shard_comes_back_while_the_other_serves(ray, buffer, tmp_path):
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
    buffer.sample(1)
    send, asked = buffer._cluster._send, set()
    buffer._cluster._send = lambda *call: (asked.update(call[1]), send(*call))[1]
    buffer.update_priorities(buffer.sample(9).ids, np.ones(9))
    assert asked == {0}
    manifest.write_bytes(contents)
    wait_until(lambda: buffer.sample(50).obs.max() >= 100)


def test_a_shard_takes_no_other_buffers_rows(ray, buffer, tmp_path):
    buffer.save(tmp_path)
    with ShardedBuffer.load(tmp_path) as other:
        walk(other, [500, 501], env=1)
        other.save(tmp_path)
    kill(ray, buffer, 1)
    assert pairs(buffer) == [(n, n + 1) for n in range(6)]
    assert buffer.sample(0).obs.shape == (0,)


def test_a_retried_add_is_stored_once_even_across_a_restart(ray, buffer, tmp_path, monkeypatch):
    sent, call = [], buffer._cluster.call
    with monkeypatch.context() as patch:
        patch.setattr(buffer._cluster, "call", lambda *both: (sent.append(both), call(*both)))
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
