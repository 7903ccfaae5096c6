"""A `DeviceBuffer` is a `Replay`, and so is a mixture of them."""

import numpy as np
import pytest

from replaymem import Field, Mixture, ReplayBuffer, hindsight
from replaymem._util.nested import map_arrays
from replaymem.integrations import prefetch

from ..buffer.test_views import busy
from ..support import protocol_machine
from ..support.helpers import assert_frequencies
from ..support.protocol_machine import ALPHA, CAPACITY, FIELDS, OPTIONS, Lane, Subject


def to_numpy(reply):
    if hasattr(reply, "as_dict"):
        return reply.map(to_numpy)
    if isinstance(reply, tuple):
        return tuple(map(to_numpy, reply))
    return reply.numpy(force=True) if hasattr(reply, "numpy") else reply


class AsArrays:
    """The machine reads NumPy, and adds one step at a time."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        found = getattr(self.inner, name)
        return (lambda *a, **k: to_numpy(found(*a, **k))) if callable(found) else found

    def __len__(self):
        return len(self.inner)

    def view(self, **options):
        return AsArrays(self.inner.view(**options))

    def priorities(self, ids):
        return to_numpy(self.inner.priorities(ids)).astype(float)

    def add(self, *values):
        self.inner.add_vector(*map_arrays(lambda value: [value], values))


@pytest.mark.parametrize("alphas", [[None], [ALPHA], [ALPHA, None]], ids=str)
def test_it_keeps_to_the_protocol(extra, kind, device, alphas, monkeypatch):
    def on_device(buffer, size, reward_fn, **options):
        return to_numpy(hindsight(buffer.inner, size, extra("torch").sub, **options))

    def build():
        options = {"num_envs": 2, "device": device, **OPTIONS}
        members = [kind(2 * CAPACITY, *FIELDS, alpha=alpha, **options) for alpha in alphas]
        lanes = [Lane(AsArrays(of), env, n) for n, of in enumerate(members) for env in range(2)]
        whole = Mixture(members) if (is_mixed := len(members) > 1) else members[0]
        return Subject(AsArrays(whole), lanes, is_mixed, on_device=True)

    monkeypatch.setattr(protocol_machine, "hindsight", on_device)
    # So that the machine's short episodes evict nothing early, which test_machine.py covers.
    monkeypatch.setattr(extra("replaymem.device.rings"), "usual_slots", lambda rows, _: 2 * rows)
    protocol_machine.check_protocol(build, examples=8)


def counting(kind, device, first, **options):
    """Its one episode leads from `first` to `first + 5`."""
    number = Field((), "float32")
    host = ReplayBuffer(8, {"at": number, "goal": Field((), "float64")}, number, seed=0, **options)
    host.add_episode({"at": np.arange(6) + first, "goal": [-1] * 6}, range(5), [0] * 5)
    return kind.from_buffer(host, device)


def test_a_mixture_of_demonstrations_and_online_data_stays_on_the_device(kind, device):
    mix = Mixture([counting(kind, device, 100), counting(kind, device, 0, alpha=1)], [1, 3])
    batch = mix.sample((2, 8), n_step=2)
    batch.map(lambda tensor: tensor.device.type == device or pytest.fail("it left the device"))
    assert (batch.obs["at"] >= 100).tolist() == [[True] * 2 + [False] * 6] * 2
    mix.update_priorities(mix.ids(), 0 * mix.priorities(mix.ids()))
    batch = mix.sample(4)
    assert (batch.ids[1:].tolist(), batch.weight.tolist()) == ([-1] * 3, [1, 0, 0, 0])
    assert mix.take(batch.ids, mask=[True] * 4).mask.tolist() == [True, False, False, False]
    mix.update_priorities(batch.ids, batch.weight)


def test_hindsight_works_out_flags_from_tensors(torch, kind, device):
    options = {"goal": "goal", "achieved": "at", "share": 1, "gamma": 0.5}
    batch = hindsight(counting(kind, device, 0), 99, torch.sub, terminated_fn=torch.eq, **options)
    reached = batch.next_obs["at"] == batch.obs["goal"]
    again = hindsight(counting(kind, device, 0), 99, torch.sub, terminated_fn=None, **options)
    assert torch.equal(again.obs["goal"], batch.obs["goal"])  # from the buffer's seed
    assert 0 < reached.sum() < 99
    assert torch.equal(batch.terminated, reached)
    assert torch.equal(batch.discount, 0.5 * ~reached)
    assert torch.equal(batch.reward.double(), batch.next_obs["at"] - batch.obs["goal"])


def test_the_loaders_take_it(extra, torch, kind, device):
    ours, twin = (counting(kind, device, 0) for _ in range(2))
    dataset = extra("replaymem.integrations.torch").ReplayDataset(ours, 4, count=2, device=device)
    for batch in [*prefetch(ours, 4, count=2), *torch.utils.data.DataLoader(dataset, None)]:
        assert torch.equal(batch.ids, twin.sample(4).ids)


def test_what_needs_a_host_buffer_says_so(extra, kind, device):
    buffer = counting(kind, device, 0)
    with pytest.raises(ValueError, match=r"on .*the host.*from_buffer"):
        Mixture([buffer, ReplayBuffer(8, **buffer.fields)])
    with pytest.raises(ValueError, match="already; draw from it"):
        extra("replaymem.integrations.torch").DeviceSampler(buffer, device)


def test_views_give_tensors_and_copies_go_through_the_host(extra, kind, device):
    host = busy(alpha=0.5)
    buffer, torch = kind.from_buffer(host, device, capacity=600), extra("torch")
    table = buffer.episodes()
    assert sorted(table.length) == sorted(host.episodes().length)
    view = buffer.view(table.id, weights=np.arange(len(table)) % 3)
    ids = to_numpy(buffer.ids())
    weights = table.id.searchsorted(to_numpy(buffer.locate(ids).episode)) % 3
    chances = weights * to_numpy(buffer.priorities(ids)) ** 0.5
    for batches in [1, 400]:  # by listing, and by rejection
        drawn = torch.cat([view.sample(20_000 // batches).ids for _ in range(batches)])
        assert drawn.device == view.ids().device == buffer.device
        assert_frequencies(to_numpy(drawn), dict(zip(ids.tolist(), chances, strict=True)))
    goals = Mixture([view, buffer.holdout(0.5)[1]]).sample_windows((2, 4), 3, across=True)
    assert torch.is_tensor(goals.mask)
    assert f"400 of {buffer.capacity}" in str(buffer)
    with pytest.raises(TypeError, match="from_buffer"):
        buffer.extend_from(host)
