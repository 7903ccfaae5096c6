"""`RateLimit`: whose turn it is, and how a wait ends."""

import contextlib
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from replaymem import Field, Mixture, RateLimit, ReplayBuffer, hindsight
from replaymem.integrations import prefetch

from ..support.helpers import run_python, scalar_buffer, walk
from ..support.redis_server import wait_until
from ..support.saves import started

IN_TUPLES = {"goal": 0, "achieved": 0, "terminated_fn": None}
DRAWS = [
    lambda buffer, count: buffer.sample(count),
    lambda buffer, count: buffer.sample_ids(count),
    lambda buffer, count: buffer.sample_sequences(count, 3, pad=True),
    lambda buffer, count: buffer.sample_windows(count, 3, before=2, pad=True),
    lambda buffer, count: hindsight(buffer, count, np.subtract, **IN_TUPLES),
    lambda buffer, count: Mixture([buffer]).sample(count),
]


class LimitMachine(RuleBasedStateMachine):
    """With a timeout of 0, a call that would wait raises."""

    @initialize(
        ratio=st.sampled_from([0.25, 1, 2.5]),
        min_size=st.integers(1, 9),
        slack=st.sampled_from([0, 1.5, 8]),
    )
    def build(self, ratio, min_size, slack):
        self.limit, field = RateLimit(ratio, min_size, slack, timeout=0), Field((), "int8")
        self.buffer = ReplayBuffer(5, (field,), field, num_envs=2, limit=self.limit)
        self.added = self.drawn = self.cleared = 0

    def balance(self):
        return (self.added - self.limit.min_size) * self.limit.samples_per_add - self.drawn

    def expect(self, waits):
        return (
            pytest.raises(TimeoutError, match="rate limit") if waits else contextlib.nullcontext()
        )

    @rule(how=st.sampled_from(["add", "add_vector", "extend", "add_episode"]))
    def add(self, how):
        waits, two = self.added >= self.limit.min_size and self.balance() > self.limit.slack, [0, 0]
        arguments = {"add": [(0,), 0, 0, (0,), 0], "add_episode": [([0] * 3,), two, two]}
        with self.expect(waits):
            getattr(self.buffer, how)(*arguments.get(how, [(two,), two, two, (two,), two, two]))
            self.added += 1 if how == "add" else 2

    @rule(draw=st.sampled_from(DRAWS), count=st.integers(1, 6))
    def draw(self, draw, count):
        with self.expect(self.added < self.limit.min_size or self.balance() < -self.limit.slack):
            draw(self.buffer, count)
            self.drawn += count

    @rule()
    def other_calls_neither_wait_nor_count(self):
        ids = self.buffer.ids()
        assert len(self.buffer.get(ids)) == len(self.buffer.take(ids)) == len(ids)
        assert sum(map(len, self.buffer.epoch(2))) == self.buffer.update(ids, reward=ids)

    @rule()
    def save_and_load(self):
        self.buffer = pickle.loads(pickle.dumps(self.buffer))
        assert self.buffer.limit == self.limit

    @rule()
    def clear(self):
        self.buffer.clear()
        self.added, self.drawn, self.cleared = 0, 0, self.cleared + self.added

    @invariant()
    def counts_agree(self):
        stats = self.buffer.stats()
        assert (stats["added"], stats["drawn"]) == (self.added + self.cleared, self.drawn)


TestLimitMachine = pytest.mark.hypothesis(LimitMachine.TestCase)


def test_threads_keep_the_ratio_and_a_large_batch_counts_once():
    """The buffer is so small that batches, which are copied outside the lock, get drawn again."""
    limit = RateLimit(4, min_size=5, slack=20, timeout=60)
    buffer = ReplayBuffer(6, Field((30_000,), "int32"), Field((), "int8"), limit=limit)
    obs = np.zeros(30_000, np.int32)

    def act():
        for _ in range(305):
            buffer.add(obs, 0, 0, obs, False)

    with ThreadPoolExecutor() as pool:
        actor = pool.submit(act)
        for turn in range(1, 151):
            buffer.sample(8)
            assert -20 - 8 <= (buffer.stats()["added"] - 5) * 4 - 8 * turn <= 20 + 4
        actor.result()
    assert buffer.stats()["drawn"] == 1200


