"""Replaces the `sampling_utils` module of crowd preference RL (Zhang and Kashima).

Every function draws from NumPy's global stream. Label 1 means that the first clip is better,
0 the second, and 0.5 is a tie.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .._util.coerce import to_count
from .._util.errors import ContractError
from ..datasets.readers import dqn_replay
from ..prefs import Crowd, pipeline, sample_dqn_replay_clips
from ..prefs.clips import Clip, draw_clips
from ..prefs.pipeline import Folder

__all__ = [
    "draw_clips_from_records",
    "enumerate_files",
    "generate_features",
    "generate_synthetic_preferences",
    "generate_synthetic_workers",
    "get_reliability_generator",
    "get_reliability_generator2",
    "load_logs",
    "sample_clips",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _configurable(function: _Function) -> _Function:
    try:
        configurable: Callable[[_Function], _Function] = import_module("gin").configurable
    except (AttributeError, ImportError):
        return function
    return configurable(function)


def enumerate_files(log_path: Folder) -> tuple[list[str], int]:
    """The log suffixes in a folder, as strings in text order, and how many there are."""
    suffixes = sorted(map(str, dqn_replay.list_suffixes(log_path)))
    return suffixes, len(suffixes)


def load_logs(log_path: Folder, suffix: str | int) -> dict[str, Any]:
    """The whole `observation`, `action`, `reward` and `terminal` arrays of one log file."""
    return dqn_replay.read_whole(log_path, suffix)


def draw_clips_from_records(
    records: Mapping[str, Any], n_clip: int, frames_per_clip: int
) -> list[Clip]:
    """Clips that each lie inside one of the episodes that `records["terminal"]` ends."""
    return draw_clips(records, n_clip, frames_per_clip)


@_configurable
def sample_clips(
    log_path: Folder,
    log_split: str | int,
    game: str,
    n_clips: int,
    frames_per_clip: int,
    preference_path: Folder,
    suffixes: str | None = None,
) -> None:
    """Write `clips.pbz2` from a game's logs. `suffixes` is comma-separated."""
    folder = Path(log_path, game, str(log_split), "replay_logs")
    chosen = (enumerate_files(folder)[0] or None) if suffixes is None else suffixes
    clips = sample_dqn_replay_clips(folder, n_clips, frames_per_clip, suffixes=chosen)
    pipeline.write_clips(preference_path, clips)


@_configurable
def generate_synthetic_workers(
    reliability_alpha: float, reliability_beta: float, n_workers: int, preference_path: Folder
) -> None:
    """Write `synthetic_workers.npy`: Beta draws, or all ones when both parameters are 0."""
    crowd = Crowd.from_beta(reliability_alpha, reliability_beta, n_workers)
    pipeline.write_workers(preference_path, crowd)


def get_reliability_generator(
    reliability: Sequence[float], preference_per_worker: int
) -> Iterator[tuple[float, int]]:
    """Yield ``(reliability, worker_id)``: each worker for its quota, then the last for ever."""
    quota = to_count("preference_per_worker", preference_per_worker)
    if not len(reliability):
        raise ValueError("there must be at least one worker")
    for worker, value in enumerate(reliability):
        yield from itertools.repeat((value, worker), quota)
    yield from itertools.repeat((value, worker))


def get_reliability_generator2(
    reliability: Sequence[float], label_per_worker: int
) -> Iterator[tuple[float, int]]:
    """Yield ``(reliability, worker_id)`` of a worker drawn among those with quota left."""
    quota = to_count("label_per_worker", label_per_worker)
    left = [quota] * len(reliability)
    available = list(range(len(reliability))) if quota else []
    while available:
        place = np.random.randint(len(available))
        worker = available[place]
        left[worker] -= 1
        if not left[worker]:
            available[place] = available[-1]
            available.pop()
        yield reliability[worker], worker
    raise ContractError(f"all {len(left)} workers have used their quota of {quota} labels")


@_configurable
def generate_synthetic_preferences(
    n_preferences: int,
    preference_path: Folder,
    label_per_query: int,
    label_per_worker: int,
    *,
    trusted: bool = False,
) -> None:
    """Write `synthetic_preference_1.pbz2` to `_10`: the workers' votes on pairs of the clips."""
    pipeline.write_preferences(
        preference_path, n_preferences, label_per_query, label_per_worker, trusted=trusted
    )


@_configurable
def generate_features(
    preference_path: Folder, label_per_query: int, *, trusted: bool = False
) -> None:
    """Add `label_better`, `label_equal` and `label_worse` to every vote in those ten files."""
    pipeline.add_features(preference_path, label_per_query, trusted=trusted)
