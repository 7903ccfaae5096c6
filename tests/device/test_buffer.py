"""What is particular to a `DeviceBuffer`: its refusals, its memory, and what it cannot refuse."""

import copy
import gc
import pickle
import threading
import time
import warnings

import numpy as np
import pytest

from replaymem import Field, History, ReplayBuffer, Rollout

from ..support.helpers import assert_frequencies, run_python, scalar_buffer, walk

NUMBER = Field((), "float32")


@pytest.fixture
def build(kind, device):
    def build(capacity=16, obs=NUMBER, **options):
        return kind(capacity, obs, NUMBER, device=device, **{"num_envs": 2, "seed": 0} | options)

    return build


@pytest.fixture
def step_of(torch, device):
    def step_of(at, count=2, **changes):
        """Environment e leads from 100e + at to the next number."""
        obs = 100 * torch.arange(count, device=device, dtype=torch.float32) + at
        flags = torch.zeros(count, dtype=torch.bool, device=device)
        step = {"obs": obs, "action": obs, "reward": obs, "next_obs": obs + 1}
        return step | {"terminated": flags, "truncated": flags} | changes

    return step_of


def pairs(buffer, n_step=1):
    batch = buffer.get(buffer.ids(), n_step)
    return sorted(zip(batch.obs.tolist(), batch.next_obs.tolist(), strict=True))


@pytest.mark.parametrize("name", ["obs", "action", "reward", "next_obs", "terminated", "skip"])
def test_a_wrong_shape_dtype_or_device_changes_nothing(build, step_of, name):
    buffer = build()
    buffer.add_vector(**step_of(0))
    before, good = pickle.dumps(buffer), step_of(1).get(name, step_of(1)["truncated"])
    for bad, message in [
        (good[:1], r"has shape \(1,\), expected \(2,\)"),
        (good[:, None], r"has shape \(2, 1\)"),
        (good.double(), "is torch.float64, expected"),
        (good.to("meta"), "is on meta, and the buffer on"),
        (good.to_sparse(), "must be a dense tensor"),
        ("text", "must be numbers"),
    ]:
        with pytest.raises(ValueError, match=f"{name} {message}"):
            buffer.add_vector(**step_of(1, **{name: bad}))
    assert pickle.dumps(buffer) == before