@pytest.mark.linux
def test_processes_take_turns_and_a_directory_keeps_the_count(tmp_path):
    source = """
        import os, sys, replaymem as rm

        field, limit = rm.Field((), "int64"), rm.RateLimit(2, min_size=3, timeout=60)
        buffer = rm.ReplayBuffer(9, field, field, limit=limit, directory=sys.argv[1])
        if os.fork() == 0:
            for step in range(1003):
                buffer.add(step, 0, 0, step + 1, False)
            os._exit(0)
        for turn in range(1000):
            newest = buffer.sample_ids(2, newest=1)[0][0]
            assert turn + 2 <= newest <= turn + 3, (turn, newest)
        assert os.wait()[1] == 0
    """
    run_python(source, tmp_path)
    with ReplayBuffer.open(tmp_path) as buffer:
        assert (buffer.limit.min_size, buffer.stats()["drawn"]) == (3, 2000)


def waiting_calls():
    """A buffer whose draws wait, and one whose adds do."""
    empty, ahead = (scalar_buffer(limit=RateLimit(1)) for _ in range(2))
    walk(ahead, range(3))
    return [(empty, lambda: empty.sample(1)), (ahead, lambda: walk(ahead, range(2)))]


def test_a_waiter_holds_nothing_and_yields_to_close(tmp_path):
    for buffer, call in waiting_calls():
        with ThreadPoolExecutor() as pool:
            waiter = pool.submit(call)
            buffer.save(tmp_path / "saved")
            with buffer.paused():
                buffer.get(buffer.ids())
            with pytest.raises(TimeoutError if sys.version_info >= (3, 11) else Exception):
                waiter.result(0.1)
            buffer.close()
            with pytest.raises(ValueError, match="closed"):
                waiter.result(60)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.linux)])
def shared(request):
    return request.param


def test_a_draw_in_a_pause_waits_its_turn_and_the_pause_holds_from_then_on(shared):
    buffer = scalar_buffer(2, limit=RateLimit(4, min_size=2, timeout=60), shared=shared)
    adder = threading.Timer(0.1, walk, [buffer, range(52)])
    adder.start()
    for turn in range(50):
        with buffer.paused(), buffer.paused():
            ids, _ = buffer.sample_ids(3)
            added = buffer.stats()["added"]
            buffer.sample(1)
            adder.join(0.05 if turn < 2 else 0)  # it has its turn, and would evict them
            assert buffer.take(ids).obs.tolist() == ids.tolist()
            assert buffer.stats()["added"] == added >= 2 + turn
    adder.join(60)
    assert (buffer.stats()["added"], buffer.stats()["drawn"]) == (51, 200)


def test_a_pause_is_whole_again_after_a_wait_that_timed_out(shared):
    buffer = scalar_buffer(limit=RateLimit(1, timeout=0.05), shared=shared)
    with buffer.paused():
        with pytest.raises(TimeoutError):
            buffer.sample(1)
        adder = started(walk, buffer, [0, 1])
        assert len(buffer) == 0
    adder.join(60)
    assert len(buffer) == 1


