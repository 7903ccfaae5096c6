"""asv benchmarks of `ReplayBuffer`."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

from replaymem import ReplayBuffer

from ..races import increments, simulator
from ..races.buffer import ATARI, LARGE, SMALL, calls
from ..races.checkpoint import TITLES, extra_bytes, longest_waits
from ..races.peers import ALPHA
from ..workloads.buffer import WORKLOADS, episode, full_buffer, resident_bytes_per_transition


class _Timed:
    """Adds and samples, for a subclass whose `setup` makes `calls`."""

    def time_add(self, *params: object) -> None:
        self.calls["add"]()

    def time_sample(self, *params: object) -> None:
        self.calls["sample"]()


class Speed(_Timed):
    params = (list(WORKLOADS),)
    param_names = ("workload",)

    def setup(self, name: str) -> None:
        self.buffer = full_buffer(WORKLOADS[name])
        self.calls = calls(self.buffer, WORKLOADS[name])

    def time_sample_3_steps(self, name: str) -> None:
        self.buffer.sample(WORKLOADS[name].batch, n_step=3)


class Prioritized(_Timed):
    def setup(self) -> None:
        self.calls = calls(full_buffer(SMALL, alpha=ALPHA), SMALL)

    def time_sample_and_update(self) -> None:
        self.calls["update"]()


class Widened(_Timed):
    def setup(self) -> None:
        self.calls = calls(full_buffer(LARGE, widen_to="float32"), LARGE)


class LastAxis(_Timed):
    def setup(self) -> None:
        self.buffer = full_buffer(ATARI, stack_axis=-1)
        obs = self.buffer.sample(1).obs[0]
        add = partial(self.buffer.add, obs, [0], 0, obs, False)
        self.calls = calls(self.buffer, ATARI) | {"add": add}


class Simulator:
    def setup(self) -> None:
        self.sample = simulator.sampler()

    def time_sample(self) -> None:
        self.sample()


class VectorAdds:
    params = (simulator.ADDS, [False, True])
    param_names = ("floats and steps of an episode", "locates")

    def setup(self, shape: tuple[int, int], locates: bool) -> None:
        self.add = simulator.worn_add(*shape, locates=locates)

    def time_add(self, shape: tuple[int, int], locates: bool) -> None:
        self.add()


class Growth(_Timed):
    params = ([100_000, 1_000_000, 10_000_000],)
    param_names = ("capacity",)

    def setup(self, capacity: int) -> None:
        self.calls = calls(full_buffer(SMALL._replace(capacity=capacity)), SMALL)

    def time_sequences(self, capacity: int) -> None:
        self.calls["sequences"]()

    def peakmem_sample(self, capacity: int) -> None:
        self.calls["sample"]()


class Footprint:
    unit = "bytes"

    def setup(self) -> None:
        if sys.platform != "linux":
            raise NotImplementedError  # asv's way to skip

    def track_atari_transition(self) -> float:
        return resident_bytes_per_transition(ATARI)


class Checkpoints:
    params = (list(TITLES),)
    param_names = ("workload",)

    def setup(self, name: str) -> None:
        self.folder = tempfile.TemporaryDirectory(dir=".")
        self.path = Path(self.folder.name) / "buffer.npz"
        self.buffer = full_buffer(WORKLOADS[name])
        self.buffer.save(self.path)

    def teardown(self, name: str) -> None:
        self.folder.cleanup()

    def time_save(self, name: str) -> None:
        self.buffer.save(self.path)

    def time_load(self, name: str) -> None:
        ReplayBuffer.load(self.path)

    def track_extra_bytes_to_save(self, name: str) -> int:
        return extra_bytes(lambda: self.buffer.save(self.path))

    track_extra_bytes_to_save.unit = "bytes"

    def track_longest_wait_of_an_add(self, name: str) -> float:
        return longest_waits(self.buffer, WORKLOADS[name], self.path, learns=False)["add"]

    track_longest_wait_of_an_add.unit = "ms"


class Increments:
    """A save after 2% of a million small rows were replaced, and every priority."""

    number, repeat, warmup_time = 1, 5, 0  # each save needs a setup

    def setup(self) -> None:
        self.folder = tempfile.TemporaryDirectory(dir=".")
        self.buffer, add = increments.simulated(1_000_000)
        increments.learn(self.buffer, add, 1.1)
        self.buffer.save(self.folder.name, incremental=True)
        increments.learn(self.buffer, add, 0.02)

    def teardown(self) -> None:
        self.folder.cleanup()

    def time_save(self) -> None:
        self.buffer.save(self.folder.name, incremental=True)

    def time_load(self) -> None:
        ReplayBuffer.load(self.folder.name)

    def track_bytes_written(self) -> int:
        return increments.timed_save(self.buffer, Path(self.folder.name))[1]

    track_bytes_written.unit = "bytes"


class Placed:
    """A still scene with a few rows changed at each step, in each kind of storage."""

    params = ("private", "shared", "compressed", "directory")
    param_names = ("storage",)

    def setup(self, storage):
        workload, self.folder = WORKLOADS["atari"], tempfile.TemporaryDirectory()
        obs, actions, rewards = episode(workload)
        obs[..., 3:, :] = obs[0, 0, 3:] // 64
        self.episode = obs, actions, rewards
        self.buffer = full_buffer(
            workload._replace(capacity=5000),
            shared=storage == "shared",
            compress=storage == "compressed",
            directory=self.folder.name if storage == "directory" else None,
        )
        for _ in range(10):
            self.buffer.add_episode(*self.episode)

    def teardown(self, storage):
        self.buffer.close()
        self.folder.cleanup()

    def time_sample(self, storage):
        self.buffer.sample(32)

    def time_add_episode(self, storage):
        self.buffer.add_episode(*self.episode)
