"""`replaymem convert`: logged play of any kind, to a checkpoint or a dataset."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .. import integrations
from .._files.archive import format_of
from .._files.versions import CHECKPOINT
from .._os.folders import refuse_to_replace
from ..datasets.minari import open_dataset
from ..datasets.saving import Export
from ..datasets.sources import MINARI_PREFIX, NOUNS, open_source
from . import sources

_LEROBOT_PREFIX = "lerobot:"


def register(commands: Any) -> None:
    summary = (
        "turn a dataset, logs or a checkpoint into a checkpoint, or a Minari or LeRobot dataset"
    )
    parser = commands.add_parser("convert", help=summary, description=summary)
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder, or minari:ID")
    parser.add_argument(
        "target", metavar="TARGET", help="a checkpoint to write, minari:ID, or lerobot:FOLDER"
    )
    parser.add_argument("--force", action="store_true", help="replace an existing checkpoint")
    parser.add_argument("--capacity", type=int, help="of the buffer (default: every step)")
    parser.add_argument(
        "--frame-stack", type=int, default=argparse.SUPPRESS, help="frames an observation"
    )
    parser.add_argument("--compress", action="store_true", help="compress frames, without loss")
    sources.add_flags(parser, "--episodes")
    group = parser.add_argument_group("writing a LeRobot dataset")
    group.add_argument("--fps", type=float, help="steps a second (default: a LeRobot source's)")
    group.add_argument("--task", default="", help="the text for steps that have none")
    group.add_argument("--state", help="keys to join into observation.state, such as pos,quat")
    group.add_argument("--no-videos", action="store_true", help="keep every pixel, in PNGs")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    source, target = sources.located(options.source, options), options.target
    job = sources.job_for(options.source, options, options.capacity)
    with open_source(source, options.format) as found:
        given = sources.reading_options(options, found.format)
        if (export := _export_for(options, source, found.format)) is None:
            _check_target(target, Path(source), found.format, options.force)
        else:  # LeRobot keeps no final state, so a step that lacks one is as good as any
            job.last = options.last or "repeat"
        compress = {"compress": True} if options.compress else {}
        buffer = found.read(job, **given, **compress)
    losses = []
    if export is not None:
        losses = export.write(buffer, _folder_of(target))
        target = target.removeprefix(_LEROBOT_PREFIX)
    elif target.startswith(MINARI_PREFIX):
        minari, name = integrations.minari, target.removeprefix(MINARI_PREFIX)
        is_minari = found.format == "minari"
        like = open_dataset(source.removeprefix(MINARI_PREFIX)) if is_minari else None
        dataset = minari.export_dataset(buffer, name, env=like, root=options.root)
        target = dataset.storage.data_path.parent
    else:
        buffer.save(target)
    evicted = buffer.stats()["evicted"] if found.format != "checkpoint" else 0
    note = f"; the first {evicted:,} did not fit --capacity" if evicted else ""
    if found.format == "checkpoint" and len(buffer) == options.capacity:
        note = "; those are the newest that fit --capacity"
    print(f"wrote {len(buffer):,} transitions from {NOUNS[found.format]} to {target}{note}")
    for sentence in [*job.repairs.sentences(), *losses]:
        print(sentence)


def _folder_of(target: str) -> Path:
    return Path(target.removeprefix(_LEROBOT_PREFIX)).expanduser()  # no shell does after a colon


def _export_for(options: argparse.Namespace, source: str, format: str) -> Export | None:
    if not options.target.startswith(_LEROBOT_PREFIX):
        if options.fps is not None or options.task or options.state or options.no_videos:
            raise ValueError("--fps, --task, --state and --no-videos are for lerobot:FOLDER")
        return None
    refuse_to_replace(_folder_of(options.target))
    like = source if format == "lerobot" else None
    state = options.state and options.state.split(",")
    return Export(options.fps, like, options.task, state, not options.no_videos)


def _check_target(target: str, source: Path, format: str, force: bool) -> None:
    if target.startswith(MINARI_PREFIX):
        return
    place = Path(target).resolve()
    # Of the files in a source's folder, only an earlier checkpoint may be replaced.
    is_part = place.is_file() and source.resolve() in place.parents and not _is_checkpoint(place)
    spoilt = place.parent if format == "episodes" and source.is_dir() else place
    if is_part or (format != "checkpoint" and source.resolve() == spoilt):
        raise ValueError(f"writing {target} would spoil the source; choose another place")
    if Path(target).exists() and not force:
        raise FileExistsError(f"{target} exists; pass --force to replace it")
    if not Path(target).absolute().parent.is_dir():
        raise FileNotFoundError(f"there is no folder {Path(target).parent} to write to")


def _is_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return format_of(file) == CHECKPOINT.name