def test_other_bad_arguments_are_refused(torch, kind, build, step_of):
    buffer = build(extras={"cost": NUMBER})
    with pytest.raises(ValueError, match="empty buffer"):
        buffer.sample(1)
    extras = {"cost": [0, 0]}
    for changes, message in [
        ({}, "extras lacks the key 'cost'"),
        ({"extras": extras | {"more": 0}}, "unknown key 'more'"),
        ({"extras": extras, "envs": [0, 0]}, "an environment twice"),
        ({"extras": extras, "envs": [0, 2]}, "envs holds 2"),
        ({"extras": extras, "priority": 1}, "no priorities"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.add_vector(**step_of(0, **changes))
    assert len(buffer) == 0
    with pytest.raises(ValueError, match="at least num_envs"):
        build(1)
    with pytest.raises(ValueError, match="cannot use the device 'abacus'"):
        kind(2, NUMBER, NUMBER, num_envs=1, device="abacus")
    with pytest.raises(ValueError, match="only a DeviceBuffer"):
        ReplayBuffer(2, Field((), "float32", store=torch.bfloat16), NUMBER)
    with pytest.raises(ValueError, match="cannot store int64 as bfloat16"):
        Field((), "int64", store="bfloat16")


@pytest.mark.parametrize(
    ("store", "largest", "too_large"),
    [("float16", 65519.996, 65520), ("bfloat16", 3.3961773e38, 3.3961776e38)],
)
def test_a_value_that_overflows_ends_its_episode(torch, build, step_of, store, largest, too_large):
    buffer = build(obs=Field((), "float32", store=store), num_envs=4)
    values = step_of(0, 4)["obs"].new_tensor([largest, -too_large, torch.inf, torch.nan])
    stored = values.to(getattr(torch, store)).float()
    assert stored.isfinite().tolist() == [True, False, False, False]
    with pytest.warns(RuntimeWarning, match="left out 1 steps"):  # noqa: PT031
        ids = buffer.add_vector(**step_of(0, 4, next_obs=values))
        assert buffer.stats()["left_out"] == 1
    assert ids.tolist() == [0, -1, 2, 3]
    found = buffer.get([0, 2, 3]).next_obs
    torch.testing.assert_close(found, stored[[0, 2, 3]], rtol=0, atol=0, equal_nan=True)


def test_states_are_compared_by_their_bits(torch, build, step_of):
    buffer, like = build(), step_of(0)["obs"].new_tensor
    buffer.add_vector(**step_of(0, next_obs=like([0.0, torch.nan])))
    ids = buffer.add_vector(**step_of(1, obs=like([-0.0, torch.nan])))
    assert buffer.locate(ids).step.tolist() == [0, 1]
    assert buffer.get(ids).obs[0].signbit()


@pytest.mark.parametrize("envs", [[1, 1], [0, 2], [-1, 0]])
def test_a_bad_tensor_of_envs_stores_no_wrong_row(torch, build, step_of, device, envs):
    buffer = build()
    buffer.add_vector(**step_of(0))
    with pytest.warns(RuntimeWarning, match="entry of envs"):  # noqa: PT031
        buffer.add_vector(**step_of(1), envs=torch.tensor(envs, device=device))
        assert len(buffer) == 2
    assert not buffer.locate([1]).open


def wait_for_warning(text, act):
    """With no further call to the buffer, as in a captured loop."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        act()
        deadline = time.monotonic() + 60
        while not any(text in str(warning.message) for warning in caught):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_it_warns_unasked(extra, torch, build, step_of, monkeypatch):
    monkeypatch.setattr(extra("replaymem.device.watch"), "_SECONDS", 0.01)
    buffer, nan = build(alpha=1), step_of(0)["obs"] * torch.nan
    wait_for_warning("left out 2 steps", lambda: buffer.add_vector(**step_of(0, reward=nan)))
    ids = buffer.add_vector(**step_of(0))
    wait_for_warning("skipped 2 priorities", lambda: buffer.update_priorities(ids, nan))
    wait_for_warning("obs was not", lambda: [buffer.add_vector(**step_of(0)) for _ in range(100)])


def test_a_dropped_buffer_leaves_no_thread(build):
    before, buffer = set(threading.enumerate()), build()
    (thread,) = set(threading.enumerate()) - before
    del buffer
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_bad_priorities_are_skipped_and_the_rest_are_set(build, step_of):
    buffer = build(alpha=2, num_envs=5)
    ids = buffer.add_vector(**step_of(0, 5), priority=2)
    values = step_of(0)["obs"].double().new_tensor([-1e-300, np.inf, 1e15, 1e-300, 3])
    with pytest.warns(RuntimeWarning, match="skipped 3 priorities"):  # noqa: PT031
        buffer.update_priorities(ids, values)
        assert buffer.stats()["refused_priorities"] == 3
    assert buffer.priorities(ids).tolist() == [2, 2, 2, 2.0**-126, 3]
    with pytest.raises(ValueError, match=r"must be from 0 to 1e\+14, got -1"):
        buffer.update_priorities([0, 1], [5, -1])
    assert buffer.stats()["max_priority"] == 3


@pytest.mark.parametrize("alpha", [None, 0, 0.5])
def test_rows_are_drawn_as_often_as_they_should_be(build, step_of, alpha):
    buffer = build(3 * 500, num_envs=3, alpha=alpha)  # three levels of the tree
    for at in range(12):
        buffer.add_vector(**step_of(at, 3), skip=[False, at % 3 > 0, at > 0])
    ids, chances = buffer.ids(), dict.fromkeys(buffer.ids().tolist(), 1)
    if alpha is not None:
        buffer.update_priorities(ids, (ids % 5).float())
        chances = {id: (id % 5) ** alpha for id in chances if id % 5}
    assert_frequencies(buffer.sample(40_000).ids.tolist(), chances)
    drawn = [buffer.sample_ids(1)[0].item() for _ in range(1000)]
    assert_frequencies(drawn, chances)
    whole = {id: chance for id, chance in chances.items() if id % 3 == 0 and id // 3 < 9}
    assert_frequencies(buffer.sample_ids(40_000, after=3)[0].tolist(), whole)
    newest = {id: chances[id] for id in [2, 7, 10, 30, 33] if id in chances}
    assert_frequencies(buffer.sample_ids(40_000, newest=6)[0].tolist(), newest)


def test_its_random_numbers_have_no_pattern(extra, device):
    stream = extra("replaymem.device.stream").Stream(device)
    stream.start(np.random.SeedSequence(0))
    numbers = stream.integers(1 << 18).numpy(force=True)
    for part in [numbers % 16, numbers >> 59, numbers % 15]:
        size = part.max() + 1
        for lag in [1, 2, 256]:
            pairs = (part[:-lag] * size + part[lag:])[::2]
            assert_frequencies(pairs, dict.fromkeys(range(size**2), 1))


def test_short_episodes_evict_rows_early_and_it_says_so(torch, build, step_of, device):
    buffer, ends = build(200), torch.tensor([True, False], device=device)
    for at in range(150):
        buffer.add_vector(**step_of(at, terminated=ends))
    stats = buffer.stats()
    assert (stats["size"], stats["evicted_early"]) == (52 + 100, 150 - 52)
    assert pairs(buffer) == [(at, at + 1) for at in [*range(98, 250)]]


@pytest.mark.parametrize("stop", range(1, 6))
def test_an_interrupted_add_leaves_no_wrong_row(torch, build, step_of, device, stop):
    class Interrupting(torch.overrides.TorchFunctionMode):
        writes = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            self.writes += function.__name__ in ("index_put_", "copy_", "__setitem__")
            if self.writes > stop:
                raise KeyboardInterrupt
            return function(*arguments, **options or {})

    buffer = build(4)
    for at in [0, 10, 20]:
        buffer.add_vector(**step_of(at))
    with pytest.raises(KeyboardInterrupt), Interrupting():
        buffer.add_vector(**step_of(30))
    for expected in [20], [20, 40]:
        batch = buffer.get(buffer.ids())
        assert batch.obs.tolist() == [at + env for at in expected for env in (0, 100)]
        assert batch.action.tolist() == batch.obs.tolist() == (batch.next_obs - 1).tolist()
        buffer.add_vector(**step_of(40))


def test_it_works_in_and_out_of_inference_mode_and_keeps_no_graph(torch, build, step_of):
    with torch.inference_mode():
        buffer = build(alpha=1)
        rollout = Rollout(buffer, step_of(0)["obs"])
        buffer.add_vector(**step_of(0))
    step = step_of(1)
    rollout.step(step["action"], step["reward"], step["obs"].requires_grad_(), [0, 0], [0, 0])
    batch = buffer.sample(4)
    buffer.update_priorities(batch.ids, batch.weight.requires_grad_() * 2)
    assert not buffer.sample(4).next_obs.requires_grad
    assert not buffer.priorities([0]).requires_grad


def test_like_takes_the_fields_and_fills_the_budget(torch, kind, device):
    obs = {"history": torch.zeros(8, 40, device=device), "id": torch.zeros(8, device=device).int()}
    action, options = torch.zeros(8, 3, device=device), {"frame_stack": {"history": History(10)}}
    buffer = kind.like(obs, action, memory="1.5 MiB", store="bfloat16", **options)
    fields = {"history": Field((40,), "float32", "bfloat16"), "id": Field((), "int32")}
    assert buffer.fields == {"obs": fields, "action": Field((3,), "float32"), "extras": {}}
    assert (buffer.num_envs, buffer.device.type) == (8, device)
    larger = kind.like(obs, action, capacity=buffer.capacity + 8, store="bfloat16", **options)
    assert buffer.nbytes <= 1.5 * 2**20 < larger.nbytes
    assert kind.like(obs, action, memory="1GB", capacity=20).capacity == 16
    for arguments, message in [
        ({"memory": "12"}, "such as '12GB'"),
        ({"memory": 100}, r"one step needs [\d,]+ bytes"),
        ({}, "give memory="),
        ({"capacity": 9, "extras": {"cost": action[:2]}}, "a row for each environment"),
        ({"capacity": 9, "extras": {"cost": 1}}, r"extras\['cost'\] must be a tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kind.like(obs, action, **arguments)


def test_one_that_does_not_fit_says_what_would(kind, device):
    image = Field((1000, 1000), "float32")
    with pytest.raises(MemoryError, match=r"takes 408,\d+\.\d+ GB.*capacity=([\d,]+),") as refusal:
        kind(10**8, image, NUMBER, num_envs=4, device=device)
    fits = int(str(refusal.value).split("capacity=")[1].split()[0].replace(",", ""))
    room = float(str(refusal.value).split("room for ")[1].split()[0].rstrip("."))
    assert kind(fits, image, NUMBER, num_envs=4, device="meta").nbytes / 1e9 == pytest.approx(
        0.9 * room, abs=0.05
    )


@pytest.mark.parametrize("envs", [None, 3])
def test_a_dataset_of_short_episodes_gets_there_whole(kind, device, envs):
    host = scalar_buffer(60, compress=True, alpha=1)
    for first in range(0, 400, 10):
        host.add_episode(range(first, first + 3), [0, 0], [1, 2], [True, False], priority=first)
        walk(host, [1000 + first, 1010 + first])
    buffer = kind.from_buffer(host, device, num_envs=envs)
    assert pairs(buffer, 4) == pairs(host, 4)
    assert sorted(buffer.priorities(buffer.ids()).tolist()) == sorted(host.priorities(host.ids()))
    assert buffer.capacity == 60
    assert buffer.locate(buffer.ids()).env.bincount().tolist() == [60 // (envs or 1)] * (envs or 1)


def test_uneven_environments_lose_no_row_and_a_smaller_capacity_keeps_the_newest(
    kind, device, tmp_path
):
    host = scalar_buffer(8, num_envs=2)
    walk(host, range(8))
    walk(host, [20, 21], env=1)
    host.save(path := tmp_path / "host.npz")
    with pytest.warns(UserWarning, match="grows from 8 to 14.*one must hold 7 rows"):
        buffer = kind.load(path, device)
    assert (pairs(buffer, 9), buffer.capacity) == (pairs(host, 9), 14)
    smaller = kind.load(path, device, capacity=3, alpha=0.5, num_envs=1)
    assert (pairs(smaller, 9), smaller.alpha) == ([(5, 7), (6, 7), (20, 21)], 0.5)
    assert smaller.priorities(smaller.ids()).tolist() == [1, 1, 1]
    assert pairs(kind.from_buffer(host, device, capacity=3, num_envs=1)) == pairs(smaller)


def test_bfloat16_is_float32_on_the_host_and_comes_back(kind, build, step_of, device, tmp_path):
    buffer = build(obs=Field((), "float32", store="bfloat16"))
    buffer.add_vector(**step_of(0.3))
    buffer.save(path := tmp_path / "saved.npz")
    host, loaded = ReplayBuffer.load(path), kind.load(path, device)
    assert pairs(host) == pairs(loaded) == [(0.30078125, 1.296875), (100.5, 101.5)]
    assert (host.fields["obs"], loaded.fields) == (NUMBER, buffer.fields)
    path.write_bytes(path.read_bytes().replace(b"reward.npy", b"reword.npy"))
    with pytest.raises(ValueError, match="damaged"):
        kind.load(path, device)


def test_a_stored_one_still_loads(kind, device, data):
    buffer = kind.load(data / "device-2.npz", device)
    assert buffer.fields["obs"] == Field((), "float32", store="bfloat16")
    assert buffer.ids().tolist() == [2, 3, 4, 5]
    assert pairs(buffer, 2) == [(1, 3), (2, 3), (101, 103), (102, 103)]


def test_a_copy_keeps_the_attributes_of_a_subclass(kind, device):
    class Named(kind):
        def __init__(self):
            self.before = 1
            super().__init__(2, NUMBER, NUMBER, num_envs=1, device=device)
            self.after = 2

    twin = copy.deepcopy(copy.deepcopy(Named()))
    assert (type(twin), twin.before, twin.after, twin.capacity) == (Named, 1, 2, 2)


def test_autocast_changes_no_value(torch, build, step_of, device):
    buffer = build(obs=Field((6,), "float32", store="float16"), frame_stack=History(2, [2, 1]))
    obs = torch.arange(12.0, device=device).view(2, 6) + 1000
    with torch.autocast(device, torch.bfloat16):
        buffer.add_vector(**step_of(1001, obs=obs, next_obs=obs + 1))
        batch = buffer.get(buffer.ids(), n_step=2)
    assert (batch.next_obs.tolist(), batch.reward.tolist()) == ((obs + 1).tolist(), [1001, 1101])


def test_it_keeps_its_lock_while_another_thread_compiles(torch, build):
    buffer, found = build(), []

    def backend(graph, inputs):
        thread = threading.Thread(target=lambda: found.append(buffer.paused()))
        thread.start()
        thread.join()
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(1))
    assert found == [buffer.paused()]


@pytest.mark.posix
def test_a_child_that_is_forked_during_another_threads_call_can_use_it(kind):
    """In a new process, since what PyAV keeps for the main thread would hang such a child."""
    source = """
        import multiprocessing, threading, replaymem as rm
        from replaymem.integrations.torch import DeviceBuffer

        buffer = DeviceBuffer(2, *[rm.Field((), "float32")] * 2, num_envs=1, device="cpu")
        child = multiprocessing.get_context("fork").Process(target=len, args=[buffer], daemon=True)
        with buffer.paused():
            (thread := threading.Thread(target=child.start)).start()
            thread.join()
        child.join(60)
        print(child.exitcode)
    """
    assert run_python(source) == "0\n"


@pytest.mark.posix
def test_forked_children_draw_unlike_their_parent_and_each_other(kind):
    source = """
        import os, torch
        from replaymem.integrations.torch import DeviceBuffer

        obs, flags = torch.zeros(999), torch.zeros(999, dtype=torch.bool)
        buffer = DeviceBuffer.like(obs, obs, capacity=999, seed=0)
        torch.set_num_threads(1)
        buffer.add_vector(obs, obs, obs, obs, flags, flags)
        is_child = any(not (child := os.fork()) or os.waitpid(child, 0)[1] for _ in range(2))
        print(buffer.sample(8).ids.tolist(), flush=True)
        if is_child:
            os._exit(0)
    """
    assert len(set(run_python(source).splitlines())) == 3
