import contextlib
import copy
import multiprocessing
import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from replaymem.compat.shared_running_stats import NumpySharedRunningStats, SharedRunningStats

from ..support.helpers import run_python
from ..support.redis_server import free_port, wait_until

FILTER = "main_level.agent.filters.pre_network_filter.observation_filters.observation"


def make(shape=(1,), params=None, clip=None, **options):
    stats = NumpySharedRunningStats("obs", pubsub_params=params, **options)
    stats.set_params(shape, clip)
    return stats


def assert_like_coach(stats, values, epsilon=1e-2):
    """The contract's formulas, on plain sums."""
    values = np.asarray(values, np.float64)
    count = len(values) + epsilon
    mean = values.sum(0) / count
    squares = epsilon + (values**2).sum(0)
    variance = np.maximum((squares - count * mean**2) / max(count - 1, 1), epsilon)
    assert stats.n == pytest.approx(count)
    np.testing.assert_allclose(stats.mean, mean, atol=1e-12)
    np.testing.assert_allclose(stats.var, variance)
    np.testing.assert_allclose(stats.std, np.sqrt(variance))


@given(st.lists(st.integers(0, 5), max_size=5), st.sampled_from([(1,), (3,), (2, 3)]))
def test_the_numbers_are_coachs(sizes, shape):
    values = np.random.default_rng(sum(sizes)).normal(3, size=(sum(sizes), *shape))
    stats = make(shape)
    for batch in np.split(values, np.cumsum(sizes, dtype=int)):
        stats.push(batch)
    assert_like_coach(stats, values)
    assert_like_coach(copy.deepcopy(stats), values)
    assert (stats.shape, stats.pubsub, stats.channel) == (shape, None, "channel-srs-obs")


def test_squares_do_not_wrap_in_the_inputs_dtype():
    stats = make()
    stats.push(np.uint8([[0], [200]]))
    assert stats.std.round(2).tolist() == [141.07]


def test_normalize_clips_only_as_asked():
    for clip, expected in [(None, [-10, 10]), ((None, 2), [-10, 2]), ([-1, None], [-1, 10])]:
        result = make(clip=clip).normalize(np.float32([-1, 1]))
        assert (result.dtype, result.tolist()) == (np.float64, pytest.approx(expected))
    assert make(clip=(None, None)).normalize(1) == pytest.approx([10])


def test_set_params_resets_and_earlier_arrays_stay():
    stats = NumpySharedRunningStats("obs")
    assert stats.n == 0.01
    with pytest.raises(ValueError, match="set_params"):
        stats.push([[1]])
    stats.set_params()
    mean = stats.mean
    stats.push([[5]])
    stats.set_params(np.array([2]))
    assert (mean.tolist(), stats.n, stats.shape) == ([0], 0.01, (2,))


def test_a_bad_batch_changes_nothing():
    stats = make()
    with pytest.raises(AssertionError, match="shape"):
        stats.push([[1, 2]])
    with pytest.raises(ValueError, match="nan"):
        stats.push([[1], [np.nan]])
    assert_like_coach(stats, np.empty((0, 1)))


def test_the_base_is_abstract_and_pushes_locally():
    with pytest.raises(TypeError, match="abstract"):
        SharedRunningStats()
    pushed, members = [], dict.fromkeys(SharedRunningStats.__abstractmethods__)
    type("Mine", (SharedRunningStats,), {**members, "push_val": pushed.append})().push(3)
    assert (pushed, len(members)) == ([3], 11)


@pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")  # plain pickle, as a reference
def test_the_fixture_opens_and_is_written_back_alike(data, tmp_path):
    stats = NumpySharedRunningStats("obs")
    stats.restore_state_from_checkpoint(data / "running_stats", f"{FILTER}.normalize_observation")
    assert_like_coach(stats, np.arange(12).reshape(4, 3))
    stats.save_state_to_checkpoint(tmp_path, "again")
    written = (tmp_path / "again.srs").read_bytes()
    old = pickle.loads(next((data / "running_stats").iterdir()).read_bytes())
    new = pickle.loads(written)
    assert [(key, type(value)) for key, value in new.items()] == [
        (key, type(value)) for key, value in old.items()
    ]
    for key, value in old.items():
        np.testing.assert_allclose(new[key], value, rtol=1e-14)
    assert b"numpy._core" not in written
    stats.push([[1, 1, 1]])
    assert_like_coach(stats, [*np.arange(12).reshape(4, 3), [1, 1, 1]])


@pytest.mark.parametrize("prefix", [3, "3", "model", "2_Step-5.ckpt.a.b", "inner/model"])
@pytest.mark.parametrize("values", [[[1e9], [1e9 + 2]], [[0]] * 9])
def test_a_checkpoint_round_trips(tmp_path, prefix, values):
    stats, restored = make(epsilon=1e-20), make(epsilon=1e-20)
    stats.push(values)
    stats.save_state_to_checkpoint(tmp_path, prefix)
    restored.restore_state_from_checkpoint(tmp_path, prefix)
    for each in [stats, restored]:
        each.push(values)
    np.testing.assert_allclose(restored.var, stats.var, rtol=1e-12)


def test_whole_parts_match_and_the_largest_number_wins(tmp_path):
    names = [
        "9_Step-9.ckpt.x.obs",
        "10_Step-1.ckpt.x.obs",
        "20_x.obs2",
        "10_Step-1.ckpt.x.obs.next",
        "2_y",
    ]
    for number, name in enumerate(names):
        stats = make()
        stats.push(np.zeros((number, 1)))
        stats.save_state_to_checkpoint(tmp_path, name)
    for prefix, count in [("x.obs", 1), ("x.obs2", 2), ("y", 4), ("9_Step-9.ckpt", 0)]:
        stats.restore_state_from_checkpoint(tmp_path, prefix)
        assert int(stats.n) == count
    with pytest.raises(ValueError, match=r"no \.srs file for the prefix 'ob'"):
        stats.restore_state_from_checkpoint(tmp_path, "ob")
    shutil.copy(tmp_path / "2_y.srs", tmp_path / "2_other.y.srs")
    with pytest.raises(ValueError, match="ambiguous"):
        stats.restore_state_from_checkpoint(tmp_path, "y")


@pytest.mark.parametrize("contents", [os.getcwd, [1], {"_mean": 1}, None])
def test_a_bad_checkpoint_changes_nothing(tmp_path, contents):
    (tmp_path / "bad.srs").write_bytes(pickle.dumps(contents))
    stats = make()
    with pytest.raises(ValueError, match=r"bad\.srs"):
        stats.restore_state_from_checkpoint(tmp_path, "bad")
    assert stats.n == 0.01


@pytest.fixture
def shared(redis_server):
    with contextlib.closing(make((2,), redis_server.params, timeout=20)) as stats:
        yield stats


def _publish(params, values, barrier, results):
    with contextlib.closing(make((2,), params)) as stats:
        barrier.wait()
        for batch in values:
            stats.push(batch)
        wait_until(lambda: stats.n > 300)
        results.put(SimpleNamespace(n=stats.n, mean=stats.mean, var=stats.var, std=stats.std))


def test_processes_agree_with_one_pass(redis_server):
    values = np.random.default_rng(0).normal(size=(3, 20, 5, 2))
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(3, timeout=60), context.Queue()
    arguments = [(redis_server.params, part, barrier, results) for part in values]
    workers = [context.Process(target=_publish, args=each) for each in arguments]
    for worker in workers:
        worker.start()
    for _ in workers:
        assert_like_coach(results.get(timeout=60), values.reshape(-1, 2))
    for worker in workers:
        worker.join()


