"""`DeviceSampler`, on the CPU and on any GPU, against what the host draws from the same seed."""

import multiprocessing
import threading

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

from replaymem import Field, Mixture, RateLimit, ReplayBuffer, ReplayMemory

from ..buffer.episode_rules import NAMES, choices, described, paths_in
from ..buffer.test_soak import BufferMachine, windows
from ..support.helpers import numbered_episode, scalar_buffer, walk
from ..support.saves import started

MODES = pytest.mark.parametrize("resident", [False, True], ids=["staged", "resident"])


@pytest.fixture
def torch(extra):
    return extra("torch")


@pytest.fixture(params=["cpu", "cuda"])
def sampler_of(request, extra, torch, staging):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    kind = extra("replaymem.integrations.torch").DeviceSampler
    return lambda buffer, resident=True: kind(buffer, request.param, resident=resident)


def on_host(batch, device=None):
    def to_numpy(tensor):
        if isinstance(tensor, np.ndarray) and tensor.dtype == object:  # text stays on the host
            return tensor
        assert device in (None, tensor.device)
        assert tensor.is_contiguous()
        return tensor.numpy(force=True)

    return described(batch.map(to_numpy).as_dict())


def check(sampler, method, *arguments, **options):
    """Returns the device's batch, and what it must hold."""
    members = getattr(sampler.buffer, "_buffers", [sampler.buffer])
    members[0].seed(7)
    try:
        wanted = described(getattr(sampler.buffer, method)(*arguments, **options).as_dict())
    except ValueError as error:
        with pytest.raises(ValueError, match=str(error)[:20]):
            getattr(sampler, method)(*arguments, **options)
        return []
    members[0].seed(7)
    batch = getattr(sampler, method)(*arguments, **options)
    assert on_host(batch, sampler.device) == wanted
    return [(batch, wanted)]


def test_both_modes_follow_the_state_machine(sampler_of):
    class Machine(BufferMachine):
        def __init__(self):
            super().__init__()
            self.samplers, self.held = [], []

        def each_sampler(self):
            if not self.samplers or self.samplers[0].buffer is not self.buffer:
                is_packed = any(self.buffer._engine.layout.packing.chunk_bytes)
                self.samplers = [sampler_of(self.buffer, mode) for mode in {False, not is_packed}]
            return self.samplers

        @invariant()
        def often_draws_what_the_host_draws(self):
            for sampler in self.each_sampler() if self.rng.random() < 0.6 else []:
                self.held += check(sampler, "sample", 24, 1 + len(self.held) % 3)

        @rule(size=st.integers(0, 9) | st.sampled_from([(2, 3), (3, 2), (0, 2)]), window=windows)
        def sample_on_the_device(self, size, window):
            for sampler in self.each_sampler() * 2:
                self.held += check(sampler, "sample", size, **window)

        @rule(
            length=st.integers(1, 4), before=st.integers(0, 2), across=st.booleans(), picks=choices
        )
        def windows_on_the_device(self, length, before, across, picks):
            fields = self.model.fields | {"next_obs": self.model.fields["obs"]}
            paths = [path for name in NAMES for path in paths_in(fields.get(name), (name,))]
            options = {"fields": picks and [paths[n % len(paths)] for n in picks]}
            options |= {"before": before, "across": across, "pad": length > 2}
            for sampler in self.each_sampler() * 2:
                self.held += check(
                    sampler, "sample_windows", (2, 3) if before else 5, length, **options
                )

        def teardown(self):
            assert all(on_host(batch) == wanted for batch, wanted in self.held)
            super().teardown()

    run_state_machine_as_test(Machine, settings=settings(max_examples=settings().max_examples // 3))


@MODES
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "int8", "complex128", "float16"])
def test_every_dtype_and_empty_fields(sampler_of, resident, dtype):
    buffer = ReplayBuffer(
        9, {"a": Field((3,), dtype), "none": Field((0,), dtype)}, Field((), dtype)
    )
    buffer.add_episode(
        {"a": np.arange(18).reshape(6, 3), "none": np.zeros((6, 0))}, range(5), range(5)
    )
    sampler = sampler_of(buffer, resident)
    assert (
        check(sampler, "sample", 7)
        + check(sampler, "sample", 7)
        + check(sampler, "sample_windows", 2, 2)
        + check(sampler, "sample", (2, 3))
        + check(sampler, "sample_sequences", (2, 3), 2)
    )


