"""`sample_at` and `take_at`. The protocol's machine checks their rows on every kind of buffer."""

import contextlib

import numpy as np
import pytest

from replaymem import Chunks, Field, Mixture, RateLimit, ReplayBuffer
from replaymem.integrations import prefetch

from ..support.buffer_model import as_bytes
from ..support.helpers import assert_frequencies

NUMBER = Field((), "float32")
OFFSETS = {("obs", "pair", 1): [-1, 0], ("obs", "at"): [0], "action": range(3)}


def filled(**options):
    """Two episodes of four steps. A row's action is its id."""
    obs = {"at": NUMBER, "pair": (NUMBER, NUMBER), "unread": NUMBER}
    buffer = ReplayBuffer(8, obs, NUMBER, seed=0, **options)
    for first in [0, 4]:
        at = np.arange(5) + 10 * first
        states = {"at": at, "pair": (at + 0.25, at + 0.5), "unread": at}
        buffer.add_episode(states, np.arange(4) + first, np.ones(4))
    return buffer


def test_a_bare_key_is_refused_with_its_path():
    buffer = filled()
    for read in [buffer.describe, lambda key: buffer.take([0], [key])]:
        with pytest.raises(ValueError, match=r"a path such as \('obs', 'pair'\)"):
            read("pair")


def test_parts_of_one_field_have_offsets_of_their_own():
    chunks = filled().take_at([3, 4], OFFSETS | {("obs", "pair", 0): [2, 2, -9]})
    assert chunks.obs.keys() == {"at", "pair"}
    assert chunks.obs["at"].tolist() == [[3], [40]]
    assert chunks.obs["pair"][0].tolist() == [[3.25, 3.25, 0.25], [42.25, 42.25, 40.25]]
    assert chunks.obs["pair"][1].tolist() == [[2.5, 3.5], [40.5, 40.5]]
    assert chunks.action.tolist() == [[3, 3, 3], [4, 5, 6]]
    assert chunks.masks["action"].tolist() == [[True, False, False], [True] * 3]
    assert (chunks.reward, chunks.next_obs, chunks.extras) == (None, None, None)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("wrap", [lambda of: of, lambda of: Mixture([of])])
def test_ids_may_have_any_shape(shape, wrap):
    chunks = wrap(filled()).take_at(np.ones(shape, int), {"action": [0, 1], "reward": [0, 1]})
    assert chunks.action.shape == chunks.masks["reward"].shape == (*shape, 2)
    assert chunks.ids.shape == chunks.weight.shape == shape
    assert not np.shares_memory(*chunks.masks.values())


def test_each_field_is_read_only_at_its_own_offsets():
    class Counting(ReplayBuffer):
        def take(self, ids, fields=None, **options):
            reads.extend((field, np.size(ids)) for field in fields)
            return super().take(ids, fields, **options)

    reads, buffer = [], Counting(8, NUMBER, NUMBER)
    buffer.add_episode(range(5), range(4), range(4))
    buffer.sample_at(5, {"obs": [-1, 0], "action": range(50)})
    assert reads == [("obs", 10), ("action", 250)]


READS = [
    lambda buffer, offsets: buffer.sample_at(9, offsets),
    lambda buffer, offsets: buffer.take_at([1, 2], offsets),
    lambda buffer, offsets: buffer.view().sample_at(9, offsets),
]


def written_to_before_each_copy(write):
    """Whenever no pause holds the writer back. A row's values are all its id."""

    class Busy(ReplayBuffer):
        def take(self, ids, fields=None, **options):
            with contextlib.suppress(RuntimeError):
                if fields:
                    write(self)
            return super().take(ids, fields, **options)

    buffer = Busy(4, NUMBER, NUMBER, extras={"value": NUMBER}, limit=RateLimit(1, slack=99), seed=0)
    buffer.add_episode(range(5), range(4), range(4), extras={"value": range(4)})
    return buffer


@pytest.mark.parametrize("read", READS)
def test_the_copies_hold_nobody_up_and_an_eviction_spoils_none(read):
    buffer = written_to_before_each_copy(lambda of: of.add(4, 4, 4, 5, True, extras={"value": 4}))
    chunks = read(buffer, {"obs": [-9, 0], "action": [0]})
    assert buffer.ids().tolist() == [1, 2, 3, 4]
    assert chunks.obs[:, 1].tolist() == chunks.action[:, 0].tolist() == chunks.ids.tolist()
    assert chunks.obs.min() == 1
    assert buffer.stats()["drawn"] in (0, len(chunks))


