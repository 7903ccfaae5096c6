"""`replaymem show`: a picture of a source's episodes, or a picture or a video of one of them.

An observation with two sides of 16 or more is a camera, and of a stack the newest frame is shown.
An episode in a directory is read up to 128 MiB at one instant, which fails if the rest is evicted
before its turn. The output is replaced atomically, and never a file of the source.
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from ..buffer import ReplayBuffer
from ..datasets.lerobot import episode_with
from ..datasets.readers.lerobot_meta import Meta
from ..datasets.sources import MINARI_PREFIX, open_source
from . import inspect, plots, sources
from .footage import Footage, no_such_episode
from .video import write_video

_VIDEO, _USUAL_FPS = ".mp4", 20


def register(commands: Any) -> None:
    summary = "draw the episodes of a saved buffer or a dataset, or film one of them"
    parser = commands.add_parser("show", help=summary, description=summary)
    parser.add_argument("file", metavar="SOURCE", help="a file, a folder, or minari:ID")
    parser.add_argument(
        "--episode", metavar="ID", type=int, help="one of the ids of `inspect --episodes`"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help=f"a picture, or a video of the episode's cameras if it ends in {_VIDEO} (default: a "
        "PNG in this folder, named after the source)",
    )
    parser.add_argument(
        "--fps", type=float, help=f"of a video (default: a LeRobot dataset's own, or {_USUAL_FPS})"
    )
    parser.add_argument(
        "--compress", action="store_true", help="compress frames, so that a large dataset fits"
    )
    sources.add_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    source, id = Path(options.file), options.episode
    name = Path(options.file.removeprefix(MINARI_PREFIX)).resolve().name
    target = options.output or Path(f"{name}{'' if id is None else f'-episode-{id}'}.png")
    is_video = target.suffix.lower() == _VIDEO
    if is_video and id is None:
        raise ValueError("a video is of one episode; choose it with --episode")
    if options.fps is not None and not 0.1 <= options.fps <= 1000:
        raise ValueError(f"--fps must be from 0.1 to 1,000, got {options.fps:g}")
    if not is_video:
        plots.check_format(target)
    sources.check_output(target, source)
    if id is None:
        plots.plot_episodes(inspect.examine_steps(options)[1], name, target)
    else:
        buffer, skipped, fps = _open(options)
        with buffer:
            footage = Footage(buffer, id, for_video=is_video, skipped=skipped)
            if is_video:
                write_video(footage, options.fps or fps, target)
            else:
                plots.plot_episode(footage, name, target)
    print(f"wrote {target}")


class _Opened(NamedTuple):
    buffer: ReplayBuffer
    skipped: int = 0
    """How many of the source's rows lie before the buffer's."""
    fps: float = _USUAL_FPS


def _open(options: argparse.Namespace) -> _Opened:
    if sources.is_buffer_directory(options):
        return _Opened(sources.open_directory(Path(options.file))[0])
    with open_source(sources.located(options.file, options), options.format) as found:
        given = sources.reading_options(options, found.format)
        given |= {"compress": True} if options.compress else {}
        job = sources.job_for(options.file, options)
        if found.format != "lerobot" or "episodes" in given:
            return _Opened(found.read(job, **given))
        meta = Meta(Path(options.file))  # whose cameras seldom fit in memory
        quiet = dataclasses.replace(job, warn=lambda _: None)
        if not (place := episode_with(meta, quiet, options.episode, given.get("keys"))):
            raise no_such_episode(options.episode)
        return _Opened(found.read(job, episodes=[place[0]], **given), place[1], meta.fps)
