"""Restarts, exits and other upsets that could lose a step or hang a program."""

import copy
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq

import replaymem as rm
from replaymem import RateLimit, Text
from replaymem.blocks import NO_ROW, Arrivals
from replaymem.remote import answers, client, cutting, sender, wire
from replaymem.remote.tickets import Ticket

from ..support.helpers import pairs, run_python, scalar_buffer, walk
from ..support.redis_server import wait_until


@pytest.fixture
def restart(stack):
    def serve_anew(server, buffer):
        server.close()
        return stack.enter_context(rm.serve(buffer, ticket=server.ticket))

    return serve_anew


@pytest.mark.parametrize("method", ["flush", "close"])
def test_an_idle_actor_sends_what_a_restart_has_lost(link, restart, method, monkeypatch):
    monkeypatch.setattr(sender, "_BRIEF_PATIENCE", 60)
    server, remote = link(buffer := scalar_buffer())
    walk(remote, [0, 1])
    remote.flush()
    saved = copy.copy(buffer)
    walk(remote, [1, 2, 3])
    remote.flush()
    restart(server, saved)
    getattr(remote, method)()
    assert pairs(saved) == pairs(buffer)


def test_a_step_is_counted_as_lost_once(link, restart):
    server, remote = link(buffer := scalar_buffer(99), backlog=2)
    walk(remote, [0, 1])
    remote.flush()
    saved = copy.copy(buffer)
    for added in [6, 11, 16]:
        walk(remote, range(6))
        remote.flush()
        server = restart(server, buffer := copy.copy(saved))
        remote.flush()
        assert remote.lost == added - len(buffer) > 0


def test_copies_agree_on_ids_and_no_two_servers_share_any(link, restart, monkeypatch):
    monkeypatch.setattr(client, "_LIVES", 1)
    server, remote = link(buffer := scalar_buffer())
    walk(buffer, [0, 1])
    with copy.copy(remote) as worker:
        server = restart(server, buffer)
        ids = worker.ids()
    assert remote.get(ids).next_obs == 1
    restart(server, buffer)
    assert remote.update(ids, reward=[1]) == 0


def test_an_actor_whose_running_twin_went_further_is_refused(link, restart):
    """As when a virtual machine is cloned. Its next steps would pass for stored ones."""
    server, remote = link(buffer := scalar_buffer())
    walk(remote, [0, 1])
    remote.flush()
    writer, one = remote._sender.outbox.writer, np.ones(1)
    buffer._add_arrivals(Arrivals(writer, 5, buffer.take([0]), [0], [NO_ROW], one > 0, one))
    restart(server, buffer)
    walk(remote, [1, 2])
    for call in [remote.flush, remote.close]:
        with pytest.raises(ValueError, match="a copy of a running one"):
            call()


@pytest.mark.linux
@pytest.mark.parametrize("order", [1, -1])
def test_a_spool_and_its_copy_store_every_step_once(link, restart, tmp_path, order, monkeypatch):
    monkeypatch.setattr(sender, "_SPOOL_PATIENCE", 0)
    server, _ = link(buffer := scalar_buffer(99))
    original, twin = spools = tmp_path / "original", tmp_path / "twin"
    with rm.connect(server.ticket, original) as remote:
        server.close()
        walk(remote, [0, 1, 2])
        shutil.copytree(original, twin)
        walk(remote, [2, 3, 4])
    with rm.connect(server.ticket, twin) as remote:
        walk(remote, [2, 7, 8, 9])
    restart(server, buffer)
    monkeypatch.undo()
    for spool in spools[::order]:
        with rm.connect(server.ticket, spool) as remote:
            remote.flush()
            assert remote.lost == 0
    assert sorted(pairs(buffer)) == [(0, 1), (1, 2), (2, 3), (2, 7), (3, 4), (7, 8), (8, 9)]
    lengths = buffer.episodes().length.tolist()
    assert lengths == ([4, 3] if order == 1 else [2, 3, 2])


