"""A `ShardedBuffer` on a local Ray, by batch size and shard count, beside one in this process."""

from __future__ import annotations

import importlib.util
import json
import pickle
import statistics
import subprocess
from collections.abc import Iterator
from functools import partial

from replaymem import Field

from .. import ray_sandbox
from ..timing import Row, median_microseconds
from ..workloads.buffer import EPISODE_STEPS, WORKLOADS, episode, episodes_to_wrap, full_buffer
from .link import atari_buffer
from .scaling import GAMES, played

_ATARI_STEPS = 4000
SHARDS = [1, 2, 4]
BATCHES = {"small": [256, 4096], "atari": [32, 512]}


def _traffic() -> Iterator[Row]:
    """Ray passes large arguments through shared memory here, so they are counted as pickled."""
    from replaymem.integrations.ray import ShardedBuffer

    options = {"frame_stack": 4, "compress": True, "num_envs": 8, "shards": 1}
    with ShardedBuffer(50_000, **atari_buffer().fields, **options) as buffer:
        call, sent, sizes = buffer._cluster.call, [], []
        buffer._cluster.call = lambda *each, **rest: sent.append(each) or call(*each, **rest)
        for game in GAMES:
            sent.clear()
            played(game, 0, _ATARI_STEPS, buffer)
            sizes.append(sum(len(pickle.dumps(each)) for each in sent) / _ATARI_STEPS)
    for name, size in [("the mean game", statistics.mean(sizes)), ("the worst", max(sizes))]:
        yield Row(f"Ray: an Atari step as sent, {name}", size, "two stacks", 8 * 84 * 84, "B")


def _measure() -> Iterator[Row]:
    from replaymem.integrations.ray import ShardedBuffer

    if importlib.util.find_spec("ale_py"):
        yield from _traffic()
    for name, sizes in BATCHES.items():
        workload = WORKLOADS[name]._replace(capacity=50_000)
        fields = Field(workload.shape, workload.dtype), Field((workload.action_dim,), "float32")
        build = partial(ShardedBuffer, workload.capacity, *fields, frame_stack=workload.frame_stack)
        sharded, steps = {f"shards={n}": build(shards=n) for n in SHARDS}, episode(workload)
        for buffer in sharded.values():
            for _ in episodes_to_wrap(workload):
                buffer.add_episode(*steps)
        buffers = {"local": full_buffer(workload), **sharded}
        tasks = {f"sample {size}": ("sample", size) for size in sizes}
        tasks[f"add an episode of {EPISODE_STEPS}"] = ("add_episode", *steps)
        for task, (method, *arguments) in tasks.items():
            calls = {key: partial(getattr(b, method), *arguments) for key, b in buffers.items()}
            times = median_microseconds(calls, rounds=11)
            for key in sharded:
                title = f"Ray, {key}: {task}, {workload.title.split(maxsplit=3)[3]}"
                yield Row(title, times[key], "in this process", times["local"])
        for buffer in sharded.values():
            buffer.close()


def compare() -> Iterator[Row]:
    if importlib.util.find_spec("ray") and ray_sandbox.is_available():
        printed = subprocess.check_output(ray_sandbox.command("-m", "benchmarks.races.ray"))
        yield from (Row(*row) for row in json.loads(printed.splitlines()[-1]))


if __name__ == "__main__":
    with ray_sandbox.local_ray():
        rows = list(_measure())
    print(json.dumps(rows))