def test_old_and_new_workers_mix(shared, redis_server):
    with redis.Redis("127.0.0.1", redis_server.port) as old, old.pubsub() as listener:
        old.publish("channel-srs-obs", pickle.dumps(np.float32([[1, 2]])))
        listener.subscribe("channel-srs-obs")
        listener.get_message(timeout=10)
        shared.push(np.int16([[3, 4]]))
        heard = pickle.loads(listener.get_message(timeout=10)["data"])
    assert (heard.dtype, heard.tolist()) == (np.int16, [[3, 4]])
    wait_until(lambda: shared.subscriber.applied == 2)
    assert_like_coach(shared, [[1, 2], [3, 4]])


def test_junk_is_counted_logged_and_skipped(shared, caplog):
    junk = [b"", b"junk", *map(pickle.dumps, [os.getcwd, np.ones(7), np.array([[np.nan, 1]])])]
    for message in junk:
        shared.pubsub.redis_connection.publish(shared.channel, message)
    with pytest.raises(ValueError, match="nan"):
        shared.push([[np.nan, 1]])
    shared.push([[1, 2]])
    wait_until(lambda: shared.subscriber.applied)
    assert shared.subscriber.rejected == len(junk) == len(caplog.records)
    assert "getcwd, which is not allowed" in caplog.text
    assert_like_coach(shared, [[1, 2]])


def test_workers_recover_when_the_server_restarts(shared, redis_server):
    for number in range(1, 4):
        shared.push([[number, 0]])
        wait_until(lambda number=number: shared.subscriber.applied == number)
        redis_server.kill()
        redis_server.start()
    assert_like_coach(shared, [[1, 0], [2, 0], [3, 0]])


def test_an_unreachable_server_is_an_error(redis_server):
    absent = SimpleNamespace(redis_address="127.0.0.1", redis_port=free_port())
    with pytest.raises(ConnectionError, match=f"127.0.0.1:{absent.redis_port}"):
        make(params=absent)
    with contextlib.closing(make(params=redis_server.params, timeout=0.3)) as stats:
        redis_server.freeze()
        with pytest.raises(ConnectionError, match=f"127.0.0.1:{redis_server.port}"):
            stats.push([[1]])
        with pytest.raises(ConnectionError):
            make(params=redis_server.params, timeout=0.3)
        redis_server.kill()
        with pytest.raises(ConnectionError):
            stats.push([[1]])


def test_close_stops_the_thread(shared):
    thread = shared.subscriber
    assert (thread.daemon, thread.is_alive()) == (True, True)
    shared.close()
    assert not thread.is_alive()
    with pytest.raises(ValueError, match="closed"):
        shared.push([[1, 2]])


@pytest.mark.posix
def test_a_forked_child_subscribes_anew(redis_server):
    source = """
        import os, sys, time, types
        from replaymem.stats import NumpySharedRunningStats
        params = types.SimpleNamespace(redis_address="127.0.0.1", redis_port=int(sys.argv[1]))
        stats = NumpySharedRunningStats("obs", pubsub_params=params)
        stats.set_params()
        if os.fork() == 0:
            stats.push([[1]])
        else:
            os.wait()
        while stats.n < 1:
            time.sleep(0.01)
        print(stats.n)
    """
    assert run_python(source, redis_server.port) == "1.01\n1.01\n"


def test_pushing_more_than_redis_will_queue_loses_nothing(redis_server):
    with contextlib.closing(make((84, 84, 4), redis_server.params, timeout=20)) as stats:
        stats.push(np.ones((1300, 84, 84, 4), np.uint8))
        for _ in range(100):
            stats.push(np.ones((32, 84, 84, 4), np.uint8))
        wait_until(lambda: stats.n > 4500)


def test_the_later_step_of_one_checkpoint_number_wins(tmp_path):
    stats = make((1,))
    for step in [100, 20]:
        stats.push([[step]])
        stats.save_state_to_checkpoint(tmp_path, f"3_Step-{step}.ckpt.x")
    stats.restore_state_from_checkpoint(tmp_path, "x")
    assert stats.n == 1.01


def test_crossed_clip_values_are_refused():
    with pytest.raises(ValueError, match="low at most high"):
        make((1,)).set_params([1], (5, -5))
