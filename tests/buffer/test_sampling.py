"""How often each sampler draws each row, and whose random stream it uses."""

import multiprocessing
import pickle

import numpy as np
import pytest

from replaymem._core.export.restore import restore_random_state

from ..support.helpers import assert_frequencies, scalar_buffer, walk

DRAWS = 60_000


@pytest.mark.parametrize("steps", [5, 7, 24])
def test_uniform_over_the_live_rows(steps):
    buffer = scalar_buffer(7)
    walk(buffer, range(steps + 1))
    assert_frequencies(buffer.sample(DRAWS).ids, dict.fromkeys(range(steps)[-7:], 1))


@pytest.mark.parametrize("alpha", [0, 0.5, 1, 2])
@pytest.mark.parametrize("capacity", [1, 8, 9, 100])
def test_in_proportion_to_priority(alpha, capacity):
    buffer = scalar_buffer(capacity, alpha=alpha)
    walk(buffer, range(capacity + 4))
    priorities = {id: (0, 1, 2, 3)[id % 4] for id in buffer.ids().tolist()}
    buffer.update_priorities(list(priorities), list(priorities.values()))
    masses = {id: priority and priority**alpha for id, priority in priorities.items()}
    assert_frequencies(buffer.sample(DRAWS).ids, masses)


def test_the_last_window_is_drawn_like_the_first():
    buffer = scalar_buffer()
    walk(buffer, range(6))
    assert_frequencies(buffer.sample_sequences(DRAWS, 4).ids, {0: 1, 1: 1})


@pytest.mark.parametrize("alpha", [None, 1])
def test_no_sequence_runs_over_the_head(alpha):
    buffer = scalar_buffer(8, alpha=alpha)
    walk(buffer, range(12))
    clips = buffer.sample_sequences(DRAWS, 3)
    assert_frequencies(clips.ids, dict.fromkeys(range(3, 9), 1))
    assert (clips.obs == clips.ids[:, None] + np.arange(4)).all()


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("size", [2, 5000], ids=["by rejection", "by listing"])
@pytest.mark.parametrize("pad", [False, True])
def test_sequences_among_many_short_episodes(alpha, size, pad):
    buffer = scalar_buffer(200, alpha=alpha)
    starts = []
    for length in [1, 2, 9, 1, 3, 4, 1, 1] * 8:
        starts += range(len(buffer), len(buffer) + length - (0 if pad else 2))
        walk(buffer, range(length + 1), terminated=True)
    if alpha:
        buffer.update_priorities(buffer.ids(), buffer.ids() % 3)
    draws = [buffer.sample_sequences(size, 3, pad).ids for _ in range(DRAWS // size)]
    assert_frequencies(np.concatenate(draws), {id: id % 3 if alpha else 1 for id in starts})


def test_the_only_window_in_a_large_buffer_is_found():
    buffer = scalar_buffer(50_000, num_envs=20_000)
    rows = np.zeros(20_000)
    buffer.add_vector(rows, rows, rows, rows, rows + 1, rows)
    walk(buffer, range(6))
    assert set(buffer.sample_sequences(8, 5).ids) == {20_000}


def test_a_late_priority_is_ignored_and_counted():
    buffer = scalar_buffer(4, alpha=1)
    walk(buffer, range(5))
    old = buffer.sample(6).ids
    walk(buffer, range(4, 9))
    buffer.update_priorities(old, np.full(6, 1000))
    assert (buffer.stats()["stale_updates"], buffer.stats()["max_priority"]) == (6, 1)
    assert_frequencies(buffer.sample(DRAWS).ids, dict.fromkeys(range(4, 8), 1))


@pytest.mark.parametrize("capacity", [1, 7, 65, 5000])
def test_searching_the_tree_by_fours_finds_what_single_searches_do(capacity):
    rng = np.random.default_rng(capacity)
    priorities = rng.lognormal(0, 3, capacity) * (np.arange(capacity) % 3 == 0)
    together, singly = buffers = [scalar_buffer(capacity, alpha=1) for _ in range(2)]
    for buffer in buffers:
        buffer.add_episode(np.zeros(capacity + 1), np.zeros(capacity), np.zeros(capacity))
        buffer.update_priorities(range(capacity), priorities)
    assert together.sample(2003).ids.tolist() == [singly.sample(1).ids[0] for _ in range(2003)]


@pytest.mark.parametrize("size", [1, 4])
def test_a_draw_at_the_very_top_of_the_tree_is_a_live_row_with_priority(size):
    # From this state the generator's next output is all ones, the largest fraction there is.
    words = [0, 1, 1, 2**64 - 1]
    for seed in range(300):
        buffer = scalar_buffer(500, alpha=1)
        buffer.add_episode(np.zeros(101), np.zeros(100), np.zeros(100))
        buffer.update_priorities(range(100), [*np.random.default_rng(seed).random(99), 0])
        engine = buffer._engine
        restore_random_state(engine, {**engine.random_state, "words": words})
        assert buffer.sample(size).ids[0] == 98


def test_a_new_row_gets_the_largest_priority_unrounded():
    buffer = scalar_buffer(alpha=1)
    walk(buffer, range(3))
    buffer.update_priorities([0, 1, 0], [2.5, 1, 0.5])
    walk(buffer, [2, 3])
    batch = buffer.sample(500, beta=1)
    weights = dict(zip(batch.ids.tolist(), batch.weight.tolist(), strict=True))
    assert weights == pytest.approx({0: 1, 1: 0.5, 2: 0.2})


def test_the_tree_does_not_drift():
    buffer = scalar_buffer(100, alpha=1)
    walk(buffer, range(101))
    buffer.update_priorities(range(100), np.full(100, 1e200))
    buffer.update_priorities(range(100), [1e-200, 3e-200] + [0] * 98)
    assert_frequencies(buffer.sample(DRAWS).ids, {0: 1, 1: 3})


def filled(seed):
    buffer = scalar_buffer(100, seed=seed)
    walk(buffer, range(101))
    return buffer


def draw(buffer):
    return tuple(buffer.sample(20).ids.tolist())


def test_the_stream_follows_the_seed_and_nothing_else():
    before = pickle.dumps(np.random.get_state())
    assert draw(filled(1)) == draw(filled(1))
    assert len({draw(filled(seed)) for seed in [1, 2, None, None]}) == 4
    assert pickle.dumps(np.random.get_state()) == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_forked_children_draw_their_own_repeatable_streams():
    def family():
        buffer, context = filled(1), multiprocessing.get_context("fork")
        queue, draws = context.Queue(), []
        for _ in range(3):
            child = context.Process(target=lambda: queue.put(draw(buffer)))
            child.start()
            draws.append(queue.get(timeout=30))
            child.join()
        return [*draws, draw(buffer)]

    draws = family()
    assert len(set(draws)) == 4
    assert draws == family()
    assert draws[-1] == draw(filled(1))
