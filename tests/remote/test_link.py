"""`serve` and `connect`, over real sockets on loopback."""

import contextlib
import copy
import itertools
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import zmq

import replaymem as rm
from benchmarks import ray_sandbox
from replaymem import Field, Jpeg, RateLimit, ReplayBuffer, Text
from replaymem.blocks import NO_ROW, Arrivals
from replaymem.integrations.gymnasium import Record
from replaymem.remote import wire
from replaymem.remote.channel import Channel
from replaymem.remote.tickets import Ticket

from ..support.buffer_model import as_bytes
from ..support.helpers import pairs, run_python, scalar_buffer, walk
from ..support.jpeg import picture
from ..support.protocol_machine import check_protocol
from ..support.redis_server import wait_until
from ..test_protocol import alone, compiled

ROOT = Path(__file__).parents[2]
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Pose(NamedTuple):
    place: object
    turn: object


def steps_between(states):
    return list(itertools.pairwise(states))


@pytest.fixture
def tap(stack):
    """Passes a server's connections on, and keeps the bytes that go to it."""

    def tapped(server):
        ticket, heard = Ticket.parse(server.ticket), bytearray()
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

        def pump(source, target, kept):
            with contextlib.suppress(OSError), source:
                while piece := source.recv(1 << 16):
                    kept += piece
                    target.sendall(piece)

        def accept():
            with contextlib.suppress(OSError):
                while near := listener.accept()[0]:
                    far = socket.create_connection((ticket.host, ticket.port))
                    for ends in [(near, far, heard), (far, near, bytearray())]:
                        threading.Thread(target=pump, args=ends, daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return str(ticket._replace(port=listener.getsockname()[1])), heard

    return tapped


def test_it_keeps_to_the_protocol():
    class Flushing:
        def __init__(self, remote):
            self.remote, self.alpha = remote, remote.alpha

        def add(self, *step):
            self.remote.add(*step)
            self.remote.flush()

    with contextlib.ExitStack() as opened:

        def build():
            opened.close()
            remote = rm.connect(opened.enter_context(rm.serve(compiled())).ticket)
            writer = Flushing(opened.enter_context(remote))
            return alone(writer)._replace(replay=remote)

        check_protocol(build, examples=8)


def test_a_recorded_environment_is_stored_as_it_is_locally(link):
    def record(make_buffer):
        envs = gymnasium.make_vec("CartPole-v1", 4)
        envs = Record(envs, make_buffer(ReplayBuffer.for_env(envs, 500, alpha=1, seed=0)))
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(200):
            envs.step(envs.action_space.sample())
        envs.reset(seed=1)
        return envs.buffer

    local, remote = record(lambda own: own), record(lambda own: link(own, backlog=40)[1])
    remote.flush()
    for read in [
        lambda buffer: buffer.episodes(),
        lambda buffer: buffer.take(buffer.ids()),
        lambda buffer: buffer.sample((2, 8), n_step=3),
    ]:
        assert as_bytes(read(remote).as_dict()) == as_bytes(read(local).as_dict())
    assert remote.stats() == local.stats()


def test_names_of_tuples_and_any_text_survive(link):
    number = Field((), "float32")
    buffer = ReplayBuffer(9, Pose(number, number), Field((), "bool"), extras={"task": Text()})
    _, remote = link(buffer)
    remote.add((1, 2), True, 0, (3, 4), False, extras={"task": "\ud800\0"})
    remote.flush()
    batch = remote.sample(1)
    assert (type(batch.obs), batch.next_obs.turn, *batch.extras["task"]) == (Pose, 4, "\ud800\0")
    assert batch.obs.place.flags.writeable
    remote.seed(10**30)


def test_a_bad_step_is_refused_at_once_and_a_bad_read_as_it_is_locally(link):
    _, remote = link(buffer := scalar_buffer(), backlog=4)
    with pytest.raises(ValueError, match="reward must be finite"):
        remote.add(0, 0, np.nan, 1, False)
    with pytest.raises(ValueError, match="backlog above 4"):
        remote.add_episode(range(6), [0] * 5, [0] * 5)
    with pytest.raises(ValueError, match="empty buffer"):
        remote.sample(1)
    with pytest.raises(TypeError, match="cannot be sent"):
        remote.sample(1, gamma=print)
    remote.close()
    for call in [len, lambda closed: walk(closed, [0, 1]), lambda closed: closed.latest()]:
        with pytest.raises(ValueError, match="closed"):
            call(remote)
    assert not len(buffer)


def test_silent_resets_and_ended_episodes_reach_the_server(link):
    _, remote = link(buffer := scalar_buffer(num_envs=2))
    for states, env in [([0, 1], 0), ([5, 6], 0), ([0, 1], 1)]:
        walk(remote, states, env=env)
        remote.flush()
    remote.end_episode(1)
    remote.flush()
    assert buffer.episodes().open.tolist() == [False, True, False]
    assert buffer.stats()["silent_resets"] == 1


def test_no_episode_joins_another_actors(link, stack):
    server, first = link(buffer := scalar_buffer())
    second = stack.enter_context(rm.connect(server.ticket))

    def take_turns():
        for remote in [first, second, first]:
            walk(remote, [7, 7])
            remote.flush()
        first.close()

    with pytest.warns(RuntimeWarning, match="another actor also adds to env=0"):
        take_turns()
    assert buffer.episodes().length.tolist() == [1, 1, 1]


def test_a_full_backlog_waits_through_an_outage(link, stack):
    server, remote = link(buffer := scalar_buffer(99), backlog=5)
    server.close()
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(walk, remote, range(40))
        wait_until(lambda: remote.unsent == 5)
        with pytest.raises(TimeoutError, match="5 steps are not stored"):
            remote.flush(0.05)
        assert not adding.done()
        stack.enter_context(rm.serve(buffer, ticket=server.ticket))
    remote.flush()
    assert pairs(buffer) == steps_between(range(40))
    assert buffer.episodes().length.tolist() == [39]


@pytest.mark.parametrize(("backlog", "kept"), [(99, range(3, 10)), (2, range(7, 10))])
def test_a_learner_that_goes_back_gets_what_the_actor_still_has(
    link, stack, backlog, kept, tmp_path
):
    server, remote = link(buffer := scalar_buffer(), backlog=backlog)
    walk(remote, range(4))
    remote.flush()
    buffer.save(tmp_path / "saved")
    walk(remote, range(3, 9))
    remote.flush()
    old_ids = remote.ids()
    server.close()
    walk(remote, [8, 9])
    stack.enter_context(
        rm.serve(buffer := ReplayBuffer.load(tmp_path / "saved"), ticket=server.ticket)
    )
    remote.flush()
    assert pairs(buffer) == steps_between(range(4)) + steps_between(kept)
    assert (buffer.episodes().length.tolist(), remote.lost) == ([3, len(kept) - 1], kept[0] - 3)

    assert remote.update(old_ids, reward=old_ids + 1) == 0
    with pytest.raises(ValueError, match="ids holds 0"):
        remote.take(old_ids)
    assert remote.update(remote.ids()[-1:], reward=[5]) == 1
    assert buffer.get(buffer.ids()).reward.tolist() == [0] * (len(buffer) - 1) + [5]


def test_an_actor_whose_fields_differ_is_told_how_and_keeps_its_steps(link, stack):
    server, remote = link(buffer := scalar_buffer())
    server.close()
    walk(remote, [0, 1])
    other = ReplayBuffer(9, Field((3,), "float32"), Field((), "int64"))
    with rm.serve(other, ticket=server.ticket):
        for call in [remote.flush, lambda: walk(remote, [1, 2]), remote.ids]:
            with pytest.raises(ValueError, match=r"obs is Field\(\(\), .* is Field\(\(3,\)"):
                call()
    stack.enter_context(rm.serve(buffer, ticket=server.ticket))
    wait_until(lambda: not remote.unsent)
    assert (pairs(buffer), len(other)) == ([(0, 1)], 0)


def test_unsent_steps_are_not_dropped_in_silence(link):
    server, remote = link(scalar_buffer(), timeout=2)
    server.close()
    walk(remote, [0, 1, 2])
    remote._sender._patience = 0.2
    with pytest.raises(TimeoutError, match="2 steps are not stored"):
        remote.close()
    with pytest.raises(TimeoutError, match=r"no server at 127\.0\.0\.1"):
        rm.connect(server.ticket, timeout=0.2)


def test_python_sends_the_last_steps_as_it_exits(stack):
    server = stack.enter_context(rm.serve(buffer := scalar_buffer()))
    source = "import sys, replaymem; replaymem.connect(sys.argv[1]).add(1, 0, 0, 2, False)"
    run_python(source, server.ticket)
    assert pairs(buffer) == [(1, 2)]


@pytest.mark.linux
def test_a_spool_outlives_its_actor_and_needs_no_server(stack, tmp_path):
    server, spool = rm.serve(buffer := scalar_buffer()), tmp_path / "spool"
    with server:
        rm.connect(server.ticket, spool).close()
    source = """
        import os, sys, replaymem
        replaymem.connect(*sys.argv[1:]).add(7, 0, 0, 7, False)
        os._exit(0)
    """
    run_python(source, server.ticket, spool)
    with rm.connect(server.ticket, spool) as remote:
        walk(remote, [7, 7])
        with pytest.raises(ValueError, match="another client is using the spool"):
            rm.connect(server.ticket, spool)
        with pytest.raises(RuntimeError, match="only the process that connected"):
            walk(pickle.loads(pickle.dumps(remote)), [0, 1])
        stack.enter_context(rm.serve(buffer, ticket=server.ticket))
        remote.flush()
    assert buffer.episodes().length.tolist() == [1, 1]


@pytest.mark.linux
def test_a_spool_is_no_other_buffers_folder(link, tmp_path):
    server, _ = link(scalar_buffer())
    with scalar_buffer(directory=tmp_path) as other:
        walk(other, [0, 1])
    with pytest.raises(ValueError, match="holds a buffer"):
        rm.connect(server.ticket, tmp_path)


@pytest.mark.posix
@forks
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_adds_as_a_writer_of_its_own(link, method):
    _, remote = link(buffer := scalar_buffer(num_envs=2))
    walk(remote, [0, 1])
    context = multiprocessing.get_context(method)
    (child := context.Process(target=remote.add, args=(5, 0, 0, 6, False, False, 1))).start()
    child.join()
    walk(remote, [1, 2])
    remote.flush()
    assert sorted(pairs(buffer, n_step=2)) == [(0, 2), (1, 2), (5, 6)]


@pytest.mark.posix
@forks
def test_a_forked_child_keeps_neither_the_port_nor_the_connections(link):
    server, remote = link(buffer := scalar_buffer(), timeout=1e6)
    wait, go = multiprocessing.Pipe()
    if not (child := os.fork()):
        wait.send(None)
        os._exit(wait.recv())
    go.recv()
    server.close()
    try:
        with rm.serve(buffer, ticket=server.ticket):
            assert len(remote) == 0
    finally:
        go.send(0)
        assert os.waitpid(child, 0)[1] == 0


def test_a_rate_limit_holds_remote_adds_and_draws_in_turn(link):
    _, remote = link(buffer := scalar_buffer(99, limit=RateLimit(2, min_size=5, slack=4)))
    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(remote.sample, 2)
        walk(remote, range(31))
        drawing.result()
    while remote.unsent:
        stats = remote.stats()
        assert 2 * (stats["added"] - 5) - stats["drawn"] <= 4 + 2 * 2
        if stats["added"] < 30:
            remote.sample(2)
    assert pairs(buffer) == steps_between(range(31))


def test_closing_a_server_ends_an_add_that_waits(link, stack):
    server, remote = link(buffer := scalar_buffer(limit=RateLimit(1)))
    walk(remote, range(6))
    wait_until(lambda: len(buffer) == 2)
    server.close()
    stack.enter_context(rm.serve(buffer, ticket=server.ticket))
    buffer.sample(9)
    remote.flush()
    assert pairs(buffer) == steps_between(range(6))


def test_weights_go_back_and_outlast_an_outage(link, stack):
    server, remote = link(buffer := scalar_buffer())
    assert remote.latest() is None
    server.publish(b"old")
    server.publish(bytearray(b"new"))
    assert (first := remote.latest(60)) == b"new"
    assert remote.latest(60) is first
    with pytest.raises(TypeError, match="must be bytes"):
        server.publish("text")
    server.close()
    assert remote.latest(0.01) is first
    with copy.copy(remote) as newcomer:
        newcomer._timeout = 1e6
        assert newcomer.latest(0) is None
    stack.enter_context(rm.serve(buffer, ticket=server.ticket)).publish(b"newer")
    wait_until(lambda: remote.latest() == b"newer")


def test_frames_cross_once_as_stored_and_unreadably(stack, tap):
    def build():
        obs = {"camera": Field((64, 64, 3), "uint8", Jpeg()), "screen": Field((2, 99, 99), "uint8")}
        options = {"frame_stack": {"screen": 2}, "compress": True, "extras": {"task": Text()}}
        return ReplayBuffer(99, obs, Field((), "int64"), **options)

    screens = np.tile(np.random.default_rng(0).integers(0, 255, (99, 99), np.uint8), (32, 1, 1))
    screens[:, 0, 0] = np.arange(32)
    states = [{"camera": picture((64, 64, 3), n), "screen": screens[n : n + 2]} for n in range(31)]
    local, served = build(), build()
    ticket, heard = tap(stack.enter_context(rm.serve(served)))
    remote = stack.enter_context(rm.connect(ticket))
    for obs, next_obs in itertools.pairwise(states):
        for buffer in [local, remote]:
            buffer.add(obs, 0, 0, next_obs, False, extras={"task": "a secret task"})
        remote.flush()
    assert len(heard) < local.nbytes + 30 * 800
    assert b"secret" not in heard
    (copied := build()).extend_from(remote)
    remote.extend_from(local)
    remote.flush()
    expected = as_bytes(local.take(range(30)).next_obs)
    for buffer, first in [(served, 0), (served, 30), (copied, 0)]:
        assert as_bytes(buffer.take(range(first, first + 30)).next_obs) == expected


@pytest.mark.parametrize("wrong", [slice(32), slice(32, 64)], ids=["server's", "client's"])
def test_a_client_with_another_key_is_refused(link, wrong):
    server, remote = link(scalar_buffer())
    ticket = Ticket.parse(server.ticket)
    keys = bytearray(ticket.keys)
    keys[wrong] = Ticket.issue("127.0.0.1", 0).keys[wrong]
    with pytest.raises(PermissionError, match="refuses this ticket"):
        rm.connect(str(ticket._replace(keys=bytes(keys))))
    assert len(remote) == 0


def test_a_client_with_no_key_or_no_protocol_gets_nothing(link):
    server, remote = link(scalar_buffer())
    ticket = Ticket.parse(server.ticket)
    assert ticket.host == "127.0.0.1"
    with socket.create_connection((ticket.host, ticket.port)) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 9)
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(f"tcp://{ticket.address}")
        plain.send(wire.encode([wire.VERSION, 0, "greet", []]))
        assert len(remote) == 0
        assert not plain.poll(200)
    assert server.ticket[-50:] not in f"{server!r} {remote!r} {remote} {ticket!r}"