@pytest.mark.parametrize("read", READS)
def test_no_update_comes_between_the_copies_of_one_row(read):
    def write(buffer):
        new = np.full(4, next(numbers))
        buffer.update(range(4), reward=new, extras={"value": new})

    numbers = iter(range(10, 99))
    chunks = read(written_to_before_each_copy(write), {"reward": [0], "extras": [0, 1]})
    assert chunks.reward[:, 0].tolist() == chunks.extras["value"][:, 0].tolist()


def test_it_draws_the_rows_that_sample_does_and_keeps_to_after():
    ours, twin = filled(alpha=1), filled(alpha=1)
    for buffer in [ours, twin]:
        buffer.update_priorities(range(8), range(8))
    assert ours.sample_at(99, OFFSETS).ids.tolist() == twin.sample(99).ids.tolist()
    assert_frequencies(ours.sample_at(9999, OFFSETS, after=2).ids, {1: 1, 4: 4, 5: 5})


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 1], "offsets must be a dict"),
        ({}, "names no field"),
        ({"actions": [0]}, "offsets has the key 'actions'"),
        ({(): [0]}, "offsets has the key"),
        ({("obs", "pixels"): [0]}, "obs has nothing at"),
        ({"action": 3}, r"offsets\['action'\] must list one or more integers, got 3"),
        ({"action": []}, "must list one or more"),
        ({"action": range(0)}, "must list one or more"),
        ({"action": [[0]]}, "must list one or more"),
        ({"action": [0.5]}, r"offsets\['action'\] must be integers"),
        ({"action": [True]}, "must be integers"),
        ({"action": [2**63]}, r"offsets\['action'\]"),
        ({"action": iter([0])}, r"offsets\['action'\]"),
        ({"obs": [0], ("obs", "at"): [1]}, r"names \('obs', 'at'\) twice"),
        ({"obs": [0], ("obs",): [1]}, "twice"),
    ],
)
def test_bad_offsets_are_refused_and_count_as_no_draw(offsets, message):
    buffer = filled(limit=RateLimit(1, slack=99))
    for replay in [buffer, Mixture([buffer])]:
        for read in [replay.sample_at, replay.take_at]:
            with pytest.raises((TypeError, ValueError), match=message):
                read(2, offsets)
    assert buffer.stats()["drawn"] == 0


def test_chunks_are_a_batch_like_the_others(extra):
    torch, jax = extra("torch"), extra("jax")
    chunks = filled().sample_at((2, 3), OFFSETS)
    joined = Chunks.concatenate([chunks.torch(), chunks.torch()])
    assert (len(joined), joined.masks["action"].shape) == (4, (4, 3, 3))
    assert torch.is_tensor(joined.obs["pair"][1])
    same = extra("torch.utils._pytree").tree_map(np.asarray, chunks.torch())
    assert as_bytes(same.as_dict()) == as_bytes(chunks.as_dict())

    def count(total, batch):
        return total + batch.masks["action"].sum(), batch

    total, stacked = jax.lax.scan(count, 0, chunks.jax())
    assert total == chunks.masks["action"].sum()
    assert stacked.masks["obs", "at"].all()


def test_the_loaders_draw_them(extra, staging):
    loaders, options = extra("replaymem.integrations.torch"), {"offsets": OFFSETS, "after": 1}
    expected = as_bytes(filled().sample_at(9, **options).as_dict())
    for batch in [
        next(prefetch(filled(), 9, **options)),
        next(iter(loaders.ReplayDataset(filled(), 9, **options))),
        loaders.DeviceSampler(filled(), "cpu").sample_at(9, **options),
        loaders.DeviceSampler(filled(), "cpu", resident=True).sample_at(9, **options),
    ]:
        assert as_bytes(batch.map(np.asarray).as_dict()) == expected
    with pytest.raises(ValueError, match="offsets has the key"):
        prefetch(filled(), 9, offsets={"pixels": [0]})
