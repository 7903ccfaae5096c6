"""A GPU simulator's steps, and a `DeviceBuffer` full of them. PyTorch is imported on use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

EPISODE, GAMMA = 200, 0.99
Step = tuple[Any, ...]  # the arguments of `add_vector`


class Shape(NamedTuple):
    envs: int
    obs: int
    action: int
    n_step: int
    batch: int
    capacity: int = 1 << 19  # far beyond a processor's caches

    @property
    def title(self) -> str:
        return f"{self.envs:,} environments of {self.obs} floats"


SHAPES = [
    Shape(128, 151, 61, 1, 32_768),
    Shape(1024, 216, 29, 1, 32_768),
    Shape(4096, 310, 37, 8, 32_768),
    Shape(256, 17, 6, 3, 256),
]


def _ends(envs: int, time: int, device: str = "cpu") -> Any:
    """Each environment's episodes start at a time of their own."""
    import torch

    return (torch.arange(envs, device=device) + time + 1) % EPISODE == 0


def lap(shape: Shape, device: str = "cpu") -> list[Step]:
    """An episode's worth of steps, which can be added over and over. They share a few states."""
    import torch

    states = [torch.randn(shape.envs, shape.obs, device=device) for _ in range(8)]
    action = torch.randn(shape.envs, shape.action, device=device)
    reward = torch.randn(shape.envs, device=device)
    never = torch.zeros(shape.envs, dtype=torch.bool, device=device)
    return [
        (states[n % 8], action, reward, states[(n + 1) % 8], never, _ends(shape.envs, n, device))
        for n in range(EPISODE)
    ]


def stream(shape: Shape, history: int) -> Iterator[Step]:
    """Fresh steps without end. An episode's first frame fills its history, as in Isaac Lab."""
    import torch

    def frame() -> Any:
        return torch.randn(shape.envs, shape.obs // history)

    obs = frame().repeat(1, history)
    for time in itertools.count():
        next_obs = torch.cat([obs[:, shape.obs // history :], frame()], 1)
        action, ends = torch.randn(shape.envs, shape.action), _ends(shape.envs, time)
        yield obs, action, torch.randn(shape.envs), next_obs, torch.zeros_like(ends), ends
        obs = torch.where(ends[:, None], frame().repeat(1, history), next_obs)


def fill(add: Callable[..., Any], shape: Shape, steps: Any) -> None:
    """Past the wrap."""
    for step in itertools.islice(itertools.cycle(steps), shape.capacity // shape.envs + EPISODE):
        add(*step)


def full_buffer(shape: Shape, steps: Any, device: str = "cpu", **options: Any) -> Any:
    from replaymem import Field
    from replaymem.integrations.torch import DeviceBuffer

    obs = Field((shape.obs,), "float32", store=options.pop("store", None))
    action = Field((shape.action,), "float32")
    buffer = DeviceBuffer(
        shape.capacity, obs, action, num_envs=shape.envs, device=device, seed=0, **options
    )
    fill(buffer.add_vector, shape, steps)
    return buffer


def compiled(function: Callable[..., Any], options: Any = None) -> Callable[..., Any]:
    import torch

    return torch.compile(function, fullgraph=True, dynamic=False, options=options)