def test_malformed_and_huge_requests_are_refused_and_the_server_goes_on(stack, monkeypatch):
    monkeypatch.setattr(wire, "MOST_REQUEST_BYTES", 1 << 16)
    server = stack.enter_context(rm.serve(scalar_buffer()))
    remote = stack.enter_context(rm.connect(server.ticket))
    walk(remote, [0, 1])
    remote.flush()
    channel = stack.enter_context(contextlib.closing(Channel(Ticket.parse(server.ticket), 60)))
    for packed in [b"", b"\xc1", b"\x91" * 5000, pickle.dumps(print), wire.encode([1, 0, "clear"])]:
        assert wire.decode(channel._exchange(packed, tuple))[0] == "ValueError"
    for method, *arguments in [("ask", "save", np.arange(1), {}), ("add", *[1] * 8), ("draw",)]:
        with pytest.raises((TypeError, ValueError)):
            channel.call(remote._life, method, *arguments)
    with pytest.raises(ValueError, match=r"a reply of .* passes the limit"):
        remote.sample(10**9)
    with pytest.raises(ValueError, match=r"a request of .* passes the limit"):
        remote.take([0] * 10_000)
    with pytest.raises(TimeoutError):  # the server hangs up before it reads it
        Channel(Ticket.parse(server.ticket), 0.5)._exchange(bytes(1 << 20), tuple)
    assert pairs(remote) == [(0, 1)]


