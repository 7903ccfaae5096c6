"""`save`."""

from __future__ import annotations

import logging
import os
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from .._os.folders import create_folder_atomically
from .._util.coerce import brief, to_flag, to_real
from .._util.nested import leaves
from .._util.tensors import to_host
from ..batches import Episodes
from ..compose.episodes import list_episodes
from ..protocol import BasicReplay, check_replay, pause
from .export.columns import Columns
from .export.files import require_libraries
from .export.lerobot import Writer
from .readers.lerobot_meta import Meta

_MOST_FPS = 1000
_EXACT_SECONDS = 2048  # beyond which a float32 can miss LeRobot's tolerance of 0.1 ms


def save(
    buffer: BasicReplay,
    path: str | os.PathLike[str],
    format: str = "lerobot",
    *,
    fps: float | None = None,
    like: str | os.PathLike[str] | None = None,
    task: str = "",
    state: list[str] | None = None,
    videos: bool = True,
) -> None:
    """Write a buffer's episodes as a new LeRobot dataset, of version 3.0, whole or not at all.

    It needs pyarrow and PyAV. The logger ``replaymem`` says what the format could not keep, such as
    the observation that follows each episode's last step. Others' changes to the buffer wait.

    Parameters
    ----------
    buffer : Replay
        Such as a view of some episodes.
    path : path
        The folder to make. Nothing that exists is replaced.
    fps : float
        Steps a second.
    like : path, optional
        A LeRobot dataset of the same robot. It gives the robot's type, the names of its joints,
        and the default for `fps`.
    task : str
        For the steps that have no text in ``extras["task"]``.
    state : list of str, optional
        Keys of `obs` to join into ``observation.state``. By default, that is the only array that is
        no image, or the one named ``state``, ``agent_pos`` or ``qpos``.
    videos : bool
        Write colour images as H.264, which is lossy. Otherwise they are exact, as PNGs.
    """
    if format != "lerobot":
        raise ValueError(
            f"format must be 'lerobot', got {brief(format)}; a checkpoint is written by "
            "buffer.save, and a Minari dataset by integrations.minari.export_dataset"
        )
    for sentence in Export(fps, like, task, state, videos).write(buffer, Path(path)):
        logging.getLogger("replaymem").warning("%s: %s", os.fspath(path), sentence)


class Export:
    """Checks the options of `save` at once, so that nobody loads a source in vain."""

    def __init__(self, fps: Any, like: Any, task: str, state: Any, videos: bool) -> None:
        require_libraries()
        self._like = {} if like is None else Meta(like).info
        if fps is None and like is None:
            raise ValueError("a LeRobot dataset needs fps= (or --fps), its steps a second")
        fps = to_real("fps", self._like["fps"] if fps is None else fps, _MOST_FPS)
        self._fps = Fraction(fps).limit_denominator(1001)  # as a video's rate must be
        if not self._fps:
            raise ValueError(f"fps must be above 0, got {fps}")
        if not isinstance(task, str):
            raise TypeError(f"task must be a str, got {brief(task)}")
        self._task, self._state, self._videos = task, state, to_flag("videos", videos)

    def write(self, buffer: BasicReplay, path: Path) -> list[str]:
        """Gives a sentence on each thing that it could not keep."""
        check_replay("buffer", buffer)
        said: list[str] = []
        columns = Columns(buffer.fields, self._videos, self._state, said.append)
        with create_folder_atomically(path) as folder, pause(buffer):
            if not len(episodes := list_episodes(buffer)):
                raise ValueError("the buffer is empty, so there is nothing to export")
            Writer(buffer, columns, self._fps, self._task).write(folder, episodes, self._like)
            said += _lost_at_ends(buffer, episodes)
        if any(column.kind == "video" for column in columns.values()):
            said.append("its videos are lossy; videos=False (or --no-videos) keeps every pixel")
            if episodes.length.max() > _EXACT_SECONDS * self._fps:
                said.append("an episode is so long that LeRobot needs a larger tolerance_s for it")
        return said + ["priorities are not kept"] * (buffer.alpha is not None)


def _lost_at_ends(buffer: BasicReplay, episodes: Episodes) -> list[str]:
    finals = 0
    for last in to_host(buffer.walk(episodes.oldest, episodes.length - 1)[0]):
        step = buffer.take([last], ["obs", "next_obs"]).map(to_host)
        pairs = zip(leaves(step.obs), leaves(step.next_obs), strict=True)
        finals += any(obs.tobytes() != following.tobytes() for obs, following in pairs)
    counts = {
        "lose the observation after their last step, which LeRobot has no place for": finals,
        "have not ended, and a load takes them for truncated": np.sum(
            ~episodes.terminated & ~episodes.truncated
        ),
        "are both terminated and truncated, and are marked as terminated": np.sum(
            episodes.terminated & episodes.truncated
        ),
        "have lost their first steps to eviction": np.sum(~episodes.whole),
    }
    return [f"{n:,} of {len(episodes):,} episodes {what}" for what, n in counts.items() if n]
