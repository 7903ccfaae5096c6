"""`extend_from`."""

import contextlib
import pickle
import threading
import tracemalloc

import numpy as np
import pytest

from replaymem import Field, Mixture, RateLimit, ReplayBuffer, Text
from replaymem.prefs.values import is_relabelled

from ..support.buffer_model import as_bytes
from ..support.helpers import ids_by_episode, pairs, scalar_buffer, walk
from ..support.plain_replay import PlainReplay
from ..test_protocol import filled, plain

NUMBER, INTEGER = Field((), "float32"), Field((), "int64")


@pytest.fixture(autouse=True, params=[2, 4096])
def rows_a_part(request, monkeypatch):
    monkeypatch.setattr("replaymem.compose.epochs._CHUNK_ROWS", request.param)


def varied(capacity=99, **options):
    """Its episodes interleave, and end in every way."""
    buffer = scalar_buffer(capacity, num_envs=2, alpha=1, **options)
    for step in range(5):
        states = np.array([step, 10 + step])
        buffer.add_vector(states, states, states, states + 1, [step == 2] * 2, [False, step == 2])
    buffer.end_episode(0)
    buffer.add_episode(range(15, 20), range(4), range(4), [False, True, False, False])
    buffer.update_priorities(buffer.ids(), buffer.ids() / 4)
    return buffer


def episodes_of(buffer):
    def contents(ids):
        steps = buffer.take(ids).as_dict()
        return as_bytes((steps | {"ids": 0, "first": 0}, buffer.priorities(ids)))

    return [contents(ids) for ids in sorted(ids_by_episode(buffer), key=lambda ids: ids[0])]


@pytest.mark.parametrize("capacity", [99, 12])
def test_episodes_flags_and_priorities_are_kept_and_saved(capacity):
    source, target = varied(capacity), scalar_buffer(99, alpha=0.5, compress=True)
    assert target.extend_from(source) == len(source)
    assert episodes_of(target) == episodes_of(source)
    assert episodes_of(pickle.loads(pickle.dumps(target))) == episodes_of(source)
    assert not target.episodes().open.any()


def test_an_open_episode_is_neither_joined_nor_ended():
    source, target = scalar_buffer(), scalar_buffer()
    walk(source, [1, 1, 1])
    walk(target, [0, 1])
    for _ in range(2):
        target.extend_from(source)
    walk(target, [1, 2])
    assert [ids.tolist() for ids in ids_by_episode(target)] == [[0, 5], [1, 2], [3, 4]]


@pytest.mark.parametrize(
    "reach",
    [
        lambda buffer: buffer,
        lambda buffer: Mixture([buffer.view()]),
        pytest.param(lambda buffer: ReplayBuffer.attach(buffer.handle()), marks=pytest.mark.linux),
    ],
)
def test_a_full_buffer_copies_itself_although_the_copy_evicts_the_source(reach, request):
    buffer = varied(14, shared="linux" in request.keywords)
    before = episodes_of(buffer)
    assert buffer.extend_from(reach(buffer)) == 14
    assert (episodes_of(buffer), buffer.ids()[0]) == (before, 14)


def test_a_source_whose_states_jump_gets_no_wrong_transition():
    source, target = PlainReplay(9, NUMBER, INTEGER), scalar_buffer()
    for state in [0, 1, 7, 8, 20]:
        source.add(state, 0, 0, state + 1, False)
    target.extend_from(source)
    assert pairs(target) == pairs(source)


def test_defaults_fill_only_what_the_source_lacks():
    source = scalar_buffer(extras={"kept": NUMBER, "dropped": NUMBER})
    source.add_episode(
        [0, 1, 2, 3], [0] * 3, [0] * 3, extras={"kept": [1, 2, 3], "dropped": [0] * 3}
    )
    target = scalar_buffer(extras={"kept": NUMBER, "new": {"pair": Field((2,), "int8")}})
    for pair in [[5, 6], 7]:
        target.extend_from(source, {"kept": 9, "new": {"pair": pair}})
    extras = target.take(target.ids()).extras
    assert extras["kept"].tolist() == [1, 2, 3] * 2
    assert extras["new"]["pair"].tolist() == [[5, 6]] * 3 + [[7, 7]] * 3


@pytest.mark.parametrize(
    ("options", "defaults", "message"),
    [
        ({"obs": Field((2,), "float32")}, None, r"obs has shape \[\], and this buffer's \[2\]"),
        ({"obs": Field((), "float32", "float16")}, None, "next_obs holds"),
        ({"alpha": 2}, None, "priorit"),
        ({"extras": {"task": INTEGER}}, None, "no extra 'task'"),
        ({"extras": {"task": INTEGER}}, {"task": 0.5}, "holds 0.5"),
        ({"extras": {"task": INTEGER}}, {"task": [1, 2]}, "has shape"),
        ({}, {"task": 1}, "unknown key 'task'"),
        ({}, [1], "must be a dict"),
    ],
)
def test_a_refusal_adds_nothing_even_if_only_the_last_row_is_bad(options, defaults, message):
    source = varied()
    source.add(0, 0, 0, 1e9, True, priority=1e200)
    target = ReplayBuffer(99, **{"obs": NUMBER, "action": INTEGER} | options)
    with pytest.raises((TypeError, ValueError), match=message):
        target.extend_from(source, defaults)
    assert target.stats()["added"] == 0


