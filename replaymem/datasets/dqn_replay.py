"""Fills a buffer from the DQN Replay Dataset, whose frames can only be read in order."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .._util.coerce import to_count
from ..buffer import ReplayBuffer
from ..fields import Field
from .filling import Job, progress
from .readers.dqn_replay import TIME_LIMIT, Logs


def read_dqn_replay(
    folder: Path,
    job: Job,
    suffixes: Any = None,
    time_limit: int | None = TIME_LIMIT,
    **options: Any,
) -> ReplayBuffer:
    limit = None if time_limit is None else to_count("time_limit", time_limit, 1)
    depth = to_count("frame_stack", options.get("frame_stack", 1), 1)
    logs, repeats = Logs(folder, suffixes, limit), job.last == "repeat"
    obs = Field((depth,) * (depth > 1) + logs.frames.shape[1:], logs.frames.dtype)
    action = Field(logs.actions.shape[1:], logs.actions.dtype)
    job.check_room(logs.rows, obs, action, options)
    buffer = job.build(max(logs.rows, 1), obs, action, **options)
    with progress("Loading", logs.rows) as bar:
        for step in logs.transitions(depth, repeats):
            buffer.add(*step)
            if job.tally is not None:
                _, _, reward, _, *flags = step
                job.tally.add(0, reward, 1, *flags, ends=any(flags))
            bar.update()
    if logs.timed_out:
        job.repairs.choices.append(
            f"{logs.timed_out:,} episodes met the time limit of {limit:,} steps, and are "
            "truncated; time_limit= (or --time-limit) says otherwise"
        )
    if repeats:
        job.repairs.repeated_truncated += logs.truncated
    else:
        job.repairs.dropped += logs.truncated
    return buffer
