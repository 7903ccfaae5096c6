"""`DeviceBuffer` against rsl_rl's buffer, and on a GPU also FastTD3's layout and TorchRL."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..timing import Call, Row, keep_freed_memory, race
from ..workloads.device import GAMMA, SHAPES, Shape, Step, compiled, fill, full_buffer, lap, stream

Prepare = Callable[[Callable[..., Any], list[Step]], Call]
_WIDE, _HISTORY = Shape(16, 216, 29, 1, 1, 32_000), Shape(16, 350, 12, 1, 1, 32_000)


def _as_transition(obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> Step:
    from rsl_rl.storage import ReplayBuffer
    from tensordict import TensorDict

    step = ReplayBuffer.Transition()
    step.observations = TensorDict({"policy": obs}, [len(obs)])
    step.next_observations = TensorDict({"policy": next_obs}, [len(obs)])
    step.actions, step.rewards = action, reward
    step.terminated, step.dones = flags[0], flags[0] | flags[1]
    return (step,)


def _rsl_rl(shape: Shape, transitions: list[Step], device: str = "cpu") -> Any:
    from rsl_rl.storage import ReplayBuffer

    rival = ReplayBuffer(shape.envs, shape.capacity, device=device)
    fill(rival.add_transition, shape, transitions)
    return rival


def _returns(rival: Any, discounts: Any, size: int, n_step: int) -> Any:
    """Its windows, summed as its learner needs them."""
    batch = rival.sample(size, n_step)
    reward = (batch.rewards * discounts[:n_step] * batch.valid).sum(1)
    discount = discounts[batch.valid.sum(1)] * ~batch.terminated
    states = batch.observations["policy"], batch.next_observations["policy"]
    return *states, batch.actions, reward, discount


def size() -> Iterator[Row]:
    """Everything that each allocates, over the rows that it then holds."""
    from replaymem import History

    for title, shape, history, options in [
        ("216 floats, action 29", _WIDE, 1, {}),
        ("216 floats as float16, action 29", _WIDE, 1, {"store": "float16"}),
        ("a history of 10 × 35 floats, action 12", _HISTORY, 10, {"frame_stack": History(10)}),  # noqa: RUF001
    ]:
        buffer = full_buffer(shape, stream(shape, history), **options)
        rival = _rsl_rl(shape, [_as_transition(*next(stream(shape, history)))])
        arrays = [rival.observations["policy"], rival.next_observations["policy"], rival.actions]
        arrays += [rival.rewards, rival.dones, rival.terminated]
        held = sum(array.nbytes for array in arrays) / rival.size
        title = f"A row: {title}, with {len(buffer) / shape.capacity:.1%} of the capacity live"
        yield Row(title, buffer.nbytes / len(buffer), "rsl_rl", held, "B")


def _eager(function: Callable[..., Any], steps: list[Step]) -> Call:
    return itertools.starmap(function, itertools.cycle(steps)).__next__


def _compiled(function: Callable[..., Any], steps: list[Step]) -> Call:
    """PyTorch 2.13 writes vector code for rsl_rl's windows that GCC refuses."""
    is_refused = getattr(function, "func", None) is _returns and function.args[-1] > 1
    return _eager(compiled(function, {"cpp.simdlen": 1} if is_refused else None), steps)


def _in_graphs(function: Callable[..., Any], steps: list[Step]) -> Call:
    """A graph for each step, so that no time goes on copying inputs."""
    import torch

    graphs, side = [torch.cuda.CUDAGraph() for _ in steps], torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for step in steps * 3:
            function(*step)
    for graph, step in zip(graphs, steps, strict=True):
        with torch.cuda.graph(graph, stream=side):
            function(*step)
    return _eager(torch.cuda.CUDAGraph.replay, [(graph,) for graph in graphs])


def _compiled_in_graphs(function: Callable[..., Any], steps: list[Step]) -> Call:
    return _in_graphs(compiled(function), steps)


