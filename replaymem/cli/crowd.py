"""`replaymem clips`, `workers`, `preferences` and `features`: the simulated crowd's pipeline."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._util.coerce import to_count
from ..buffer import ReplayBuffer
from ..prefs import Crowd, pipeline, sample_dqn_replay_clips
from ..prefs.clips import clips_from_buffer


def register(commands: Any) -> None:
    def command(name: str, summary: str, run: Any, source: bool = False) -> Any:
        parser = commands.add_parser(name, help=summary, description=summary)
        if source:
            parser.add_argument(
                "source", metavar="SOURCE", type=Path, help="a replay_logs folder, or a checkpoint"
            )
        parser.add_argument("folder", metavar="FOLDER", type=Path, help="the pipeline's folder")
        parser.set_defaults(run=run)
        return parser

    clips = command("clips", "draw clips from DQN Replay logs or a checkpoint", _clips, source=True)
    clips.add_argument("--count", type=int, required=True, help="how many clips")
    clips.add_argument("--length", type=int, default=25, help="steps a clip (default: 25)")
    clips.add_argument("--suffixes", help="which log files, such as 0,1,49 (default: all)")

    workers = command("workers", "make simulated workers with Beta reliabilities", _workers)
    workers.add_argument("--count", type=int, required=True, help="how many workers")
    workers.add_argument("--alpha", type=float, default=7, help="default: 7")
    workers.add_argument("--beta", type=float, default=3, help="default: 3; both 0 is perfect")

    votes = command("preferences", "have the workers vote on pairs of the clips", _preferences)
    votes.add_argument("--count", type=int, required=True, help="how many votes in all")
    votes.add_argument("--quota", type=int, help="the most votes a worker (default: no limit)")
    votes.add_argument("--per-query", type=int, default=1, help="votes a pair (default: 1)")

    features = command("features", "add to each vote who gave which label on its pair", _features)
    features.add_argument("--per-query", type=int, required=True, help="votes a pair")

    for parser in [clips, workers, votes]:
        parser.add_argument("--seed", type=int, help="makes the result repeatable")
    for parser in [votes, features]:
        add_trusted_flag(parser)


def add_trusted_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trusted", action="store_true", help="let a pickle name, and so run, anything"
    )


def _clips(options: argparse.Namespace) -> None:
    source, count, length = options.source, to_count("--count", options.count, 1), options.length
    if source.is_dir():
        clips = sample_dqn_replay_clips(
            source, count, length, suffixes=options.suffixes, seed=options.seed
        )
    elif options.suffixes is not None:
        raise ValueError(f"--suffixes is for a folder of logs, and {source} is not one")
    else:
        buffer = ReplayBuffer.load(source, limit=None)  # nobody adds, so draws must not wait
        clips = {"0": clips_from_buffer(buffer, count, length, options.seed)}
    pipeline.write_clips(options.folder, clips)
    print(f"wrote {count:,} clips of {length} steps to {options.folder}")


def _workers(options: argparse.Namespace) -> None:
    crowd = Crowd.from_beta(options.alpha, options.beta, options.count, seed=options.seed)
    pipeline.write_workers(options.folder, crowd)
    mean = crowd.reliability.mean()
    print(f"wrote {options.count:,} simulated workers, {mean:.0%} reliable, to {options.folder}")


def _preferences(options: argparse.Namespace) -> None:
    to_count("--count", options.count, max(options.per_query, 1))
    count = pipeline.write_preferences(
        options.folder,
        options.count,
        options.per_query,
        options.quota,
        seed=options.seed,
        trusted=options.trusted,
    )
    print(f"wrote {count:,} simulated votes to {options.folder}")


def _features(options: argparse.Namespace) -> None:
    pipeline.add_features(options.folder, options.per_query, trusted=options.trusted)
    print(f"added features to the votes in {options.folder}")
