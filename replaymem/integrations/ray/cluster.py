"""Starts a buffer's actors, and calls them."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ... import _blueprint
from ..._core.optional import needs
from . import shard

with needs("ShardedBuffer", "ray"):
    import ray
    from ray.exceptions import RayActorError, RayTaskError

Calls = Mapping[int, Sequence[Any]]

_ACTOR_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}


def portion(total: int, shards: int, number: int) -> int:
    return len(range(number, total, shards))


class Cluster:
    def __init__(
        self,
        blueprint: _blueprint.Blueprint,
        count: int,
        seed: np.random.SeedSequence,
        actor_options: Mapping[str, Any] | None,
        checkpoint: Path | None = None,
    ) -> None:
        if not ray.is_initialized():  # a remote call would start one, with Ray's own defaults
            raise RuntimeError("call ray.init before building a ShardedBuffer")
        self.name, self.count = secrets.token_hex(16), count
        self._methods: dict[tuple[int, str, int], Any] = {}
        if checkpoint is not None:
            self.restore_from(checkpoint)
        options = _ACTOR_OPTIONS | dict(actor_options or {}) | {"max_restarts": -1}
        kind, self._actors = ray.remote(shard.Shard).options(**options), []
        for number, word in enumerate(seed.generate_state(count, np.uint64).tolist()):
            own = {
                key: max(portion(blueprint[key], count, number), 1)
                for key in ["capacity", "num_envs"]
            }
            self._actors.append(kind.remote(self.name, number, count, blueprint | own, word))
        try:
            self.call_all("span")
        except RayActorError as error:
            self.stop()
            raise ValueError(f"a shard could not start: {error}") from error

    def restore_from(self, folder: Path) -> None:
        shard.remember(f"{self.name}/checkpoint", folder)

    def _send(self, method: str, calls: Calls, retries: int) -> dict[int, Any]:
        if not self._actors:
            raise ValueError("the buffer is closed")
        return {
            number: self._method(number, method, retries).remote(*arguments)
            for number, arguments in calls.items()
        }

    def _method(self, number: int, method: str, retries: int) -> Any:
        """Kept, since setting its options takes as long as sending a call."""
        if (key := (number, method, retries)) not in self._methods:
            plain = getattr(self._actors[number], method)
            self._methods[key] = plain.options(max_task_retries=retries) if retries else plain
        return self._methods[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_methods": {}}

    def call(self, method: str, calls: Calls) -> dict[int, Any]:
        """Each shard's reply. It waits for one that is restarting."""
        return {number: _reply(sent) for number, sent in self._send(method, calls, -1).items()}

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return list(self.call(method, dict.fromkeys(range(self.count), arguments)).values())

    def call_living(self, method: str, calls: Calls) -> dict[int, Any]:
        """The replies of the shards that are up."""
        replies = {}
        for number, sent in self._send(method, calls, 0).items():
            try:
                replies[number] = _reply(sent)
            except RayActorError:
                continue
        return replies

    def stop(self) -> None:
        actors, self._actors = self._actors, []
        if actors and ray.is_initialized():
            for actor in actors:
                ray.kill(actor)
            shard.forget(self.name)


def _reply(sent: Any) -> Any:
    try:
        return ray.get(sent)
    except RayTaskError as error:
        raise error.cause from None
