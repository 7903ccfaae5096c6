"""Adding, drawing and setting priorities read nothing back, so they compile and can be captured."""

import contextlib
import itertools
import re
import sys

import pytest

from replaymem import Field, History, Rollout
from replaymem._util.nested import leaves, map_arrays

ENVS = 4
OBS = {"plain": Field((3,), "float32", store="float16"), "history": Field((6,), "float32")}
ACTION, EXTRAS = Field((2,), "float32", store="bfloat16"), {"cost": Field((), "float32")}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch.*", "ignore:.*DeviceBuf")


def make_loop(torch, kind, device, alpha, has_finals=True):
    """A buffer, and a function that adds a step, draws in every static way and sets priorities."""
    options = {"frame_stack": {"history": History(2, [2, 1])}, "summed": ["cost"], "seed": 0}
    buffer = kind(
        6 * ENVS, OBS, ACTION, EXTRAS, num_envs=ENVS, device=device, alpha=alpha, **options
    )
    first = {key: torch.zeros(ENVS, *field.shape, device=device) for key, field in OBS.items()}
    rollout = Rollout(buffer, first)

    def loop(action, reward, obs, terminated, truncated, final_obs, cost, beta):
        finals = final_obs if has_finals else None
        rollout.step(action, reward, obs, terminated, truncated, finals, {"cost": cost})
        batch = buffer.sample((2, 8), n_step=3, gamma=0.5, beta=beta)
        if alpha is not None:
            buffer.update_priorities(batch.ids, batch.reward.abs())
        return batch.as_dict(), buffer.sample_windows(4, 3, before=1, pad=True).as_dict()

    return buffer, loop


def random_steps(torch, device, count):
    generator = torch.Generator().manual_seed(0)

    def some(*shape):  # of so few values that some histories are shifts
        return (torch.rand(ENVS, *shape, generator=generator) < 0.2).float() * 1.3

    for step in range(count):
        obs, finals = ({key: some(*field.shape) for key, field in OBS.items()} for _ in range(2))
        obs["plain"][step % ENVS] *= 1e6 if step % 5 == 4 else 1  # which overflows
        values = some(2), some() + 1, obs, some() > 0, some() > 0, finals, some()
        yield map_arrays(lambda tensor: tensor.to(device), (*values, torch.tensor(step / count)))


def assert_agree(torch, loop, plain_loop, device):
    for step in random_steps(torch, device, 25):
        torch.testing.assert_close(loop(*step), plain_loop(*step), rtol=1e-6, atol=0)


@pytest.mark.parametrize("alpha", [None, 0.6])
@pytest.mark.parametrize("tensors", ["meta", "fake"])
def test_they_need_no_values(extra, torch, kind, alpha, tensors):
    mode = extra("torch._subclasses.fake_tensor").FakeTensorMode(allow_non_fake_inputs=True)
    device = "meta" if tensors == "meta" else "cpu"
    (step,) = random_steps(torch, device, 1)
    with mode if tensors == "fake" else contextlib.nullcontext():
        buffer, loop = make_loop(torch, kind, device, alpha)
        batch, _ = loop(*step)
        envs = torch.arange(ENVS, device=device)
        buffer.add_vector(step[2], *step[:2], *step[2:5], envs, {"cost": step[6]})
        buffer.end_episode(step[3])
        rows, _ = buffer.walk(batch["ids"], envs[:1], check=False)
        assert buffer.take(rows).obs["history"].shape == batch["obs"]["history"].shape == (2, 8, 6)
        with pytest.raises(RuntimeError, match="must wait for the device"):
            buffer.sample_windows(4, 3)
    with pytest.raises((RuntimeError, NotImplementedError)):
        batch["ids"].sum().item()