def _race(device: str, title: str, ours: Call, rivals: dict[str, Call]) -> list[Row]:
    import torch

    def waited(call: Call) -> Call:
        return (lambda: (call(), torch.cuda.synchronize())) if device == "cuda" else call

    return race(title, waited(ours), {name: waited(call) for name, call in rivals.items()})


def against_rsl_rl(shape: Shape, device: str, ways: dict[str, Prepare]) -> Iterator[Row]:
    """Ours runs in the first of the ways, and rsl_rl's in each. Then both run eagerly."""
    import torch

    torch.compiler.reset()
    steps = lap(shape, device)
    transitions = [_as_transition(*step) for step in steps]
    buffer, rival = full_buffer(shape, steps, device), _rsl_rl(shape, transitions, device)
    discounts = GAMMA ** torch.arange(shape.n_step + 1.0, device=device)
    tasks = {f"Add: {shape.title}": (buffer.add_vector, steps, rival.write_transition, transitions)}
    for n in sorted({shape.n_step, 1 if device == "cuda" else shape.n_step}):
        ours = partial(buffer.sample, shape.batch, n, GAMMA)
        theirs = partial(_returns, rival, discounts, shape.batch, n)
        tasks[f"Sample {shape.batch:,}, n-step {n}: {shape.title}"] = ours, [()], theirs, [()]
    best, prepare = next(iter(ways.items()))
    for title, (ours, our_steps, *theirs) in tasks.items():
        rivals = {f"rsl_rl, {name}": way(*theirs) for name, way in ways.items()}
        yield from _race(device, f"{title}, {best}", prepare(ours, our_steps), rivals)
        rivals = {"rsl_rl, eager": _eager(*theirs)}
        yield from _race(device, f"{title}, eager", _eager(ours, our_steps), rivals)


def against_layouts(shape: Shape, device: str, prepare: Prepare) -> Iterator[Row]:
    """One-step draws. FastTD3 keeps an array for each field, and draws alike from each env."""
    import torch
    from tensordict import TensorDict
    from torchrl import data

    torch.compiler.reset()
    steps, length = lap(shape, device), shape.capacity // shape.envs
    buffer, share = full_buffer(shape, steps, device), shape.batch // shape.envs
    arrays = [value.reshape(shape.envs, 1, -1).repeat(1, length, 1) for value in steps[0]]
    storage = data.LazyTensorStorage(shape.capacity, device=device)
    torchrl = data.TensorDictReplayBuffer(storage=storage)
    rows = {str(n): array.flatten(0, 1) for n, array in enumerate(arrays)}
    torchrl.extend(TensorDict(rows, [shape.capacity]))

    def by_environment() -> Any:
        times = torch.randint(length, (shape.envs, share, 1), device=device)
        return [array.gather(1, times.expand(-1, -1, array.shape[2])) for array in arrays]

    batch = torch.zeros(sum(part.nbytes for part in by_environment()) // 4, device=device)
    rivals = {
        "FastTD3's layout, likewise": prepare(by_environment, [()]),
        "TorchRL": partial(torchrl.sample, shape.batch),
        "a copy of the batch's bytes": partial(torch.empty_like(batch).copy_, batch),
    }
    ours = prepare(partial(buffer.sample, shape.batch), [()])
    yield from _race(device, f"Sample {shape.batch:,}: {shape.title}, in a graph", ours, rivals)


def on_a_cpu() -> Iterator[Row]:
    keep_freed_memory(however_large=True)
    for shape in SHAPES:
        yield from against_rsl_rl(shape, "cpu", {"compiled": _compiled, "eager": _eager})


def on_a_gpu() -> Iterator[Row]:
    import torch

    if not torch.cuda.is_available():
        print("The group device-gpu is left out, since there is no GPU.", file=sys.stderr)
        return
    ways = {"compiled in a graph": _compiled_in_graphs, "in a graph": _in_graphs}
    for shape in SHAPES:
        yield from against_rsl_rl(shape, "cuda", ways)
        yield from against_layouts(shape, "cuda", _compiled_in_graphs)
