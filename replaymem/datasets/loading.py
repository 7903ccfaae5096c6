"""`load` and `from_arrays`."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._files.places import check_place, staged
from .._util.coerce import to_numbers, to_seed
from .._util.nested import leaves, map_arrays
from ..buffer import ReplayBuffer
from .filling import Job, fill_from_flat
from .readers.columns import paths_in, texts_in
from .sources import NOUNS, ONLY_FOR, open_source
from .table import Table


def load(
    source: str | os.PathLike[str],
    capacity: int | None = None,
    *,
    format: str | None = None,
    last: str = "drop",
    **options: Any,
) -> ReplayBuffer:
    """A buffer with the transitions of a file or a folder, which is read a block at a time.

    Nothing in a file is run. Further columns of numbers become extras, and an episode that ends
    with no flag is truncated. Frames are decoded once, on every core, and by default kept exactly.

    A reward, a flag or a next observation may also go by another usual name, such as `rews`. Long
    double, columns whose shape changes between episodes and those past 256 fields are left out,
    with a warning. `episodes` does not apply to Stable-Baselines3's buffers. A checkpoint takes
    only the options of `ReplayBuffer.load`. A rate limit is refused, since it would stall the load.

    Some things are held whole: an array that NumPy stored by column, a flat file's flags and step
    numbers, a hindsight buffer's infos, a pickle of replaymem's own class for Stable-Baselines3, an
    episode of Minari or of an event log, and a row of an HDF5 array's chunks, up to 256 MiB. CSV
    passes through a temporary file of about 8 bytes a number.

    Parameters
    ----------
    source : path, or ``"minari:ID"``
    capacity : int, optional
        The default holds every step. A smaller one keeps the last.
    format : str, optional
        "d4rl", "ogbench", "robomimic", "imitation", "episodes", "sb3", "minari", "dqn-replay",
        "lerobot", "zarr", "maniskill", "aloha", "flat", "table", "event-log" or "checkpoint". It is
        needed only where the content fits two.
    last : "drop" or "repeat"
        What becomes of a truncated step whose final state is missing. Either it is dropped, and
        the step before it is truncated, or its own observation stands in. A terminated step always
        repeats its own. The logger ``replaymem`` says how many there were. Imitation needs every
        action and no next state, so it takes "repeat".
    **options
        Those of `ReplayBuffer`, and the following. `episodes` lists the numbers of the episodes to
        read. `keys` names the keys of the observation to read, and if it names any extras, only
        those are read. `resize` is the ``(height, width)`` that images get. `store` is a `Jpeg` for
        the observation's images, or as in `for_env`. ``infos=False`` leaves
        the extras out. With `tolerance`, a next observation that is so near the following row is
        set to it. `time_limit` is the step at which episodes were cut off, or None if none was.
        `after_terminal` is "reset" or "continue": whether a terminal row ends its episode.
        `actions` is "env" or "scaled", for Stable-Baselines3. `shift_obs` says whether robomimic's
        observations follow their actions, as LIBERO's do. `mask` chooses among robomimic's
        demonstrations, and `suffixes` among DQN Replay's files. `columns` says which columns of a
        flat file, a table or a zarr store are what, as in ``{"obs": ["x", "y"], "done": "over"}``.
        ``missing_chunks="fill"`` reads a chunk that a zarr store lacks as its fill value.

    Raises
    ------
    ValueError
        If the source is damaged, inconsistent, or of no known format. Also if it can be read in two
        ways, and the error then names the option that chooses.
    MemoryError
        If its rows cannot fit. That is found before they are read.
    """
    with open_source(source, format) as found:
        for name in ONLY_FOR.keys() & options.keys():
            if found.format not in ONLY_FOR[name]:
                raise ValueError(f"{name} does not apply to {NOUNS[found.format]}")
        return _run(found.read, os.fspath(source), capacity, last, options)


def from_arrays(
    obs: Any,
    action: Any,
    reward: Any = None,
    terminated: Any = None,
    truncated: Any = None,
    next_obs: Any = None,
    *,
    capacity: int | None = None,
    last: str = "drop",
    extras: Mapping[str, Any] | None = None,
    **options: Any,
) -> ReplayBuffer:
    """A buffer with consecutive steps, from arrays that have a row for each.

    The arrays are read a block at a time, so they may be memory maps or h5py's datasets. `obs`,
    `action` and `next_obs` may be dicts or tuples of them. A missing reward is 0. An extra that has
    a `str` for each step, or is one for them all, becomes a `Text`.

    Without `next_obs`, a step leads to the following row of `obs`, which may have one more row for
    the very last state. With it, a change of state that has no flag is a truncation. `capacity`,
    `last` and the options are those of `load`, which also has the rule for whether a terminated
    step ends its episode. No time limit is inferred.

    Lists that could be read as either episodes or steps are refused. Where dtypes differ, the
    buffer's is wide enough for both, and an integer that it would round is refused.

    Examples
    --------
    >>> buffer = from_arrays(obs=[0.0, 0.5, 1.0], action=[1, 0])
    >>> steps = buffer.take(buffer.ids())
    >>> steps.next_obs.tolist(), steps.truncated.tolist()
    ([0.5, 1.0], [False, True])
    """
    _refuse_lists_of_episodes(obs, action, reward)
    parts = map_arrays(_sliceable, (obs, action, reward, terminated, truncated, next_obs))
    if not isinstance(extras, Mapping | None):
        raise TypeError("extras must be a dict of arrays")
    given = {path: () if a is None else a for path, a in paths_in(extras or {})}
    texts = {path: np.array(a, object) for path, a in given.items() if _is_text(a)}
    by_path = {path: texts[path] if path in texts else _sliceable(a) for path, a in given.items()}

    def read(job: Job, **options: Any) -> ReplayBuffer:
        table = Table(job.name, *parts)
        by_path.update({p: np.broadcast_to(a, table.rows) for p, a in texts.items() if not a.ndim})
        for path, array in by_path.items():
            if array.shape[:1] != (table.rows,):
                raise ValueError(
                    f"extras[{path!r}] has shape {array.shape}, and needs {table.rows:,} rows"
                )
        by_path.update({path: texts_in(by_path[path]) for path in texts})
        table.extras, table.may_hide_resets = by_path, truncated is None and next_obs is None
        return fill_from_flat(job, table, **options)

    return _run(read, "the data", capacity, last, options)


def _refuse_lists_of_episodes(obs: Any, action: Any, reward: Any) -> None:
    """NumPy would stack episodes of one length, and each would pass for a step."""
    parts = leaves((obs, action, () if reward is None else reward))
    if not any(isinstance(part, list) for part in parts):
        return
    try:
        counts, lengths = zip(*((len(part), len(part[0])) for part in parts), strict=True)
    except (LookupError, TypeError):  # one of them has a single number in a row
        return
    steps = lengths[len(leaves(obs))]
    is_a_column = reward is not None and all(np.size(row) == 1 for row in reward)
    if len(set(counts)) == 1 and set(lengths) <= {steps, steps + 1} and not is_a_column:
        raise ValueError(
            f"the lists are ambiguous: they may hold {counts[0]:,} episodes, or as many steps. "
            "Join episodes with np.concatenate and flag their ends, or join steps with np.stack"
        )


def _is_text(values: Any) -> bool:
    """By its first value. The buffer refuses any later one that is not."""
    if isinstance(values, str):
        return True
    is_column = isinstance(values, list | tuple) or getattr(values, "ndim", None) == 1
    return is_column and isinstance(next(iter(values), None), str)


def _sliceable(array: Any) -> Any:
    if isinstance(array, Mapping):  # such as a group of h5py's
        return {key: _sliceable(part) for key, part in array.items()}
    if str(getattr(array, "dtype", "")).endswith("bfloat16"):
        return to_numbers("an array", array)
    is_ready = isinstance(getattr(array, "dtype", None), np.dtype) and not hasattr(array, "iloc")
    return array if array is None or is_ready else np.asarray(array)


def _run(
    read: Callable[..., ReplayBuffer],
    name: str,
    capacity: int | None,
    last: str,
    options: dict[str, Any],
) -> ReplayBuffer:
    messages: list[str] = []
    job = Job(name, messages.append, capacity, last)
    check_place(options.get("shared", False), folder := options.get("directory"))
    to_seed(seed := options.get("seed"))
    if options.get("limit") is not None:
        raise ValueError(
            "a rate limit would make the load wait for draws; save the buffer, and give the limit "
            "to ReplayBuffer.load"
        )
    if folder is None:
        buffer = read(job, **options)
    else:
        with staged(Path(folder)) as aside:
            read(job, **(options | {"directory": aside})).close()
        buffer = ReplayBuffer.open(folder)
    if seed is not None:
        buffer.seed(seed)
    for message in messages:
        warnings.warn(message, UserWarning, stacklevel=3)
    for sentence in job.repairs.sentences():
        logging.getLogger("replaymem").warning("%s: %s", name, sentence)
    return buffer
