"""Clips and whole episodes from logged play."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Draws, take
from .._util.coerce import to_count, to_numbers
from .._util.nested import map_arrays
from ..buffer import ReplayBuffer
from ..datasets.dqn_replay import read_dqn_replay
from ..datasets.filling import Job
from ..datasets.readers.dqn_replay import TIME_LIMIT, LogFile, choose_suffixes
from .database import Seed
from .values import is_relabelled

Clip = dict[str, Any]
Suffixes = Iterable[int | str] | None


def _draw_windows(
    starts: NDArray[Any], stops: NDArray[Any], count: int, length: int, draws: Draws
) -> NDArray[np.int64]:
    """The rows of each clip: a long enough episode uniformly, then a start uniformly."""
    count = to_count("the number of clips", count)
    length = to_count("the length of a clip", length, 1)
    lengths = stops - starts
    long_enough = np.flatnonzero(lengths >= length)
    if not len(long_enough):
        raise ValueError(f"no episode has {length} steps: the longest has {lengths.max(initial=0)}")
    episodes = long_enough[draws.below(len(long_enough), count)]
    firsts = starts[episodes] + draws.below(lengths[episodes] - length + 1)
    windows: NDArray[np.int64] = firsts[:, None] + np.arange(length)
    return windows


def _gather(values: NDArray[Any], windows: NDArray[np.int64]) -> NDArray[Any]:
    if not (type(values) is np.ndarray and values.flags.carray and values.dtype.isnative):
        return np.asarray(values[windows])
    return take(values, windows)


def _as_clips(firsts: Iterable[int], columns: Mapping[str, NDArray[Any]]) -> list[Clip]:
    """One dict a clip, from stacked `reward`, `observation` and `action` columns."""
    length = columns["reward"].shape[1]
    return [
        {"start_ind": int(first), "end_ind": int(first) + length}
        | {name: values[index] for name, values in columns.items()}
        for index, first in enumerate(firsts)
    ]


def draw_clips(records: Mapping[str, Any], count: int, length: int) -> list[Clip]:
    """Clips from arrays in memory, whose episodes end at each nonzero `terminal`."""
    names = ["reward", "observation", "action", "terminal"]
    if missing := [name for name in names if name not in records]:
        raise ValueError(f"the records lack {missing}")
    *columns, terminal = (to_numbers(name, records[name]) for name in names)
    if any(column.shape[:1] != (terminal.size,) for column in columns):
        raise ValueError(f"{', '.join(names)} must all have the same number of rows")
    stops = np.flatnonzero(terminal) + 1
    windows = _draw_windows(np.append(0, stops)[:-1], stops, count, length, Draws())
    gathered = (_gather(column, windows) for column in columns)
    return _as_clips(windows[:, 0], dict(zip(names, gathered, strict=False)))


def clips_from_buffer(
    buffer: ReplayBuffer, count: int, length: int, seed: int | None
) -> list[Clip]:
    """Clips whose `start_ind` is their first step's id. A `seed` restarts the buffer's stream."""
    if seed is not None:
        buffer.seed(seed)
    sequences = buffer.sample_sequences(count, length)
    if is_relabelled(sequences.reward):
        raise ValueError(
            "the buffer was relabelled, so simulated workers would vote by a learnt reward; add "
            "its clips to a Study, and pass reward= to simulate"
        )
    return [
        {
            "start_ind": first,
            "end_ind": first + length,
            "reward": clip["reward"],
            "observation": map_arrays(lambda obs: obs[:-1], clip["obs"]),
            "action": clip["action"],
        }
        for first, clip in zip(sequences.ids.tolist(), sequences, strict=True)
    ]


def sample_dqn_replay_clips(
    folder: str | os.PathLike[str],
    count: int,
    length: int,
    *,
    suffixes: Suffixes = None,
    seed: Seed = None,
) -> dict[str, list[Clip]]:
    """Clips from a `replay_logs` folder of the DQN Replay Dataset, streaming its frames.

    Each file gives an equal share, and the last the remainder. A clip is a dict of `observation`,
    `action` and `reward` rows, with their `start_ind` and `end_ind` in the file. None holds
    padding, or crosses an episode's end.
    """
    from tqdm import tqdm

    chosen, draws = choose_suffixes(folder, suffixes), Draws(seed)
    to_count("the length of a clip", length, 1)
    share, remainder = divmod(to_count("the number of clips", count), len(chosen))
    clips: dict[str, list[Clip]] = {str(suffix): [] for suffix in chosen}
    for suffix in tqdm(chosen, desc="Drawing clips", unit="file", disable=None):
        if wanted := share + (remainder if suffix == chosen[-1] else 0):
            log = LogFile(folder, suffix)
            try:
                windows = _draw_windows(*log.episodes(), wanted, length, draws)
            except ValueError as error:
                raise ValueError(f"log {suffix} in {folder}: {error}") from None
            columns = {
                "reward": _gather(log.reward, windows),
                "observation": log.observations.take(windows),
                "action": _gather(log.action, windows),
            }
            clips[str(suffix)] = _as_clips(windows[:, 0], columns)
    return clips


def load_dqn_replay(
    folder: str | os.PathLike[str],
    *,
    suffixes: Suffixes = None,
    capacity: int | None = None,
    frame_stack: int = 1,
    time_limit: int | None = TIME_LIMIT,
    **options: Any,
) -> ReplayBuffer:
    """The steps in a `replay_logs` folder of the DQN Replay Dataset, as a `ReplayBuffer`.

    Padding is removed, and episodes are joined across consecutive files. The logs do not hold an
    episode's final frame, so a terminated step's is zeros. Where an episode meets the time limit,
    or a log stops in mid-episode, its last frame ends the step before it, which is truncated.

    Parameters
    ----------
    capacity : int, optional
        The default holds every step.
    frame_stack : int
        Above 1, observations stack so many frames on a new first axis, padded with zeros.
    time_limit : int or None
        The logs mark both kinds of end alike, so an episode of this length is taken as truncated.
    **options
        Passed on to `ReplayBuffer`: `alpha` and `seed`, say.
    """
    job = Job(os.fspath(folder), warnings.warn, capacity)
    return read_dqn_replay(
        Path(folder), job, suffixes, time_limit, frame_stack=frame_stack, **options
    )
