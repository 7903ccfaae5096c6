"""`replaymem convert`: logged play of any kind, to a checkpoint or a Minari dataset."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .. import integrations
from ..buffer import ReplayBuffer
from ..fields import Field
from ..formats import identify
from ..prefs import load_dqn_replay

_MINARI = "minari:"
_KINDS = {
    "checkpoint": "a checkpoint",
    "minari": "a Minari dataset",
    "event-log": "an event log",
    "dqn-replay": "DQN Replay logs",
}
_ONLY_FOR = {
    "suffixes": {"dqn-replay"},
    "frame_stack": {"dqn-replay", "minari"},
    "no_infos": {"minari"},
    "capacity": {"dqn-replay", "minari", "event-log"},
}


def register(commands: Any) -> None:
    summary = "turn a checkpoint, a Minari dataset or logs into a checkpoint or a Minari dataset"
    parser = commands.add_parser("convert", help=summary, description=summary)
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a checkpoint, an event log, a replay_logs folder, a dataset's folder, or minari:ID",
    )
    parser.add_argument("target", metavar="TARGET", help="a checkpoint to write, or minari:ID")
    parser.add_argument("--root", type=Path, help="where minari:ID lies (default: Minari's folder)")
    parser.add_argument("--force", action="store_true", help="replace an existing checkpoint")
    parser.add_argument("--capacity", type=int, help="of the buffer (default: every step)")
    parser.add_argument("--frame-stack", type=int, help="frames an observation")
    parser.add_argument("--suffixes", help="which DQN Replay files, such as 0,1 (default: all)")
    parser.add_argument(
        "--no-infos", action="store_true", default=None, help="leave a dataset's infos out"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    kind, target = _kind_of(options.source), options.target
    for option, kinds in _ONLY_FOR.items():
        if getattr(options, option) is not None and kind not in kinds:
            raise ValueError(f"--{option.replace('_', '-')} does not apply to {_KINDS[kind]}")
    if not target.startswith(_MINARI):
        if Path(target).exists() and not options.force:
            raise FileExistsError(f"{target} exists; pass --force to replace it")
        if not Path(target).absolute().parent.is_dir():
            raise FileNotFoundError(f"there is no folder {Path(target).parent} to write to")

    buffer = _read(kind, options)
    if target.startswith(_MINARI):
        name = target.removeprefix(_MINARI)
        like = integrations.minari._open(_dataset(options)) if kind == "minari" else None
        dataset = integrations.minari.export_dataset(buffer, name, env=like, root=options.root)
        target = dataset.storage.data_path.parent
    else:
        buffer.save(target)
    evicted = buffer.stats()["evicted"] if kind != "checkpoint" else 0
    note = f"; the first {evicted:,} did not fit --capacity" if evicted else ""
    print(f"wrote {len(buffer):,} transitions from {_KINDS[kind]} to {target}{note}")


def _kind_of(source: str) -> str:
    path = Path(source)
    found = identify.MINARI if source.startswith(_MINARI) else identify.identify(path)
    readable = {
        identify.MINARI: "minari",
        identify.DQN_REPLAY: "dqn-replay",
        identify.EVENT_LOG: "event-log",
    }
    if found in readable:
        return readable[found]
    if found is not None:
        raise identify.foreign(source, found, f"one of: {', '.join(_KINDS.values())}")
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    return "checkpoint" if is_zip else "event-log"


def _dataset(options: argparse.Namespace) -> str | Path:
    name: str = options.source.removeprefix(_MINARI)
    return Path(options.root, name) if options.root and name != options.source else name


def _read(kind: str, options: argparse.Namespace) -> ReplayBuffer:
    given = {
        name: value
        for name in ["capacity", "frame_stack", "suffixes"]
        if (value := getattr(options, name)) is not None
    }
    if kind == "checkpoint":
        return ReplayBuffer.load(options.source)
    if kind == "dqn-replay":
        return load_dqn_replay(options.source, **given)
    if kind == "event-log":
        return _read_event_log(options.source, options.capacity)
    from ..integrations.minari import import_dataset

    try:
        return import_dataset(_dataset(options), infos=not options.no_infos, **given)
    except TypeError as error:  # a space that cannot be stored
        raise ValueError(str(error)) from error


def _read_event_log(path: str, capacity: int | None) -> ReplayBuffer:
    from tqdm import tqdm

    from ..formats.event_log import read_episodes

    def episodes(task: str) -> Any:
        return tqdm(read_episodes(path, raw_pixels=True), task, unit="episode", disable=None)

    if capacity is None:
        capacity = sum(len(episode.rewards) for episode in episodes("Counting"))
    buffer = None
    for states, actions, rewards, origin in episodes("Reading"):
        if buffer is None:
            obs, action = (Field(part.shape[1:], part.dtype) for part in [states, actions])
            buffer = ReplayBuffer(capacity, obs, action)
        try:
            buffer.add_episode(states, actions, rewards)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from error
    if buffer is None:
        raise ValueError(f"{path} holds no step")
    return buffer
