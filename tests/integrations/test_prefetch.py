import itertools
import threading
from contextlib import nullcontext

import pytest

import replaymem
from replaymem import Mixture, RateLimit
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


def loader_of(extra, buffer, start, count=None, **options):
    dataset = extra("replaymem.integrations.torch").ReplayDataset(buffer, 8, count=count)
    workers = {"num_workers": 1, "multiprocessing_context": start, "timeout": 120}
    return extra("torch").utils.data.DataLoader(dataset, None, **workers, **options)


forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@forks
@pytest.mark.parametrize("start", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_a_worker_does_not_go_on_drawing_from_a_stale_copy(extra, start):
    loader = loader_of(extra, Mixture([filled(), buffer := filled()]), start)
    next(batches := iter(loader))
    walk(buffer, [0, 1])
    with pytest.raises(RuntimeError, match=r"older copy of it; build the buffer with shared=True"):
        list(itertools.islice(batches, 9))


@forks
@pytest.mark.posix
@pytest.mark.parametrize("persistent", [False, True])
def test_collecting_and_then_iterating_needs_new_workers(extra, persistent):
    walk(buffer := scalar_buffer(1, alpha=1), [0, 1])
    loader = loader_of(extra, buffer, "fork", 3, persistent_workers=persistent)
    for _ in range(2):
        assert [batch.obs.max() for batch in loader] == [0] * 3
        buffer.end_episode()
    walk(buffer, [1, 2])
    with pytest.raises(RuntimeError, match="shared=True") if persistent else nullcontext():
        assert [batch.obs.min() for batch in loader] == [1] * 3


@forks
@pytest.mark.posix
def test_new_priorities_make_a_copy_stale_too(extra):
    walk(buffer := scalar_buffer(alpha=1), range(9))
    batches = iter(loader_of(extra, buffer, "fork"))
    buffer.update_priorities(next(batches).ids, [9] * 8)
    with pytest.raises(RuntimeError, match="shared=True"):
        list(itertools.islice(batches, 9))


@forks
@pytest.mark.linux
def test_a_worker_follows_a_shared_buffer_and_only_that_can_have_a_limit(extra):
    private, shared = (scalar_buffer(1, limit=RateLimit(8), shared=s) for s in [False, True])
    with pytest.raises(ValueError, match="rate limit; build the buffer with shared=True"):
        next(iter(loader_of(extra, private, "fork")))
    batches = iter(loader_of(extra, shared, "fork", 4))
    walk(shared, range(5))
    assert [batch.obs.max() for batch in batches][-1] > 0


def test_the_device_is_the_one_that_its_name_means_to_the_caller(extra, monkeypatch):
    """Each thread has a current card. With none to be had, `meta` stands in for the caller's."""
    torch, caller = extra("torch"), threading.current_thread()
    empty = torch.empty

    def on_current_card(size, device):
        return empty(size, device="meta" if threading.current_thread() is caller else "cpu")

    monkeypatch.setattr(torch, "empty", on_current_card)
    assert next(prefetch(filled(), 4, device="cuda")).obs.is_meta


def test_a_batch_is_not_overwritten_while_another_stream_reads_it(extra):
    torch = extra("torch")
    if not torch.cuda.is_available():
        pytest.skip("streams need a GPU")
    plain, copies = filled(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in prefetch(filled(), 4096, count=30, device="cuda"):
            torch.cuda._sleep(20_000_000)
            copies.append(batch.obs.clone())
    torch.cuda.synchronize()
    assert [copy.tolist() for copy in copies] == [plain.sample(4096).obs.tolist() for _ in copies]
