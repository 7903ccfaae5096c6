"""Starts a buffer's actors, and calls them."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._options import spec
from ..._util.apportion import apportion
from ..._util.optional import needs
from . import checkpoints, shard

with needs("ShardedBuffer", "ray"):
    import ray
    from ray.exceptions import ActorUnavailableError, RayActorError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Calls = Mapping[int, Sequence[Any]]  # the arguments for each shard that is called

_ACTOR_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
_RETRIES = 3  # outlasts a hiccup of the network, but not a shard that has nowhere to restart


def shard_seeds(seed: np.random.SeedSequence, shards: int) -> list[int]:
    return [int(word) for word in seed.generate_state(shards, np.uint64)]


@functools.cache
def _notebook(node: str, job: str) -> tuple[str, Any]:
    """One for all that this process builds. On its node, it is lost only when they end anyway."""
    name, here = secrets.token_hex(16), NodeAffinitySchedulingStrategy(node, soft=True)
    options = {"namespace": shard.NAMESPACE, "num_cpus": 0, "scheduling_strategy": here}
    return name, ray.remote(shard.Notebook).options(name=name, **options).remote()


class Cluster:
    allows_loss = False

    def __init__(
        self,
        options: spec.Spec,
        count: int,
        seed: np.random.SeedSequence,
        actor_options: Mapping[str, Any] | None,
        checkpoint: Path | None = None,
    ) -> None:
        if not ray.is_initialized():  # a remote call would start one, with Ray's own defaults
            raise RuntimeError("call ray.init before building a ShardedBuffer")
        self.name, self.count = secrets.token_hex(16), count
        self._methods: dict[tuple[int, int], Any] = {}
        self._probes: dict[int, Any] = {}  # a call that waits for each shard that is down
        context = ray.get_runtime_context()
        notebook_name, self._notebook = _notebook(context.get_node_id(), context.get_job_id())
        if checkpoint is not None:
            self.restore_from(checkpoint)
        for_ray = _ACTOR_OPTIONS | dict(actor_options or {}) | {"max_restarts": -1}
        kind, self._actors = ray.remote(shard.Shard).options(**for_ray), []
        capacities, _ = apportion(options["capacity"], [1] * count)
        envs, _ = apportion(options["num_envs"], [1] * count)
        for number, word in enumerate(shard_seeds(seed, count)):
            own = options | {"capacity": capacities[number], "num_envs": max(envs[number], 1)}
            self._actors.append(kind.remote(notebook_name, self.name, number, count, own, word))
        try:
            ray.get(list(self._send("span", dict.fromkeys(range(count), ()), -1).values()))
        except RayActorError as error:
            self.stop()
            raise ValueError(f"a shard could not start: {error}") from error

    @property
    def is_stopped(self) -> bool:
        return not self._actors

    def restore_from(self, folder: Path) -> None:
        files = checkpoints.read_manifest(folder)["files"]
        ray.get(self._notebook.write.remote(self.name, "checkpoint", (folder, files)))

    def _send(
        self, method: str, calls: Calls, retries: int, anyway: bool = False
    ) -> dict[int, Any]:
        if not self._actors:
            raise ValueError("the buffer is closed")
        return {
            number: self._answer(number, retries).remote(anyway or self.allows_loss, method, *call)
            for number, call in calls.items()
        }

    def _answer(self, number: int, retries: int) -> Any:
        """Kept, since setting its options takes as long as sending a call."""
        if (key := (number, retries)) not in self._methods:
            plain = self._actors[number].answer
            self._methods[key] = plain.options(max_task_retries=retries) if retries else plain
        return self._methods[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_methods": {}, "_probes": {}}

    def call(self, method: str, calls: Calls, anyway: bool = False) -> dict[int, Any]:
        """Each shard's reply. One that was lost gives it only if that is allowed, or `anyway`."""
        replies, retries = {}, -1 if self.allows_loss else _RETRIES
        for number, sent in self._send(method, calls, retries, anyway).items():
            try:
                replies[number] = _reply(sent)
            except ActorUnavailableError as error:
                raise shard.lost(number) from error
            except RayActorError as error:
                raise ValueError(
                    "the buffer is closed, or the process that built it has ended"
                ) from error
            self._probes.pop(number, None)
        return replies

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return list(self.call(method, dict.fromkeys(range(self.count), arguments)).values())

    def call_living(self, method: str, calls: Calls) -> dict[int, Any]:
        """The replies of the shards that are up, if a loss is allowed, and otherwise of all."""
        if not self.allows_loss:
            return self.call(method, calls)
        for number, probe in list(self._probes.items()):
            if ray.wait([probe], timeout=0)[0]:
                self._probes.pop(number, None)
        # Ray takes seconds to refuse each call to an actor that is restarting.
        replies, living = {}, {n: call for n, call in calls.items() if n not in self._probes}
        for number, sent in self._send(method, living, 0).items():
            try:
                replies[number] = _reply(sent)
            except RayActorError:
                self._probes |= self._send("span", {number: ()}, -1)
        return replies

    def stop(self) -> None:
        actors, self._actors = self._actors, []
        if actors and ray.is_initialized():
            for actor in actors:
                ray.kill(actor)
            self._notebook.forget.remote(self.name)


def _reply(sent: Any) -> Any:
    try:
        return ray.get(sent)
    except RayTaskError as error:
        raise error.cause from None
