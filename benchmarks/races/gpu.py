"""`DeviceSampler` against `sample().torch(device)`, TorchRL on the GPU, and plain indexing."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaymem import Field, ReplayBuffer

from ..timing import Call, Row, race

ENVS, EPISODE = 8, 500


class Case(NamedTuple):
    title: str
    capacity: int
    obs: Field
    action: Field
    stack: int
    batch_sizes: list[int]


_STACKS = Field((4, 84, 84), "uint8")
CASES = [
    Case("17 float32", 1_000_000, Field((17,), "float32"), Field((6,), "float32"), 1, [256]),
    Case("235 float32", 500_000, Field((235,), "float32"), Field((12,), "float32"), 1, [32768]),
    Case("Atari stacks", 50_000, _STACKS, Field((), "int64"), 4, [32, 512]),
]


def _filled(case: Case) -> tuple[ReplayBuffer, Call]:
    """A buffer past its wrap, and a call that adds a step of each environment."""
    rng, shape = np.random.default_rng(0), case.obs.shape[case.stack > 1 :]
    frames = (255 * rng.random((EPISODE + case.stack, ENVS, *shape))).astype(case.obs.dtype)
    stacks = [frames[n : n + case.stack].swapaxes(0, 1) for n in range(EPISODE + 1)]
    states = [stack.reshape(ENVS, *case.obs.shape).copy() for stack in stacks]
    buffer = ReplayBuffer(
        case.capacity, case.obs, case.action, num_envs=ENVS, frame_stack=case.stack
    )
    action, zeros = np.zeros((ENVS, *case.action.shape), case.action.dtype), np.zeros(ENVS, bool)
    step = 0

    def add() -> None:
        nonlocal step
        at, step = step, (step + 1) % EPISODE
        buffer.add_vector(states[at], action, zeros, states[at + 1], zeros | (step == 0), zeros)

    for _ in range(case.capacity * 11 // 10 // ENVS):
        add()
    return buffer, add


def _compare(case: Case, device: str) -> Iterator[Row]:
    import torch
    from tensordict import TensorDict
    from torchrl import data

    from replaymem.integrations.torch import DeviceSampler

    def waited(function: Any, *arguments: Any) -> Call:
        wait = torch.cuda.synchronize if device == "cuda" else int
        return lambda: (function(*arguments), wait())

    buffer, add = _filled(case)
    rows = buffer.get(buffer.ids()).torch(device).as_dict()
    rows = {name: rows[name] for name in ["obs", "action", "reward", "next_obs", "terminated"]}
    rival = data.TensorDictReplayBuffer(
        storage=data.LazyTensorStorage(case.capacity, device=device)
    )
    rival.extend(TensorDict(rows, [case.capacity]))
    staged, resident = (DeviceSampler(buffer, device, resident=mode) for mode in [False, True])

    def plain(size: int) -> Any:
        index = torch.randint(case.capacity, (size,), device=device)
        return {name: tensor[index] for name, tensor in rows.items()}

    for size in case.batch_sizes:
        title, copied = f"{size:,} of {case.title}", lambda n: buffer.sample(n).torch(device)
        ours, theirs = waited(staged.sample, size), waited(copied, size)
        yield from race(f"Staged: {title}", ours, {"`sample().torch(device)`": theirs})
        ours, theirs = waited(resident.sample, size), waited(rival.sample, size)
        yield from race(f"Resident: {title}", ours, {"TorchRL": theirs})
        yield from race(f"Resident: {title}", ours, {"plain indexing": waited(plain, size)})
        step = TensorDict({name: tensor[:ENVS].cpu() for name, tensor in rows.items()}, [ENVS])
        ours = waited(partial(lambda n: (add(), resident.sample(n)), size))
        theirs = waited(lambda n, step=step: (rival.extend(step), rival.sample(n)), size)
        yield from race(f"Resident: add {ENVS}, then {title}", ours, {"TorchRL": theirs})
    held = sum(tensor.nbytes for tensor in rival.storage[:].values(True, True))
    yield Row(f"Resident: {case.title}", resident.nbytes / 1e6, "TorchRL", held / 1e6, "MB")


def on_a_cpu() -> Iterator[Row]:
    from replaymem.integrations.torch import DeviceSampler

    for case in CASES:
        sampler = DeviceSampler(buffer := _filled(case)[0], "cpu")
        for size in case.batch_sizes:
            ours = partial(lambda n, sampler=sampler: sampler.sample(n), size)
            theirs = partial(lambda n, buffer=buffer: buffer.sample(n).torch(), size)
            title = f"`DeviceSampler` on the CPU: {size:,} of {case.title}"
            yield from race(title, ours, {"`sample().torch()`": theirs})


def compare() -> Iterator[Row]:
    """It needs a GPU, unless BENCHMARK_DEVICE names another device."""
    import torch

    device = os.environ.get("BENCHMARK_DEVICE", "cuda")
    if device == "cuda" and not torch.cuda.is_available():
        print("The group gpu is left out, since there is no GPU.", file=sys.stderr)
        return
    for case in CASES:
        yield from _compare(case, device)