def test_text_is_copied_and_filled_in_but_not_described():
    source = scalar_buffer(extras={"task": Text()})
    source.add_episode(range(4), [0] * 3, [0] * 3, extras={"task": ["a", "é", "a"]})
    target = scalar_buffer(extras={"task": Text(), "origin": Text()})
    with pytest.raises(ValueError, match="must be a str"):
        target.extend_from(source, {"origin": 1})
    target.extend_from(source, {"origin": "demo"})
    target.extend_from(target.view())
    extras = target.take(target.ids()).extras
    assert extras["task"].tolist() == ["a", "é", "a"] * 2
    assert extras["origin"].tolist() == ["demo"] * 6
    with pytest.raises(ValueError, match="only real numbers"):
        target.describe(("extras", "task"))


def test_only_a_replay_is_copied_and_only_into_a_buffer_that_adds():
    with pytest.raises(TypeError, match="source must be a ReplayBuffer or another Replay"):
        varied().extend_from([])
    for target in [varied().view(), Mixture([varied()])]:
        with pytest.raises(TypeError, match="cannot take whole episodes"):
            target.extend_from(varied())
    assert varied().extend_from(scalar_buffer()) == 0


def test_to_a_rate_limit_it_is_one_call():
    target = scalar_buffer(99, limit=RateLimit(1, timeout=0.01))
    assert target.extend_from(varied()) == 14
    with pytest.raises(TimeoutError):
        target.extend_from(varied())
    assert len(target) == 14


def started(call, *arguments):
    (thread := threading.Thread(target=call, args=arguments, daemon=True)).start()
    return thread


def have_ended(*threads):
    for thread in threads:
        thread.join(30)
    return not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.linux)])
def test_two_buffers_may_extend_from_each_other_at_once(shared):
    class Meeting(ReplayBuffer):
        def ids(self):
            """With the source paused, give the other copy time to get as far."""
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(0.2)
            return super().ids()

    both, one, other = threading.Barrier(2), varied(shared=shared), varied(shared=shared)
    one.__class__ = other.__class__ = Meeting
    assert have_ended(started(one.extend_from, other), started(other.extend_from, one))
    assert sorted([len(one), len(other)]) == [28, 42]


@pytest.mark.parametrize("source", [varied, lambda: filled(plain())], ids=["paused", "spooled"])
def test_no_other_writer_comes_between_the_parts(source):
    class Interrupted(ReplayBuffer):
        def _add_copies(self, *arguments, rehearses=False):
            if not rehearses:
                writers.append(started(self.add_episode, *episode))
                writers[-1].join(0.02)
            return super()._add_copies(*arguments, rehearses)

    writers, source = [], source()
    step = source.take(source.ids()[:1])
    episode = source.take(source.ids()[:2]).obs, step.action, step.reward, True, step.extras
    target = Interrupted(99, **source.fields)
    target.extend_from(source)
    assert have_ended(*writers)
    lengths = source.episodes().length.tolist()
    assert target.episodes().length.tolist() == lengths + [1] * len(writers)


def test_the_source_is_free_while_a_rate_limit_holds_the_copy_back():
    class Watched(ReplayBuffer):
        def ids(self):
            has_begun.set()
            return super().ids()

    has_begun, source, target = threading.Event(), varied(), scalar_buffer(99, limit=RateLimit(1))
    target.extend_from(source)
    source.__class__ = Watched
    copier = started(target.extend_from, source)
    has_begun.wait()
    learner = started(Mixture([source, target]).sample_at, 28, {"obs": [0]})
    assert have_ended(copier, learner)
    assert len(target) == 28


def test_a_copy_is_refused_in_the_callers_own_pause():
    with (target := scalar_buffer()).paused(), pytest.raises(RuntimeError, match="has paused it"):
        target.extend_from(varied())
    target.extend_from(varied())
    with target.paused(), pytest.raises(RuntimeError, match="has paused it"):
        target.clear()
    assert len(target) == 14


def test_a_copy_that_runs_out_of_room_says_how_far_it_got(monkeypatch):
    class Small(ReplayBuffer):
        def _add_copies(self, *arguments, **options):
            if len(self) >= 4:
                raise MemoryError("nothing was added")
            return super()._add_copies(*arguments, **options)

    monkeypatch.setattr("replaymem.compose.epochs._CHUNK_ROWS", 2)
    source, target = scalar_buffer(), Small(99, NUMBER, INTEGER)
    walk(source, range(9))
    with pytest.raises(RuntimeError, match="only 4 rows were copied"):
        target.extend_from(source)
    walk(target, [0, 1])
    assert len(target) == 5


def test_learnt_rewards_stay_marked():
    source, target = varied(), scalar_buffer()
    for is_learnt in [False, True]:
        target.extend_from(source)
        assert is_relabelled(target.sample_sequences(1, 1).reward) == is_learnt
        source.relabel(lambda batch: batch.reward)


def test_one_long_episode_streams_in_small_memory(monkeypatch):
    monkeypatch.setattr("replaymem.compose.epochs._CHUNK_BYTES", 1 << 17)
    buffer, target = (ReplayBuffer(400, Field((1 << 14,), "uint8"), INTEGER) for _ in range(2))
    buffer.add_episode(np.zeros((401, 1 << 14), np.uint8), [0] * 400, [0] * 400)
    tracemalloc.start()
    try:
        for each in [target, buffer]:
            each.extend_from(buffer)
        assert tracemalloc.get_traced_memory()[1] < buffer.nbytes / 4
    finally:
        tracemalloc.stop()
    assert target.episodes().length.tolist() == buffer.episodes().length.tolist() == [400]