@pytest.mark.linux
def test_a_spool_counts_what_a_save_from_before_its_last_openings_lacks(link, restart, tmp_path):
    server, _ = link(buffer := scalar_buffer(99))
    for opening in range(5):
        with rm.connect(server.ticket, tmp_path / "spool", backlog=4) as remote:
            walk(remote, range(3 * opening, 3 * opening + 4))
            remote.flush()
        if opening == 0:
            saved = copy.copy(buffer)
    restart(server, saved)
    with rm.connect(server.ticket, tmp_path / "spool") as remote:
        remote.flush()
        assert remote.lost == 8
    assert [obs for obs, _ in pairs(saved)] == [0, 1, 2, 11, 12, 13, 14]
    assert saved.episodes().length.tolist() == [3, 1, 3]


@pytest.mark.linux
@pytest.mark.parametrize("contents", [None, b"", b"odd", b"\xff" * 16, bytes(32)])
def test_a_spool_without_its_writers_names_is_refused(link, tmp_path, contents):
    server, _ = link(scalar_buffer())
    with rm.connect(server.ticket, tmp_path) as remote:
        walk(remote, [0, 1])
    assert (tmp_path / "writers").read_bytes()[:8] == bytes(8)
    (tmp_path / "writers").unlink()
    if contents is not None:
        (tmp_path / "writers").write_bytes(contents)
    with pytest.raises(ValueError, match="writers is missing or damaged; give the spool a new"):
        rm.connect(server.ticket, tmp_path)


def test_many_large_texts_go_in_smaller_parcels(link, monkeypatch):
    monkeypatch.setattr(wire, "MOST_REQUEST_BYTES", 1 << 16)
    monkeypatch.setattr(cutting, "_MOST_CHARACTERS", 1 << 13)
    _, remote = link(buffer := scalar_buffer(99, extras={"task": Text()}))
    texts = [chr(0x1F600 + n) * 2000 for n in range(40)]
    remote.add_episode(range(41), [0] * 40, [0] * 40, extras={"task": texts})
    remote.flush()
    assert buffer.episode(0).extras["task"].tolist() == texts


def test_an_actor_hears_of_progress_under_a_rate_limit(link, monkeypatch):
    monkeypatch.setattr(answers, "_TURN", 0)
    _, remote = link(buffer := scalar_buffer(99, limit=RateLimit(1)))
    remote.extend(range(9), [0] * 9, [0] * 9, range(1, 10), [False] * 9)
    wait_until(lambda: remote.unsent == 9 - len(buffer) < 9)
    buffer.sample(9)
    remote.flush()
    assert buffer.episodes().length.tolist() == [9]


def test_a_client_with_no_step_left_closes_without_its_server(link):
    server, remote = link(scalar_buffer(), timeout=1e6)
    server.close()
    remote.end_episode()
    remote.close()


def test_closing_ends_a_read_and_refuses_other_threads_adds(link, restart):
    server, remote = link(buffer := scalar_buffer(), timeout=1e6)
    server.close()
    walk(remote, [0, 1])
    with ThreadPoolExecutor(2) as pool:
        reading, _ = pool.submit(len, remote), pool.submit(remote.close)
        wait_until(lambda: remote._sender._is_closing)
        try:
            for call in [reading.result, lambda: walk(remote, [1, 2])]:
                with pytest.raises(ValueError, match="closed"):
                    call()
        finally:
            restart(server, buffer)
    assert pairs(buffer) == [(0, 1)]


def test_a_server_can_be_closed_in_a_pause(link, restart, monkeypatch):
    server, remote = link(buffer := scalar_buffer())
    store, has_come = buffer._add_arrivals, threading.Event()
    with buffer.paused(), monkeypatch.context() as patches:
        patches.setattr(type(buffer), "_add_arrivals", lambda _, new: has_come.set() or store(new))
        walk(remote, [0, 1])
        has_come.wait()
        server.close()
    restart(server, buffer)
    remote.flush()
    assert pairs(buffer) == [(0, 1)]


def test_ctrl_c_as_the_thread_starts_stops_nothing(link, monkeypatch):
    def interrupt(thread):
        raise KeyboardInterrupt

    _, remote = link(buffer := scalar_buffer())
    with monkeypatch.context() as patches:
        patches.setattr(threading.Thread, "start", interrupt)
        with pytest.raises(KeyboardInterrupt):
            walk(remote, [0, 1])
    remote.flush()
    assert pairs(buffer) == [(0, 1)]


