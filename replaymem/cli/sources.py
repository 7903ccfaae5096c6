"""The flags that say how to read a dataset, which the commands share, and where a source lies."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._files import identify
from .._files.mapped_file import MappedFile
from .._util.interrupts import Descriptor
from ..buffer import ReplayBuffer
from ..datasets.filling import Job
from ..datasets.sources import MINARI_PREFIX, NOUNS, ONLY_FOR
from ..fields import Jpeg

_FLAGS = {"columns": "column", "infos": "no-infos", "episodes": "only-episodes", "store": "jpeg"}


def add_flags(parser: argparse.ArgumentParser, *episodes_flags: str) -> None:
    # A flag that is not given leaves no value, since None has a meaning for --time-limit.
    group = parser.add_argument_group("reading a dataset", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--format", choices=NOUNS, default=None, help="needed only where the content fits two"
    )
    group.add_argument(
        "--last",
        choices=["drop", "repeat"],
        default=None,
        help="for a truncated step with no final state (default: drop, unless writing LeRobot)",
    )
    group.add_argument(
        "--tolerance", type=float, help="join a next observation to a following row this near"
    )
    group.add_argument(
        "--time-limit",
        type=steps_or_none,
        metavar="{N,none}",
        help="the step at which episodes were cut off, where the file does not mark that",
    )
    group.add_argument(
        "--after-terminal",
        choices=["reset", "continue"],
        help="whether a terminal row of a D4RL file ends its episode (default: by its flags)",
    )
    group.add_argument(
        "--actions",
        choices=["env", "scaled"],
        help="Stable-Baselines3's actions as the environment got them, or scaled to 1",
    )
    group.add_argument(
        "--shift-obs",
        action=argparse.BooleanOptionalAction,
        help="whether robomimic's observations follow their actions (default: only LIBERO's)",
    )
    group.add_argument(
        "--only-episodes",
        *episodes_flags,
        dest="episodes",
        type=numbers,
        metavar="N,N-M",
        help="read only these of the source's episodes, such as 0,5-9",
    )
    group.add_argument(
        "--keys",
        type=lambda text: text.split(","),
        metavar="KEY,KEY",
        help="read only these of the observation's keys, or of the extras",
    )
    group.add_argument("--resize", type=size, metavar="HxW", help="of images, such as 224x224")
    group.add_argument(
        "--column",
        dest="columns",
        action=_Mapped,
        metavar="ROLE=NAME",
        help="which columns are what, such as obs=x+y, obs='joint_*' or done=over; repeatable",
    )
    group.add_argument(
        "--missing-chunks",
        choices=["refuse", "fill"],
        help="whether a chunk that a zarr store lacks holds its fill value (default: refuse)",
    )
    group.add_argument(
        "--jpeg",
        dest="store",
        type=jpeg,
        nargs="?",
        const=Jpeg(),
        metavar="QUALITY",
        help=f"keep images as JPEG, which is lossy (default quality: {Jpeg().quality})",
    )
    group.add_argument("--mask", help="which of robomimic's demonstrations, such as train")
    group.add_argument("--suffixes", help="which DQN Replay files, such as 0,1 (default: all)")
    group.add_argument("--no-infos", dest="infos", action="store_false", help="leave extras out")
    group.add_argument(
        "--root", type=Path, default=None, help="where minari:ID lies (default: Minari's folder)"
    )


class _Mapped(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, pair: Any, flag: str | None = None) -> None:
        role, equals, name = pair.partition("=")
        mapping = vars(namespace).setdefault(self.dest, {})
        if not equals or mapping.setdefault(role, name) != name:
            raise argparse.ArgumentError(self, "map each role once, as in obs=x+y")


def steps_or_none(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def numbers(text: str) -> Iterator[int]:
    """Lazily, so that a range which is far too long is refused at its first missing episode."""
    bounds = [part.split("-", 1) for part in text.split(",")]
    return itertools.chain(*(range(int(ends[0]), int(ends[-1]) + 1) for ends in bounds))


def size(text: str) -> tuple[int, int]:
    height, width = text.lower().split("x")
    return int(height), int(width)


def jpeg(quality: str) -> Jpeg:
    return Jpeg(int(quality))


def located(source: str, options: argparse.Namespace) -> str:
    if options.root and source.startswith(MINARI_PREFIX):
        return f"{MINARI_PREFIX}{Path(options.root, source.removeprefix(MINARI_PREFIX))}"
    return source


def is_minari(options: argparse.Namespace) -> bool:
    return bool(options.file.startswith(MINARI_PREFIX) or options.format == "minari")


def is_buffer_directory(options: argparse.Namespace) -> bool:
    path = Path(options.file)
    if is_minari(options) or not path.is_dir():
        return False
    return identify.identify(path) is identify.BUFFER_DIRECTORY


def open_directory(path: Path) -> tuple[ReplayBuffer, int]:
    """The buffer that lives there, and the number of its format."""
    file = MappedFile(Descriptor(os.open, path / "ring", os.O_RDONLY), path / "ring")
    with file.naming_faults():
        file.read_preface()
    if file.version == 1:  # to open it would be to change it
        raise identify.ForeignFileError(
            f"{path} is a buffer's directory of format 1; ReplayBuffer.open migrates it"
        )
    return ReplayBuffer.open(path), file.version


def check_output(target: Path, source: Path) -> None:
    """A picture or a video may replace any file but those of its source."""
    place = target.resolve()
    if not place.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent} to write to")
    if not (place.exists() and source.exists()):
        return
    # No source keeps pictures at the top of its folder, so those may be drawn again.
    folders = place.parents[1:] if place.suffix == target.suffix != "" else place.parents
    if any(source.samefile(path) for path in [place, *folders]):
        raise ValueError(f"writing {target} would overwrite the source; choose another place")


def reading_options(options: argparse.Namespace, format: str) -> dict[str, Any]:
    given = {name: value for name, value in vars(options).items() if name in ONLY_FOR}
    for name in given:
        if format not in ONLY_FOR[name]:
            flag = _FLAGS.get(name, name.replace("_", "-"))
            raise ValueError(f"--{flag} does not apply to {NOUNS[format]}")
    return given


def job_for(source: str, options: argparse.Namespace, capacity: int | None = None) -> Job:
    def warn(message: str) -> None:
        print(f"replaymem: warning: {message}", file=sys.stderr)

    return Job(source, warn, capacity, options.last or "drop")