@pytest.mark.parametrize(
    ("backend", "alpha", "has_finals"),
    [
        ("eager", None, False),
        ("aot_eager", 0.6, True),
        pytest.param("inductor", None, False, marks=pytest.mark.slow),
        pytest.param("inductor", 0.6, True, marks=pytest.mark.slow),
    ],
)
def test_they_compile_whole_and_once(torch, kind, device, backend, alpha, has_finals):
    torch.compiler.reset()
    (ours, loop), (plain, plain_loop) = (
        make_loop(torch, kind, device, alpha, has_finals) for _ in range(2)
    )
    compiled = torch.compile(loop, fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_agree(torch, compiled, plain_loop, device)
    assert ours.stats() == plain.stats()
    assert min(ours.stats()[name] for name in ["left_out", "evicted_early"]) > 0


def replayed(torch, loop, device):
    """`loop` as a recording of its operations on fixed tensors, which runs none of its Python."""
    (inputs,) = random_steps(torch, device, 1)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = loop(*inputs)

    def replay(*step):
        for fixed, new in zip(leaves(inputs), leaves(step), strict=True):
            fixed.copy_(new)
        graph.replay()
        return outputs

    if device == "cuda":
        return replay
    return torch.fx.experimental.proxy_tensor.make_fx(loop)(*inputs)


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_a_replayed_graph_follows_the_growing_buffer(extra, torch, kind, device, alpha):
    extra("torch.fx.experimental.proxy_tensor")
    (ours, loop), (plain, plain_loop) = (make_loop(torch, kind, device, alpha) for _ in range(2))
    (first,) = random_steps(torch, device, 1)
    loop(*first), plain_loop(*first)
    replay = replayed(torch, loop, device)
    if device == "cpu":  # where recording also runs it
        plain_loop(*first)
    assert_agree(torch, replay, plain_loop, device)
    assert ours.stats() == plain.stats()


def filled(torch, kind, capacity=40, **options):
    obs, flags = torch.zeros(2, 48), torch.zeros(2, dtype=torch.bool)
    buffer = kind.like(obs, obs, capacity=capacity, seed=0, **options)
    (rollout := Rollout(buffer, obs)).step(*(step := (obs, obs[:, 0], obs, flags, flags)))
    torch.compiler.reset()
    return buffer, rollout, step


def test_a_reset_compiles_and_so_does_any_number_of_batch_sizes(torch, kind):
    buffer, rollout, (obs, *_) = filled(torch, kind)
    torch.compile(rollout.reset, fullgraph=True, backend="eager")(obs)
    assert not buffer.locate(buffer.ids()).open.any()
    sample = torch.compile(buffer.sample, fullgraph=True, backend="eager")
    assert [len(sample(size)) for size in range(2, 14)] == list(range(2, 14))


def test_the_modes_that_use_cuda_graphs_find_all_its_tensors_static(torch, kind):
    buffer, rollout, step = filled(torch, kind, alpha=1)
    moving = []

    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        moving.extend(
            n for n in nodes if not n.meta["tensor_dict"].get("_dynamo_static_input_type")
        )
        return graph

    def loop(obs, reward, flags):
        rollout.step(obs, reward, obs, flags, flags)
        buffer.update_priorities(buffer.sample(2).ids, reward)

    torch.compile(loop, fullgraph=True, backend=backend)(*step[:2], step[3])
    assert len(moving) == 3


@pytest.mark.slow
def test_compiled_code_copies_no_array_to_read_it_after_a_write(extra, torch, kind):
    buffer, rollout, step = filled(torch, kind, capacity=500_000, alpha=1)

    def loop(*step):
        batch = buffer.sample(8, n_step=2)
        buffer.update_priorities(batch.ids, batch.reward)
        rollout.step(*step)
        rollout.step(*step)
        return batch.map(lambda tensor: tensor * 2).as_dict()

    run = extra("torch._inductor.utils").run_and_get_code
    _, (code,) = run(torch.compile(loop, fullgraph=True), *step)
    lengths = re.findall(r"= empty_strided_cpu\(\((\d+)", code)
    assert max(map(int, lengths)) < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [None, 1])
def test_ctrl_c_between_compiled_kernels_leaves_no_wrong_row(
    extra, torch, kind, monkeypatch, alpha
):
    """Each loop is launched by itself, as on a GPU."""
    scheduling = extra("torch._inductor.codegen.cpp").CppScheduling
    monkeypatch.setattr(scheduling, "MAX_FUSED_KERNEL_ARGS_NUM", 0)
    flags, stop = torch.zeros(2, dtype=torch.bool), None
    buffer = kind.like(torch.zeros(2, 1), torch.zeros(2, 1), capacity=6, alpha=alpha)
    torch.compiler.reset()
    add = torch.compile(buffer.add_vector, fullgraph=True, options={"fx_graph_cache": False})

    def interrupt(frame, event, function):
        nonlocal stop
        if event == "c_call" and function.__name__ == "kernel" and (stop := stop - 1) < 0:
            raise KeyboardInterrupt

    def add_from(at):
        obs = torch.tensor([[at], [at + 0.5]])
        add(obs, obs + 0, obs[:, 0] + 0, obs + 1, flags, ~~flags)

    for kernels in itertools.count():
        for at in range(3):
            add_from(at + 10 * kernels)
        stop = kernels
        sys.setprofile(interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            add_from(1000)
        sys.setprofile(None)
        drawn = buffer.sample(50)
        assert not drawn.weight[drawn.ids < 0].any()  # a row that was evicted, and not yet replaced
        for batch in buffer.get(buffer.ids()), drawn.map(lambda of, at=drawn.ids >= 0: of[at]):
            assert batch.obs.tolist() == batch.action.tolist() == (batch.next_obs - 1).tolist()
            assert batch.reward.tolist() == batch.obs[:, 0].tolist()
        oldest = buffer.take(buffer.ids()[:2]).obs
        assert (oldest < 1000).all()
        if stop >= 0:
            break
    assert kernels > 4
