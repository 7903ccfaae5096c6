"""The actor that holds one shard. Ray runs its calls one at a time, and may run one twice."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _blueprint
from ..._core import views
from ..._core.optional import needs
from ..._core.shares import drawable_mass, raise_ceiling
from ...buffer import ReplayBuffer
from . import checkpoints

with needs("ShardedBuffer", "ray"):
    from ray.experimental import internal_kv

# An id is (life << LIFE_SHIFT | row) * shards + shard. A shard that comes back from a checkpoint
# numbers new rows as it did the lost ones, so each of its lives has ids of its own.
LIFE_SHIFT = 40  # leaves 2**23 for the shards times their lives


def remember(key: str, value: object) -> None:
    """In the cluster's own store, which outlives any actor."""
    internal_kv._internal_kv_put(key, str(value), namespace="replaymem")


def recall(key: str) -> str | None:
    value = internal_kv._internal_kv_get(key, namespace="replaymem")
    return None if value is None else str(value.decode())


def forget(prefix: str) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace="replaymem")


class Shard:
    def __init__(
        self, name: str, number: int, count: int, blueprint: _blueprint.Blueprint, seed: int
    ) -> None:
        self._number, self._count = number, count
        last_life = recall(f"{name}/life/{number}")
        self._life = 0 if last_life is None else int(last_life) + 1
        self._applied: dict[str, int] = {}  # each writer's last add
        self._stale = 0
        if (folder := recall(f"{name}/checkpoint")) is None:
            self._buffer = ReplayBuffer(**_blueprint.arguments(blueprint), seed=seed)
        else:
            self._restore(Path(folder), resuming=last_life is None)
        remember(f"{name}/life/{number}", self._life)
        self._engine = self._buffer._storage.engine

    def _restore(self, folder: Path, resuming: bool) -> None:
        manifest = checkpoints.read_manifest(folder)
        self._buffer = ReplayBuffer.load(folder / manifest["files"][self._number])
        saved = manifest["shards"][self._number]
        self._applied, self._stale = saved["applied"], saved["stale"]
        if resuming:
            self._life = saved["life"]

    def _named(self, rows: Any) -> Any:
        return ((self._life << LIFE_SHIFT) + rows) * self._count + self._number

    def _rows(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Negative for the ids of an earlier life."""
        return ids // self._count - (self._life << LIFE_SHIFT)

    def add(self, writer: str, serial: int, method: str, arguments: tuple[Any, ...]) -> None:
        if serial > self._applied.get(writer, 0):
            getattr(self._buffer, method)(*arguments)
            self._applied[writer] = serial

    def mass(self, length: int) -> tuple[float, int]:
        return drawable_mass(self._engine, length), len(self._buffer)

    def draw(self, method: str, count: int, options: dict[str, Any]) -> tuple[Any, Any] | None:
        """A batch and its rows' masses, or None if there is no longer anything to draw."""
        try:
            batch = getattr(self._buffer, method)(count, **options)
        except ValueError:  # the caller has checked the options
            return None
        masses = np.ones(count)
        if self._buffer.alpha is not None:
            masses = views.masses(self._engine)[batch.ids % self._buffer.capacity]
        batch.ids = self._named(batch.ids)
        return batch, masses

    def span(self) -> tuple[int, int]:
        """The oldest live id, and the next."""
        counters = self._engine.counters()
        return self._named(counters["tail"]), self._named(counters["head"])

    def get(self, ids: NDArray[np.int64], n_step: int, gamma: float) -> Any:
        oldest, stop = self.span()
        if len(absent := ids[(ids < oldest) | (ids >= stop)]):
            raise ValueError(f"ids holds {absent[0]}, which is gone or was never issued")
        batch = self._buffer.get(self._rows(ids), n_step, gamma)
        batch.ids = ids
        return batch

    def update(self, ids: NDArray[np.int64], priorities: NDArray[Any]) -> tuple[float, float]:
        """Returns the largest priority, and its mass."""
        rows = self._rows(ids)
        self._buffer.update_priorities(rows[rows >= 0], priorities[rows >= 0])
        self._stale += int((rows < 0).sum())
        counters = self._engine.counters()
        return counters["max_priority"], counters["max_mass"]

    def raise_ceiling(self, priority: float, mass: float) -> None:
        raise_ceiling(self._engine, priority, mass)

    def new_rewards(self, fn: Any) -> tuple[int, NDArray[np.float32]]:
        def on_named(batch: Any) -> Any:
            batch.ids = self._named(batch.ids)
            return fn(batch)

        first, rewards = self._buffer._new_rewards(on_named)
        return self._named(first), rewards

    def set_rewards(self, first: int, rewards: NDArray[np.float32]) -> None:
        if (row := int(self._rows(np.array(first)))) < 0:
            raise RuntimeError(f"shard {self._number} restarted during relabel; run it again")
        self._buffer._set_rewards(row, rewards)

    def stats(self) -> dict[str, Any]:
        stats = self._buffer.stats()
        return stats | {
            "stale_updates": stats["stale_updates"] + self._stale,
            "restarts": self._life,
        }

    def clear(self) -> None:
        self._buffer.clear()

    def save(self, path: Path) -> dict[str, Any]:
        self._buffer.save(path)
        return {"applied": self._applied, "stale": self._stale, "life": self._life}
