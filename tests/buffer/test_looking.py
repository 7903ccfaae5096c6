"""The table of episodes, epochs for several ranks, `describe`, and the summaries."""

import itertools

import numpy as np
import pytest

from replaymem import Field, Mixture, ReplayBuffer, ReplayMemory

from ..support.buffer_model import as_bytes
from ..support.helpers import numbered_episode, scalar_buffer, walk
from ..test_protocol import Unrelated, filled, plain
from .test_views import NUMBER, busy


def test_the_engines_table_is_the_protocols():
    memory = ReplayMemory(9, (2,), 1)
    for first in range(3):
        memory.add_episode(*numbered_episode(first, 4))
    relabelled = busy()
    relabelled.relabel(lambda batch: np.sin(batch.ids))
    for buffer in [relabelled, scalar_buffer(), memory.buffer]:
        tables = [each.episodes().as_dict() for each in [buffer, Mixture([Unrelated(buffer)])]]
        assert as_bytes(tables[0]) == as_bytes(tables[1])


def counting(rows, **options):
    buffer = scalar_buffer(max(rows, 1), **options)
    walk(buffer, range(rows + 1))
    return buffer


def ids_of(batches):
    return [batch.ids.tolist() for batch in batches]


def test_a_seed_alone_decides_an_epoch_and_it_can_resume():
    buffer, other = counting(50), counting(50, seed=1)
    whole = ids_of(buffer.epoch(8, seed=3))
    assert whole == ids_of(other.epoch(8, seed=3)) != ids_of(buffer.epoch(8, seed=4))
    assert buffer.sample(9).ids.tolist() == counting(50).sample(9).ids.tolist()
    for start, ranks in itertools.product([2, 99], [{}, {"rank": 1, "world": 2}]):
        resumed = buffer.epoch(8, seed=3, start=start, **ranks)
        assert ids_of(resumed) == ids_of(buffer.epoch(8, seed=3, **ranks))[start:]


def test_ranks_get_equally_many_batches_and_repeat_a_row_only_if_they_must():
    for rows, size, world in itertools.product(range(14), [1, 2, 3], [2, 3, 5]):
        buffer = counting(rows)
        ranks = [ids_of(buffer.epoch(size, seed=0, rank=n, world=world)) for n in range(world)]
        (count,) = set(map(len, ranks))
        batches = list(itertools.chain(*ranks))
        assert count == -(-rows // (size * world))
        assert all(1 <= len(batch) <= size for batch in batches)
        assert set(itertools.chain(*batches)) == set(range(rows))
        assert sum(map(len, batches)) == max(rows, count * world)


def test_evictions_cost_no_rank_a_batch():
    buffer = counting(12)
    ranks = [buffer.epoch(2, shuffle=False, rank=rank, world=2) for rank in range(2)]
    walk(buffer, range(6))
    assert list(map(ids_of, ranks)) == [[[15, 16], [6], [8, 10]], [[15, 16], [5, 7], [9, 11]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world": 2}, "need a seed"),
        ({"start": 1}, "need a seed"),
        ({"seed": 0, "rank": 2, "world": 2}, "rank must be at most 1"),
        ({"seed": 0, "start": -1}, "start must be at least 0"),
    ],
)
def test_a_bad_epoch_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        counting(3).epoch(1, **options)


def expected_of(values):
    values = np.asarray(values, np.float64)
    moments = [getattr(values, name)(0) for name in ["mean", "std", "min", "max"]]
    return [*moments, *np.quantile(values, [0.01, 0.99], axis=0)]


def test_describe_agrees_with_numpy(monkeypatch):
    monkeypatch.setattr("replaymem.compose.describing._NUMBERS_AT_ONCE", 100)
    rng, fields = np.random.default_rng(0), (Field((2, 3), "float64"), Field((), "uint8"))
    obs = 1e9 + rng.normal(size=(301, 2, 3)), rng.integers(0, 256, 301)
    buffer = ReplayBuffer(999, {"both": fields}, Field((), "bool"))
    for rows in [slice(0, 201), slice(200, 301)]:
        states = tuple(part[rows] for part in obs)
        buffer.add_episode({"both": states}, states[1][1:] > 99, states[1][1:])
    count, *nested = buffer.describe("obs").as_dict().values()
    assert count == 300
    for number, values in enumerate(obs):
        found = [each["both"][number] for each in nested]
        np.testing.assert_allclose(found, expected_of(values[:-1]), rtol=1e-7)
    for field, values in [
        (("next_obs", "both", 1), obs[1][201:]),
        ("reward", obs[1][201:]),
        ("action", obs[1][201:] > 99),
    ]:
        count, *found = buffer.view([200]).describe(field).as_dict().values()
        np.testing.assert_allclose([count, *found], [100, *expected_of(values)])


def test_the_quantiles_of_many_rows_take_from_every_environment():
    buffer, ends = scalar_buffer(200_000, num_envs=2), [False, False]
    values = np.arange(200_000) % 2
    buffer.extend(values, values, values, 1 - values, np.resize(ends, 200_000))
    found = buffer.describe("obs")
    assert (found.count, found.mean, found.q01, found.q99) == (200_000, 0.5, 0, 1)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("speed", "must be one of"),
        (("obs", "x"), "nothing at"),
        ("action", "only real numbers"),
        ("extras", "only real numbers"),
        ("obs", "no rows"),
    ],
)
def test_what_cannot_be_described_is_refused(field, message):
    with pytest.raises(ValueError, match=message):
        ReplayBuffer(9, NUMBER, Field((), "complex64")).describe(field)


def test_a_summary_says_what_a_buffer_holds():
    buffer = scalar_buffer(2000, alpha=0.5)
    assert "transitions  0 of 2,000\n  episodes     0\n" in str(buffer)
    for _ in range(2):
        walk(buffer, range(4), terminated=True)
    lines = [line.split(None, 1) for line in str(buffer).splitlines()]
    assert lines[0] == ["ReplayBuffer"]
    assert dict(lines[1:]) == {
        "transitions": "6 of 2,000",
        "episodes": "2",
        "memory": f"{buffer.nbytes} bytes",
        "num_envs": "1",
        "alpha": "0.5",
        "obs": "Field((), 'float32')",
        "action": "Field((), 'int64')",
    }
    assert repr(buffer.view(without=[0])) == f"<view of all but 1 episode of {buffer!r}>"
    assert "transitions  3\n" in str(buffer.view([3]))
    assert "25.0% from a ReplayBuffer (transitions: 6 of 2,000)" in str(
        Mixture([buffer, buffer], [1, 3])
    )
    assert "transitions     6\n" in str(filled(plain()))


def test_a_summary_is_short_keeps_text_as_text_and_outlives_the_buffer():
    buffer = scalar_buffer(extras={f"<b>{n}\n": NUMBER for n in range(99)})
    assert len(str(buffer).splitlines()) == 30
    for each in (every := [buffer, buffer.view(), Mixture([buffer])]):
        assert "<b>" not in each._repr_html_()
        assert "&lt;b&gt;0" in each._repr_html_()
    buffer.close()
    for each in every:
        assert "<ReplayBuffer: closed>" in str(each)
        assert "&lt;ReplayBuffer: closed&gt;" in each._repr_html_()