def wide_buffer(capacity, **options):
    extras = {"latent": Field((32,), "float32")}
    return ReplayBuffer(
        capacity,
        Field((4, 250), "uint8"),
        Field((), "int64"),
        extras=extras,
        frame_stack=4,
        **options,
    )


def play(buffer, steps, seed=0):
    frames = np.random.default_rng(seed).integers(256, size=(steps + 4, 250), dtype=np.uint8)
    stacks = frames[np.arange(steps + 1)[:, None] + np.arange(4)]
    buffer.add_episode(stacks, range(steps), range(steps), extras={"latent": frames[:steps, :32]})


def test_only_what_changed_is_sent_and_each_frame_once(sampler_of, extra, monkeypatch):
    module, sent = extra("replaymem.integrations._device.mirror"), []
    send = module.send_copies
    monkeypatch.setattr(
        module, "send_copies", lambda arrays, to: sent.extend(arrays[1::2]) or send(arrays, to)
    )

    def bytes_sent():
        assert check(sampler, "sample", 500)
        return sum(sent.pop().nbytes for _ in range(len(sent)))

    play(buffer := wide_buffer(20_000), 20_000)
    sampler = sampler_of(buffer)
    assert bytes_sent() == 20_004 * 250 + 20_000 * 136 > 0.99 * sampler.nbytes
    assert bytes_sent() == 0
    play(buffer, 10, seed=1)
    assert bytes_sent() == 14 * 250 + 10 * 136
    buffer.update([99, 500, 99], reward=[1, 2, 3], extras={"latent": np.ones((3, 32))})
    buffer.relabel(lambda batch: -batch.reward)
    assert bytes_sent() == 2 * 128
    buffer.update(buffer.ids(), extras={"latent": np.full((20_000, 32), 2)})  # past the log's end
    assert bytes_sent() == 20_000 * 128


def test_a_mirror_grows_for_short_episodes(sampler_of):
    sampler = sampler_of(buffer := wide_buffer(300))
    before = sampler.nbytes
    for seed in range(200):
        play(buffer, 2, seed)
        assert check(sampler, "sample", 50)
    assert 2 * before < sampler.nbytes < 3 * before


def keep_writing(buffer, stop):
    step = 0
    while not stop.is_set():
        step += 1
        buffer.add(
            np.full(500, step), step, 0, np.full(500, step + 1), step % 7 == 0, extras={"echo": 0}
        )
        buffer.update(buffer.ids()[-9::4], reward=[step] * 3, extras={"echo": [step] * 3})


@MODES
@pytest.mark.linux
def test_no_row_is_torn_by_another_process(sampler_of, resident):
    number, context = Field((), "int64"), multiprocessing.get_context("spawn")
    buffer = ReplayBuffer(40, Field((500,), "int64"), number, extras={"echo": number}, shared=True)
    buffer.extend(
        np.zeros((9, 500)),
        *[np.zeros(9)] * 2,
        np.ones((9, 500)),
        np.ones(9),
        extras={"echo": np.zeros(9)},
    )
    sampler, stop, seen = sampler_of(buffer, resident), context.Event(), set()
    (writer := context.Process(target=keep_writing, args=[buffer, stop])).start()
    try:
        while len(seen) < 300 and writer.is_alive():
            batch = sampler.sample(64)
            assert ((batch.obs == batch.action[:, None]) & (batch.next_obs == batch.obs + 1)).all()
            assert (batch.extras["echo"] == batch.reward).all()
            seen.add(int(batch.ids.max()))
    finally:
        stop.set()
        writer.join()
    assert writer.exitcode == 0


@MODES
def test_a_rate_limit_is_awaited_with_no_pause_held(sampler_of, resident):
    sampler = sampler_of(buffer := scalar_buffer(limit=RateLimit(2, timeout=60)), resident)
    (adder := threading.Thread(target=walk, args=[buffer, range(101)])).start()
    while buffer.stats()["drawn"] < 198:
        batch = sampler.sample(2)
        assert (batch.obs == batch.ids).all()
    adder.join()
    sampler.sample(9)
    with buffer.paused():  # 207 rows have been drawn, and five more adds let a draw start
        (adder := threading.Timer(0.1, walk, [buffer, range(6)])).start()
        assert len(sampler.sample(1)) == 1
        assert buffer.stats()["added"] == 105
    adder.join()


def test_one_thread_may_draw_in_a_pause_while_another_waits_to(sampler_of):
    walk(buffer := scalar_buffer(), [0, 1])
    sampler = sampler_of(buffer)
    with buffer.paused():
        other = started(sampler.sample, 1)
        assert len(sampler.sample(1)) == 1
    other.join(60)
    assert not other.is_alive()