@pytest.mark.parametrize(
    "read",
    [len, ReplayBuffer.ids, lambda buffer: buffer.get([0]), lambda buffer: buffer.save("saved")],
)
def test_a_pause_that_has_been_read_in_is_never_lifted(shared, read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = scalar_buffer(limit=RateLimit(1), shared=shared)
    walk(buffer, [0, 1])
    buffer.sample(5)
    with buffer.paused():
        read(buffer)
        with pytest.raises(RuntimeError, match="in a pause, draw before any other read"):
            buffer.sample(5)


def test_nor_is_one_beside_a_pause_that_would_hold_the_writer_up():
    buffer, other = scalar_buffer(limit=RateLimit(1)), scalar_buffer()
    with other.paused(), buffer.paused(), pytest.raises(RuntimeError, match="no other buffer"):
        buffer.sample(1)


def test_a_mixture_waits_its_turn_in_a_members_pause():
    buffer = scalar_buffer(limit=RateLimit(1, timeout=60))
    walk(buffer, [0, 1])
    buffer.sample(1)
    with buffer.paused():
        threading.Timer(0.1, walk, [buffer, [1, 2]]).start()
        assert len(Mixture([buffer]).sample(1)) == 1
        assert len(buffer) == 2


def test_ctrl_c_ends_a_wait_and_a_waiting_prefetch_lets_python_exit():
    source = """
        import signal, threading, replaymem as rm

        field = rm.Field((), "int8")
        buffer = rm.ReplayBuffer(9, field, field, limit=rm.RateLimit(1))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            buffer.sample(1)
        except KeyboardInterrupt:
            buffer.add(0, 0, 0, 0, False)
        batches = rm.integrations.prefetch(buffer, 5)
        print(len(next(batches)), buffer.stats()["drawn"])
    """
    assert run_python(source) == "5 5\n"


def test_a_prefetch_that_is_closed_stops_waiting():
    buffer = scalar_buffer(limit=RateLimit(1))
    walk(buffer, [0, 1])
    next(batches := prefetch(buffer, 5))
    batches.close()
    wait_until(lambda: not any("prefetch" in thread.name for thread in threading.enumerate()))


def test_a_refused_draw_does_not_count():
    buffer = scalar_buffer(limit=RateLimit(1))
    walk(buffer, [0, 1])
    with pytest.raises(ValueError, match="no episode"):
        buffer.sample_windows(4, 2)
    assert buffer.stats()["drawn"] == 0


@pytest.mark.parametrize(("other_states", "error"), [(2, ValueError), (1, TimeoutError)])
def test_nor_does_one_that_another_member_of_a_mixture_refuses(other_states, error):
    first = scalar_buffer(limit=RateLimit(1, slack=9))
    other = scalar_buffer(limit=RateLimit(1, min_size=3 - other_states, timeout=0))
    walk(first, range(5))
    walk(other, [0, 1])
    first.sample(1)
    with pytest.raises(error):
        Mixture([first, other]).sample_windows(4, 2)
    assert first.stats()["drawn"] == 1


@pytest.mark.parametrize("mixed", [False, True])
def test_nor_one_whose_rewards_are_refused(mixed):
    field = Field((), "int8")
    buffers = [ReplayBuffer(9, (field,), field, limit=RateLimit(1, slack=9)) for _ in range(2)]
    for buffer in buffers:
        buffer.add((0,), 0, 0, (1,), False)
        buffer.sample(1)
    source = Mixture(buffers, [1, 3]) if mixed else buffers[0]
    with pytest.raises(ValueError, match="reward_fn's result"):
        hindsight(source, 4, lambda *_: None, **IN_TUPLES, share=1)
    assert [buffer.stats()["drawn"] for buffer in buffers] == [1, 1]


@pytest.mark.parametrize("filled", [0, 1, 2])
def test_an_empty_mixture_waits_for_whichever_member_gets_rows(filled):
    limits = [None, RateLimit(1, timeout=60), RateLimit(1, timeout=60)]
    mix = Mixture([scalar_buffer(limit=limit) for limit in limits])
    threading.Timer(0.1, walk, [mix.buffers[filled], [0, 1]]).start()
    assert mix.split(mix.sample(3).ids)[0].tolist() == [filled] * 3
    with pytest.raises(TimeoutError, match="a draw wait for adds"):
        Mixture([scalar_buffer(limit=RateLimit(1, timeout=0.03))]).sample(1)


def test_loading_with_another_slack_or_timeout_keeps_the_counts(tmp_path):
    buffer = scalar_buffer(limit=RateLimit(1, slack=99))
    walk(buffer, range(11))
    buffer.sample(3)
    buffer.save(path := tmp_path / "saved")
    loaded = ReplayBuffer.load(path, limit=RateLimit(1, slack=2, timeout=0))
    with pytest.raises(TimeoutError, match="10 rows were added and 3 drawn"):
        walk(loaded, [0, 1])


def test_loading_can_drop_a_limit_or_start_another_level(tmp_path):
    buffer = scalar_buffer(limit=RateLimit(1, slack=99))
    walk(buffer, range(11))
    buffer.save(path := tmp_path / "saved")
    assert ReplayBuffer.load(path, limit=None).limit is None
    loaded = ReplayBuffer.load(path, limit=RateLimit(5, min_size=4, timeout=0))
    loaded.sample(1)
    with pytest.raises(TimeoutError):
        loaded.sample(1)


@pytest.mark.parametrize(
    "options",
    [
        *({"samples_per_add": bad} for bad in [0, -1, np.inf, np.nan, "1"]),
        *({"min_size": -1}, {"min_size": 0.5}, {"slack": -1}, {"timeout": -1}),
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        RateLimit(**{"samples_per_add": 1} | options)
