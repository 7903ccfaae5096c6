import numpy as np
import pytest

from replaymem import Chunks, Mixture, Text

from ..support.buffer_model import as_bytes
from ..support.helpers import scalar_buffer, walk

OFFSETS = {"obs": [-1, 0], "reward": range(3)}
pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will",
    "ignore:.*fork:DeprecationWarning",
    "ignore:.*fork:RuntimeWarning",
)


@pytest.fixture
def data(extra):
    return extra("torch.utils.data")


@pytest.fixture
def kind(extra):
    return extra("replaymem.integrations.torch").ChunkDataset


def filled(**options):
    """Rows 2 to 11 are live, in episodes of 2, 4 and 4."""
    buffer = scalar_buffer(10, **options)
    for first in [0, 10, 20]:
        walk(buffer, range(first, first + 5), range(first, first + 4), terminated=True)
    return buffer


def assert_chunks(batches, buffer, ids=None):
    """The loader's batches are what `take_at` gives. Returns their ids."""
    whole = Chunks.concatenate(batches).map(lambda tensor: tensor.numpy())
    expected = buffer.take_at(whole.ids if ids is None else ids, OFFSETS)
    assert as_bytes(whole.as_dict()) == as_bytes(expected.as_dict())
    return whole.ids.tolist()


@pytest.mark.parametrize(
    "wrap", [lambda of: of, lambda of: Mixture([of, of]), lambda of: of.view(without=[4])]
)
def test_a_shuffled_pass_has_every_row_once(data, kind, wrap):
    buffer = wrap(filled())
    ids = assert_chunks(list(data.DataLoader(kind(buffer, OFFSETS), 4, shuffle=True)), buffer)
    assert sorted(ids) == sorted(buffer.ids()) != ids


def test_a_batch_is_one_read_and_is_not_copied_again(data, kind, monkeypatch):
    dataset, read = kind(filled(), OFFSETS), []
    take_at = type(dataset.buffer).take_at

    def noting(*arguments):
        read.append(take_at(*arguments))
        return read[-1]

    monkeypatch.setattr(type(dataset.buffer), "take_at", noting)
    (batch,) = data.DataLoader(dataset, 10)
    assert len(read) == 1
    assert np.shares_memory(batch.obs.numpy(), read[0].obs)


def test_ranks_share_the_rows_out(data, kind):
    buffer = filled()
    dataset, ids = kind(buffer, OFFSETS, after=2), []
    for rank in range(2):
        sampler = data.DistributedSampler(dataset, 2, rank)
        ids += assert_chunks(list(data.DataLoader(dataset, 2, sampler=sampler)), buffer)
    assert sorted(ids) == [4, 5, 8, 9]


def test_items_subsets_joined_datasets_and_a_collate_fn_of_ones_own(data, kind):
    buffer = filled()
    dataset = kind(buffer, OFFSETS)
    assert (dataset[-1].obs.tolist(), int(dataset[-1].ids)) == ([22, 23], 11)
    assert [int(item.ids) for item in dataset] == list(range(2, 12))
    assert_chunks(list(data.DataLoader(data.Subset(dataset, [9, 0]), 2)), buffer, [11, 2])
    assert_chunks(list(data.DataLoader(dataset + dataset, 7)), buffer, [*range(2, 12)] * 2)
    loader = data.DataLoader(dataset, 9, collate_fn=lambda items: [int(i.ids) for i in items[:2]])
    assert list(loader) == [[2, 3], [11]]


@pytest.mark.posix
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_same_and_never_read_a_stale_copy(data, kind, start):
    buffer = filled()
    workers = {"num_workers": 1, "multiprocessing_context": start, "persistent_workers": True}
    loader = data.DataLoader(kind(buffer.view([4, 8]), OFFSETS), 4, **workers)
    assert_chunks(list(loader), buffer, range(4, 12))
    buffer.update([5], reward=[-1])
    with pytest.raises(RuntimeError, match="shared=True"):
        list(loader)


@pytest.mark.linux
def test_workers_follow_a_shared_buffer_until_it_loses_a_row(data, kind):
    with filled(shared=True) as buffer:
        workers = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
        loader = data.DataLoader(kind(buffer, OFFSETS), 4, **workers)
        for reward in [-1, -2]:
            buffer.update([5], reward=[reward])
            assert_chunks(list(loader), buffer, buffer.ids())
        walk(buffer, [30, 31])
        with pytest.raises(ValueError, match=r"build another.*2, which has been evicted"):
            list(loader)


def test_a_device_buffer_gives_its_own_tensors(extra, data, kind):
    on_device = extra("replaymem.integrations.torch").DeviceBuffer.from_buffer(filled(), "cpu")
    (batch,) = data.DataLoader(kind(on_device, OFFSETS, after=3), 4)
    assert batch.reward.tolist() == [[10, 11, 12], [20, 21, 22]]


@pytest.mark.posix
def test_text_comes_through_a_worker_and_from_single_items(data, kind):
    buffer = scalar_buffer(extras={"task": Text()})
    buffer.add_episode([0, 1, 2], [0, 0], [0, 0], extras={"task": ["lift", "drop"]})
    dataset = kind(Mixture([buffer]), {("extras", "task"): [0, 1]})
    for loader in [
        data.DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork"),
        data.DataLoader(data.ConcatDataset([dataset]), 2),
    ]:
        (batch,) = loader
        assert batch.extras["task"].tolist() == [["lift", "drop"], ["drop", "drop"]]


def test_refusals(kind):
    with pytest.raises(ValueError, match="obs has nothing at"):
        kind(filled(), {("obs", "pixels"): [0]})
    with pytest.raises(TypeError, match="must be a ReplayBuffer"):
        kind([], OFFSETS)
    with pytest.raises(IndexError):
        kind(filled(), OFFSETS)[10]
