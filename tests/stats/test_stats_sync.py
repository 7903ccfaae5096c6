import contextlib
import copy
import multiprocessing
import time

import numpy as np
import pytest
import redis

from replaymem import RunningStats

from ..support.helpers import assert_identical, assert_moments, run_python
from ..support.redis_server import RedisServer, free_port, wait_until

VALUES = np.random.default_rng(0).normal(1000, size=(3, 40, 5, 2))


def test_syncing_again_counts_nothing_twice(redis_server):
    workers = [RunningStats(2), RunningStats(2)]
    for worker, values in zip(workers, VALUES, strict=False):
        worker.update(values[:10, 0])
    for worker in workers * 3:
        worker.sync(redis_server.url)
    assert [worker.count for worker in workers] == [20, 20]
    assert_moments(workers[0], VALUES[:2, :10, 0].reshape(-1, 2))
    assert_identical(workers[0].var, workers[1].var)


def _work(url, batches, barrier, results):
    stats = RunningStats(2)
    for number, batch in enumerate(batches):
        if number in (10, 20):  # the server is killed at the first, and is back by the second
            barrier.wait()
        stats.update(batch)
        with contextlib.suppress(ConnectionError):
            stats.sync(url)
    barrier.wait()
    stats.sync(url)
    results.put(stats)


def test_processes_agree_with_one_pass_though_the_server_restarts(redis_server):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(len(VALUES) + 1, timeout=60), context.Queue()
    workers = [
        context.Process(target=_work, args=(redis_server.url, batches, barrier, results))
        for batches in VALUES
    ]
    for worker in workers:
        worker.start()
    barrier.wait()
    redis_server.kill()
    wait_until(lambda: barrier.n_waiting == len(workers))
    redis_server.start()
    barrier.wait()
    barrier.wait()
    for _ in workers:
        assert_moments(results.get(timeout=60), VALUES.reshape(-1, 2))
    for worker in workers:
        worker.join()


def test_a_survivor_restores_a_dead_workers_samples(redis_server):
    dead, survivor, late = RunningStats(2), RunningStats(2), RunningStats(2)
    dead.update(VALUES[0, 0])
    dead.sync(redis_server.url)
    survivor.sync(redis_server.url)
    redis_server.kill()
    redis_server.start()
    survivor.sync(redis_server.url)
    late.sync(redis_server.url)
    assert_moments(late, VALUES[0, 0])


@pytest.mark.parametrize("lost", ["counts", "values"])
def test_an_evicted_key_is_put_back(redis_server, lost):
    stats, late = RunningStats(2), RunningStats(2)
    stats.update(VALUES[0, 0])
    with redis.Redis("127.0.0.1", redis_server.port) as client:
        stats.sync(client, "obs")
        assert client.delete(f"replaymem:stats:1:{{obs}}:{lost}")
        stats.sync(client, "obs")
        late.sync(client, "obs")
    assert_moments(late, VALUES[0, 0])


def test_a_worker_restarted_from_an_old_file_counts_nothing_twice(redis_server, tmp_path):
    stats = RunningStats(2)
    stats.update(VALUES[0, 0])
    stats.save(tmp_path / "stats")
    stats.update(VALUES[0, 1])
    stats.sync(redis_server.url)
    for number, restarted in enumerate([RunningStats.load(tmp_path / "stats"), copy.copy(stats)]):
        restarted.update(VALUES[0, 2 + number])
        restarted.sync(redis_server.url)
    stats.sync(redis_server.url)
    assert_moments(stats, VALUES[0, :4].reshape(-1, 2))


@pytest.mark.posix
def test_forked_workers_count_what_they_inherit_once(redis_server):
    source = """
        import os, sys, replaymem
        stats = replaymem.RunningStats(())
        stats.update([1, 2])
        for value in [3, 4]:
            if os.fork() == 0:
                stats.update([value])
                stats.sync(sys.argv[1])
                os._exit(0)
            os.wait()
        stats.update([5])
        stats.sync(sys.argv[1])
        print(stats.count, round(float(stats.mean), 9))
    """
    assert run_python(source, redis_server.url) == "5 3.0\n"


def test_names_are_apart_and_shapes_must_agree(redis_server):
    stats, other = RunningStats(2), RunningStats((1, 2))
    stats.update(VALUES[0, 0])
    other.update([[[1, 2]]])
    stats.sync(redis_server.url, "a")
    with pytest.raises(ValueError, match=r"shape \[2\], and these have \[1, 2\]"):
        other.sync(redis_server.url, "a")
    other.sync(redis_server.url, "b")
    stats.sync(redis_server.url, "a")
    assert (stats.count, other.count) == (5, 1)


def test_junk_on_the_server_is_refused(redis_server):
    stats = RunningStats(2)
    with redis.Redis("127.0.0.1", redis_server.port) as client:
        client.hset("replaymem:stats:1:{default}:counts", "stranger", 3)
        client.hset("replaymem:stats:1:{default}:values", "stranger", "junk")
        with pytest.raises(
            ValueError, match=f"cannot sync 'default' at 127.0.0.1:{redis_server.port}"
        ):
            stats.sync(client)
    assert stats.count == 0


def test_an_absent_server_is_named_without_its_password():
    port = free_port()
    with pytest.raises(ConnectionError, match=f"Redis at 127.0.0.1:{port}") as caught:
        RunningStats(2).sync(f"redis://:secret@127.0.0.1:{port}")
    assert "secret" not in str(caught.value)


def test_a_silent_server_times_out(redis_server):
    redis_server.freeze()
    started = time.monotonic()
    with pytest.raises(ConnectionError, match="Timeout"):
        RunningStats(2).sync(redis_server.url, timeout=0.2)
    assert time.monotonic() - started < 30


def test_an_empty_worker_does_not_claim_the_shape(redis_server):
    RunningStats(7).sync(redis_server.url)
    stats = RunningStats(2)
    stats.update(VALUES[0, 0])
    stats.sync(redis_server.url)
    assert stats.count == 5


def test_a_cluster_serves_as_one_server_does(program, tmp_path):
    program("redis-server")
    options = ["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"]
    server = RedisServer(tmp_path, *options, "--cluster-port", str(free_port()))
    try:
        with redis.Redis("127.0.0.1", server.port) as node:
            node.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
            wait_until(lambda: b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO"))
        workers = RunningStats(), RunningStats()
        workers[0].update([1, 2])
        workers[1].update([6])
        with redis.RedisCluster("127.0.0.1", server.port) as cluster:
            for stats in workers * 2:
                stats.sync(cluster)
            assert [(stats.count, stats.mean) for stats in workers] == [(3, 3)] * 2
            server.kill()
            with pytest.raises(ConnectionError, match="could not use Redis"):
                workers[0].sync(cluster)
    finally:
        server.kill()