def test_a_mirror_may_be_used_from_several_streams(torch, extra):
    if not torch.cuda.is_available():
        pytest.skip("streams need a GPU")
    walk(buffer := scalar_buffer(1), [0, 1])
    sampler = extra("replaymem.integrations.torch").DeviceSampler(buffer, "cuda", resident=True)
    streams, batches = [torch.cuda.Stream() for _ in range(2)], []
    for step in range(1, 21):
        walk(buffer, [step, step + 1])
        for stream, cycles in zip(streams, [20_000_000, 0], strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)
                batches.append(sampler.sample(1))
    torch.cuda.synchronize()
    assert [int(batch.obs) for batch in batches] == np.repeat(range(1, 21), 2).tolist()


@MODES
def test_priorities_come_back_from_the_device_and_fields_change_apart(sampler_of, resident, torch):
    walk(buffer := scalar_buffer(alpha=1), range(5))
    with torch.inference_mode():
        sampler = sampler_of(buffer, resident)
    walk(buffer, range(3))
    for _ in range(2):
        batch, scale = (
            sampler.sample(200),
            torch.ones((), device=sampler.device, requires_grad=True),
        )
        errors = scale * batch.obs * (batch.ids == 3)
        batch.reward += 1
        batch.next_obs += 1
        errors.sum().backward()
    sampler.update_priorities(batch.ids, errors.bfloat16())
    assert sampler.sample(50).ids.unique().tolist() == [3]


def test_what_cannot_be_resident_is_staged(sampler_of):
    play(
        packed := ReplayBuffer(
            9,
            Field((4, 250), "uint8"),
            Field((), "int64"),
            extras=wide_buffer(1).fields["extras"],
            compress=True,
        ),
        9,
    )
    memory = ReplayMemory(9, (2,), 1)
    memory.add_episode(*numbered_episode(0, 4))
    for buffer, cause in [
        (packed, "compressed"),
        (memory.buffer, "ReplayMemory"),
        (Mixture([packed], [1]), "Mixture"),
    ]:
        with pytest.raises(ValueError, match=f"{cause}.*resident=False"):
            sampler_of(buffer)
        sampler = sampler_of(buffer, resident=False)
        assert (
            check(sampler, "sample", 5)
            + check(sampler, "sample", 5)
            + check(sampler, "sample_windows", 2, 2)
        )


@pytest.mark.filterwarnings("ignore:this buffer needs at least")
def test_a_mirror_that_does_not_fit_and_a_missing_device_are_named(sampler_of, extra):
    huge = ReplayBuffer(10**6, Field((10**6,), "uint8"), Field((), "int64"))
    with pytest.raises(MemoryError, match=r"1,007.\d+ GB does not fit.*resident=False"):
        sampler_of(huge)
    with pytest.raises(ValueError, match="cannot use the device 'cuda:99'"):
        extra("replaymem.integrations.torch").DeviceSampler(huge, "cuda:99")


@MODES
@pytest.mark.parametrize(
    "options", [{"n_step": 0}, {"n_step": 1 << 31}, {"n_step": 1.5}, {"gamma": 2}, {"beta": -1}]
)
def test_a_bad_argument_gets_the_hosts_error_and_draws_nothing(sampler_of, resident, options):
    walk(buffer := scalar_buffer(limit=RateLimit(2)), range(2))
    with pytest.raises((TypeError, ValueError)) as wanted:
        buffer.sample(1, **options)
    with pytest.raises(wanted.type) as raised:
        sampler_of(buffer, resident).sample(1, **options)
    assert str(raised.value) == str(wanted.value)
    assert buffer.stats()["drawn"] == 0


def test_the_cpu_gets_the_hosts_batches_with_no_staging(extra, torch, monkeypatch):
    monkeypatch.delattr(extra("replaymem.integrations._device.staged"), "Stager")
    play(buffer := wide_buffer(20, alpha=1), 30)
    sampler = extra("replaymem.integrations.torch").DeviceSampler(buffer, "cpu")
    assert check(sampler, "sample", (2, 3), 2, 0.5, 1)
    assert check(sampler, "sample_windows", 3, 4, before=1, pad=True, fields=["obs"])
    assert check(sampler, "sample_windows", 3, 4, finals=True)
    assert check(sampler, "sample_sequences", 3, 4)
