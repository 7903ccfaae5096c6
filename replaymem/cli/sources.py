"""The flags that say how to read a dataset, which `convert` and `inspect` share."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from ..datasets._filling import Job
from ..datasets._sources import MINARI_PREFIX, NOUNS, ONLY_FOR

_FLAGS = {"infos": "--no-infos", "frame_stack": "--frame-stack"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading a dataset")
    group.add_argument("--format", choices=NOUNS, help="needed only where the content fits two")
    group.add_argument(
        "--last",
        choices=["drop", "repeat"],
        default="drop",
        help="for a truncated step whose final state is missing (default: drop)",
    )
    group.add_argument(
        "--tolerance", type=float, help="join a next observation to a following row this near"
    )
    group.add_argument("--mask", help="which of robomimic's demonstrations, such as train")
    group.add_argument("--suffixes", help="which DQN Replay files, such as 0,1 (default: all)")
    group.add_argument(
        "--no-infos", dest="infos", action="store_false", default=None, help="leave extras out"
    )
    group.add_argument("--root", type=Path, help="where minari:ID lies (default: Minari's folder)")


def located(source: str, options: argparse.Namespace) -> str:
    if options.root and source.startswith(MINARI_PREFIX):
        return f"{MINARI_PREFIX}{Path(options.root, source.removeprefix(MINARI_PREFIX))}"
    return source


def reading_options(options: argparse.Namespace, format: str) -> dict[str, Any]:
    given = {name: value for name in ONLY_FOR if (value := vars(options).get(name)) is not None}
    for name in given:
        if format not in ONLY_FOR[name]:
            raise ValueError(f"{_FLAGS.get(name, f'--{name}')} does not apply to {NOUNS[format]}")
    return given


def job_for(source: str, options: argparse.Namespace) -> Job:
    def warn(message: str) -> None:
        print(f"replaymem: warning: {message}", file=sys.stderr)

    return Job(source, warn, last=options.last)
