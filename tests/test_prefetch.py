import threading

import pytest

import replaymem
from replaymem.integrations import prefetch

from .helpers import scalar_buffer, walk
from .redis_server import wait_until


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
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_loader_gets_distinct_batches_of_tensors(extra, start):
    torch = extra("torch")
    dataset = replaymem.integrations.torch.ReplayDataset(filled(), 8, count=5)
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=None, **workers))
    assert len({tuple(batch.ids.tolist()) for batch in batches}) == len(batches) == 5
    assert all(torch.equal(batch.obs + 1, batch.next_obs) for batch in batches)