def test_bad_addresses_and_tickets_are_named(link):
    server, _ = link(buffer := scalar_buffer())
    with pytest.raises(OSError, match=r"Cannot listen on 127\.0\.0\.1:"):
        rm.serve(buffer, ticket=server.ticket)
    with pytest.raises(ValueError, match="with a port"):
        rm.serve(buffer, "localhost")
    with pytest.raises(TypeError, match="only a ReplayBuffer"):
        rm.serve(rm.Mixture([buffer]))
    with pytest.raises(ValueError, match="not a whole ticket"):
        rm.connect(server.ticket[:-1])
    assert Ticket.parse(server.ticket + "\n") == Ticket.parse(server.ticket)
    anywhere = Ticket.parse(str(Ticket.issue("0.0.0.0", 5555)))
    assert (anywhere.host, anywhere.home) == (socket.gethostname(), "0.0.0.0")


def test_a_full_ledger_forgets_the_longest_silent_writer():
    walk(source := scalar_buffer(), [0, 1])
    row = source.take([0]), np.int64([0]), np.int64([NO_ROW]), [True], np.array([np.inf])
    buffer, most = scalar_buffer(), source._engine.layout.ledger_size
    for writer, first in [*((n + 1, 0) for n in range(most)), (1, 1), (most + 1, 0)]:
        buffer._add_arrivals(Arrivals(writer, first, *row))
    buffer = pickle.loads(pickle.dumps(buffer))
    assert [buffer._receipt(writer) for writer in [1, 2, 3]] == [(2, most + 1), None, (1, 3)]
    with pytest.raises(RuntimeError, match="another server has stored"):
        buffer._add_arrivals(Arrivals(1, 1, *row))


@pytest.mark.linux
@pytest.mark.parametrize("events", [15, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("keeps", ["directory", "checkpoint"])
def test_partitions_and_kills_double_and_lose_nothing(program, unavailable, events, keeps):
    program("ip")
    if not ray_sandbox.is_available():
        unavailable("this system allows no network namespaces")
    command = [sys.executable, "-m", "tests.link_crashes", str(events), keeps]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert "steps are right" in result.stdout, result.stderr
