import threading

import pytest

import replaymem
from replaymem.integrations import prefetch

from ..support.batches import arrays_of, every_kind
from ..support.helpers import scalar_buffer, walk
from ..support.redis_server import wait_until


def filled():
    buffer = scalar_buffer(1000)
    walk(buffer, range(1001))
    return buffer


def no_thread_is_left():
    return not any("prefetch" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("count", [0, 1, 7])
def test_it_gives_the_batches_that_sampling_would(count):
    plain = filled()
    batches = [batch.next_obs.tolist() for batch in prefetch(filled(), 4, count=count, n_step=3)]
    assert batches == [plain.sample(4, n_step=3).next_obs.tolist() for _ in range(count)]
    wait_until(no_thread_is_left)


def test_it_draws_ahead_and_stops_when_dropped():
    buffer, drawn = filled(), []
    buffer.sample = lambda size: drawn.append(size)
    batches = prefetch(buffer, 4, ahead=3)
    next(batches)
    wait_until(lambda: len(drawn) == 4)
    del batches
    wait_until(no_thread_is_left)


def test_sequences_and_errors_come_through():
    assert next(prefetch(filled(), 4, length=5)).obs.shape == (4, 6)
    with pytest.raises(ValueError, match="empty buffer"):
        next(prefetch(scalar_buffer(), 4))
    with pytest.raises(TypeError, match="n_steps is not one of"):
        prefetch(filled(), 4, n_steps=3)
    with pytest.raises(TypeError, match="out="):
        prefetch(filled(), 4, out=None)


@pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", [None, pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_a_loader_gets_distinct_batches_of_tensors(extra, start):
    torch = extra("torch")
    dataset = replaymem.integrations.torch.ReplayDataset(filled(), 8, count=5)
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=None, **workers))
    assert len({tuple(batch.ids.tolist()) for batch in batches}) == len(batches) == 5
    assert all(torch.equal(batch.obs + 1, batch.next_obs) for batch in batches)


def nested_batches():
    buffer, batches = every_kind()
    return buffer, [*batches, buffer.sample(2).torch()]


def test_pinning_reaches_every_array_of_every_kind_of_batch(extra, monkeypatch):
    """With no accelerator there is no pinned memory, so shared memory stands in for it."""
    torch = extra("torch")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone().share_memory_())
    for batch in nested_batches()[1]:
        pinned = torch.utils.data._utils.pin_memory.pin_memory(batch)
        assert type(pinned) is type(batch)
        for tensor, array in zip(arrays_of(pinned), arrays_of(batch), strict=True):
            assert (tensor.is_shared(), tensor.tolist()) == (True, array.tolist())


@pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_pins_every_tensor(extra, workers):
    torch = extra("torch")
    if not torch.cuda.is_available():
        pytest.skip("pinned memory needs a GPU")
    buffer, batches = nested_batches()
    dataset = replaymem.integrations.torch.ReplayDataset(buffer, 2, count=3)
    loaded = torch.utils.data.DataLoader(dataset, None, num_workers=workers, pin_memory=True)
    for batch in [*loaded, *(batch.pin_memory() for batch in batches)]:
        assert all(tensor.is_pinned() for tensor in arrays_of(batch))
    assert buffer.sample(2).torch("cuda").pin_memory().reward.is_cuda
