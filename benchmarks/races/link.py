"""A buffer that another process serves over loopback, beside a local one."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import replaymem as rm

from ..timing import ROUNDS, Row, race, seconds
from ..workloads.buffer import WORKLOADS, adder, full_buffer
from .scaling import GAMES, played

SMALL, ATARI = WORKLOADS["small"], WORKLOADS["atari"]
_BURST, _FLAT_OUT, _ATARI_STEPS = 50_000, 1_000_000, 4000
_COUNTER = Path("/sys/class/net/lo/statistics/tx_bytes")


def _serve(build: Callable[[], rm.ReplayBuffer], pipe: Any) -> None:
    with rm.serve(build()) as server:
        pipe.send(server.ticket)
        pipe.recv()


@contextlib.contextmanager
def served(build: Callable[[], rm.ReplayBuffer]) -> Iterator[Any]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    (learner := context.Process(target=_serve, args=(build, far), daemon=True)).start()
    with rm.connect(near.recv()) as remote:
        yield remote
    near.send(None)
    learner.join()


def _adds(remote: Any, local: rm.ReplayBuffer) -> Iterator[Row]:
    """The sender works during the remote turns, and has finished before each local one."""
    ours, theirs = (adder(buffer.add, SMALL, lambda *step: step) for buffer in [remote, local])
    times = []
    for _ in range(ROUNDS):
        felt = seconds(ours, _BURST)
        remote.flush()
        times.append((felt, seconds(theirs, _BURST)))
    felt, usual = (1e6 * statistics.median(each) / _BURST for each in zip(*times, strict=True))
    yield Row("Link: add one step of 17 float32", felt, "a local add", usual)
    whole = seconds(ours, _FLAT_OUT) + seconds(remote.flush, 1)
    yield Row(
        "Link: the same flat out, until all is stored",
        1e6 * whole / _FLAT_OUT,
        "a local add",
        usual,
    )


def atari_buffer() -> rm.ReplayBuffer:
    fields = rm.Field(ATARI.shape, "uint8"), rm.Field((), "int32")
    return rm.ReplayBuffer(ATARI.capacity, *fields, frame_stack=4, compress=True, num_envs=8)


def _bytes_a_step(play: Callable[[], object], remote: Any) -> float:
    """All that crosses loopback, both ways and with TCP's headers."""
    before, added = int(_COUNTER.read_text()), remote.stats()["added"]
    play()
    remote.flush()
    time.sleep(0.05)
    return (int(_COUNTER.read_text()) - before) / (remote.stats()["added"] - added)


def _traffic() -> Iterator[Row]:
    with served(atari_buffer) as remote:
        sizes = [
            _bytes_a_step(partial(played, game, 0, _ATARI_STEPS, remote), remote) for game in GAMES
        ]
    for name, size in [("the mean game", statistics.mean(sizes)), ("the worst", max(sizes))]:
        yield Row(f"Link: an Atari step on the wire, {name}", size, "two stacks", 8 * 84 * 84, "B")


def compare() -> Iterator[Row]:
    local = full_buffer(SMALL)
    with served(partial(full_buffer, SMALL)) as remote:
        draws = partial(remote.sample, 256), {"a local draw": partial(local.sample, 256)}
        yield from race("Link: sample 256 of 1M", *draws)
        yield from _adds(remote, local)
    if importlib.util.find_spec("ale_py") and _COUNTER.exists():
        yield from _traffic()