def test_python_exits_beside_a_daemon_and_sends_what_its_handlers_add(link):
    server, _ = link(buffer := scalar_buffer(10**6, num_envs=2))
    source = """
        import atexit, sys, threading, time, replaymem
        busy, last = replaymem.connect(sys.argv[1]), replaymem.connect(sys.argv[1])
        def act():
            while True:
                busy.add(0, 0, 0, 0, False)
                time.sleep(0.0001)
        threading.Thread(target=act, daemon=True).start()
        atexit.register(last.add, 1, 0, 0, 2, False, env=1)
        while not len(busy):
            pass
    """
    run_python(source, server.ticket)
    assert (1, 2) in pairs(buffer)


def test_a_tunnel_to_no_server_is_an_outage(link, monkeypatch):
    """Nor do its hang-ups, which an idle client never reads, bring ZeroMQ to a halt."""
    monkeypatch.setitem(zmq.Context.instance().sockopts, zmq.RECONNECT_IVL, 1)
    server, remote = link(scalar_buffer())
    server.close()
    with socket.create_server(("127.0.0.1", Ticket.parse(server.ticket).port)) as tunnel:
        tunnel.settimeout(60)
        for _ in range(2100):
            tunnel.accept()[0].close()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(len, remote)
            for _ in range(1000):
                tunnel.accept()[0].close()
            remote.close()
            with pytest.raises(ValueError, match="closed"):
                reading.result()


def test_python_exits_while_a_prefetch_waits_for_the_server(link):
    server, _ = link(buffer := scalar_buffer(limit=RateLimit(1)))
    walk(buffer, [0, 1])
    source = """
        import sys, replaymem
        from replaymem.integrations._prefetch import _in_background
        remote = replaymem.connect(sys.argv[1])
        next(batches := _in_background(lambda: remote.sample(9), None, 2))
    """
    run_python(source, server.ticket)


def test_a_rollout_and_a_view_work_as_they_do_locally(link):
    local, (_, remote) = scalar_buffer(num_envs=2), link(scalar_buffer(num_envs=2))
    for buffer in [local, remote]:
        rollout = rm.Rollout(buffer, np.zeros(2))
        for n in range(1, 4):
            flags = np.array([[n == 2, False], [False, False]])
            rollout.step(np.zeros(2, int), np.ones(2), np.full(2, n), *flags, np.full(2, -1))
    remote.flush()
    assert pairs(remote, n_step=2) == pairs(local, n_step=2)
    assert remote.view([0]).ids().tolist() == local.view([0]).ids().tolist() == [0, 2]


@pytest.mark.linux
def test_steps_wait_while_the_learners_disk_is_full(in_private_mounts, tmp_path):
    source = """
        import contextlib, logging, os, subprocess, sys, numpy as np, replaymem as rm
        logging.disable()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", sys.argv[1]], check=True)
        os.chdir(sys.argv[1])
        fields = rm.Field((9999,), "int64"), rm.Field((), "int64")
        buffer = rm.ReplayBuffer(99, *fields, directory="b")
        with contextlib.suppress(OSError), open("filler", "wb", buffering=0) as filler:
            while filler.write(bytes(1 << 16)):
                pass
        with rm.serve(buffer) as server, rm.connect(server.ticket) as remote:
            for n in range(50):
                remote.add(np.full(9999, n), n, 0, np.full(9999, n + 1), False)
            while remote.unsent:
                try:
                    remote.flush(0.1)
                except TimeoutError as error:
                    if "No space left" in str(error) and os.path.exists("filler"):
                        os.remove("filler")
        steps = buffer.take(buffer.ids())
        assert (steps.obs[:, -1] == steps.action).all() and not os.path.exists("filler")
        print(steps.action.tolist() == list(range(50)), len(buffer.episodes()))
    """
    assert in_private_mounts(source, tmp_path) == "True 1\n"


@pytest.mark.parametrize("successor", ["save", "new", "copy of the rows"])
def test_an_actor_that_joined_after_the_last_save_sends_to_that_save_alone(
    link, restart, successor
):
    server, remote = link(buffer := scalar_buffer())
    following = copy.copy(buffer) if successor == "save" else scalar_buffer()
    walk(remote, [0, 1, 2])
    remote.flush()
    if successor == "copy of the rows":
        following.extend_from(buffer)
    restart(server, following)
    remote.flush()
    assert pairs(following) == ([] if successor == "new" else [(0, 1), (1, 2)])
