"""asv benchmarks of `DeviceBuffer` and `DeviceSampler`, on the CPU."""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np

import replaymem as rm

from ..workloads import device

_SHAPE = device.Shape(1024, 216, 29, 3, 2048, capacity=1 << 17)


class DeviceBuffer:
    params = (["add", "sample"], [False, True])
    param_names = ("call", "compiled")

    def setup(self, call: str, is_compiled: bool) -> None:
        steps, prepare = device.lap(_SHAPE), device.compiled if is_compiled else partial
        buffer = device.full_buffer(_SHAPE, steps)
        self.call = {
            "add": itertools.starmap(prepare(buffer.add_vector), itertools.cycle(steps)).__next__,
            "sample": partial(prepare(buffer.sample), _SHAPE.batch, _SHAPE.n_step),
        }[call]
        self.call()

    def time_call(self, call: str, is_compiled: bool) -> None:
        self.call()


class DeviceSampler:
    params = ([False, True],)
    param_names = ("resident",)

    def setup(self, resident: bool) -> None:
        from replaymem.integrations import torch

        states = np.random.default_rng(0).random((100_001, 17), np.float32)
        buffer = rm.datasets.from_arrays(states, states[1:, :6])
        self.sampler = torch.DeviceSampler(buffer, "cpu", resident=resident)

    def time_sample_256(self, resident: bool) -> None:
        self.sampler.sample(256)


class DeviceRow:
    unit = "bytes"

    def track_bytes(self) -> float:
        shape = _SHAPE._replace(envs=16, capacity=16_000)
        buffer = device.full_buffer(shape, device.stream(shape, 1))
        return buffer.nbytes / len(buffer)
