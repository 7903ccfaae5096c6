"""`replaymem inspect`: what a checkpoint or a dataset holds, without keeping its states."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checkpoint
from .._files import identify
from .._files.mapped_file import MappedFile
from .._options import description, spec
from .._util.interrupts import Descriptor
from ..blocks import spec_of
from ..buffer import ReplayBuffer
from ..datasets.sources import MINARI_PREFIX, NOUNS, open_source
from ..datasets.tally import Tally
from . import inspect_prefs, sources
from .crowd import add_trusted_flag
from .episodes import Episodes, find_episodes, plot_episodes


def register(commands: Any) -> None:
    summary = "describe a saved buffer, a dataset or a preference file, and check its integrity"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", help="a file, a folder, or minari:ID")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--plot",
        metavar="IMAGE",
        nargs="?",
        const="",
        help="draw the episodes' returns and lengths (default: FILE.png)",
    )
    add_trusted_flag(parser)
    sources.add_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    path = Path(options.file)
    try:
        report, episodes = _examine(path, options)
    except ValueError as error:
        if options.json:
            verdict = "unchecked" if isinstance(error, identify.ForeignFileError) else "failed"
            print(json.dumps({"file": str(path), "integrity": verdict, "error": str(error)}))
        raise
    if options.plot is not None:
        if episodes is None:
            raise ValueError(f"--plot draws episodes, and {path} has none")
        image = Path(options.plot or f"{path}.png")
        if image.exists() and path.exists() and image.samefile(path):
            raise ValueError(f"the plot would overwrite {path}")
        plot_episodes(episodes, path.name, image)
        report["plot"] = str(image)
    if options.json:
        print(json.dumps(report, indent=2, allow_nan=False))
        return
    lines = report if episodes is None else _lines(report)
    for name, value in lines.items():
        text = ", ".join(f"{n} {key}" for key, n in value.items()) if type(value) is dict else value
        print(f"{name:<{max(map(len, lines))}}  {text}")


def _examine(path: Path, options: argparse.Namespace) -> tuple[dict[str, Any], Episodes | None]:
    is_minari = options.file.startswith(MINARI_PREFIX) or options.format == "minari"
    if not is_minari and (report := inspect_prefs.examine(path, options.trusted)):
        return report, None
    if not is_minari and identify.identify(path) is identify.BUFFER_DIRECTORY:
        return _of_directory(path)
    with open_source(sources.located(options.file, options), options.format) as found:
        given = sources.reading_options(options, found.format)
        if found.format == "checkpoint":
            return _of_checkpoint(path)
        if found.format == "sb3":
            given.setdefault("actions", "scaled")  # nothing that is reported depends on it
        job = sources.job_for(options.file, options)
        job.tally = tally = Tally()
        buffer = found.read(job, **given)
    returns, lengths, *flags = np.array(tally.episodes).reshape(-1, 4).T
    has_start = np.ones(len(returns), bool)
    episodes = Episodes(returns, lengths.astype(int), flags[0] != 0, flags[1] != 0, has_start)
    report = {
        "file": options.file,
        "kind": "dataset",
        "format": found.format,
        "integrity": "ok",
        "rows": int(episodes.lengths.sum()),
        "num_envs": buffer.num_envs,
        "fields": _leaves(spec_of(buffer)["fields"]),
        **_summary(episodes),
        "notes": job.repairs.sentences(),
    }
    return report, episodes


def _of_checkpoint(path: Path) -> tuple[dict[str, Any], Episodes]:
    with path.open("rb") as file, checkpoint.Reader(file, str(path)) as reader:
        manifest, size, saved = reader.manifest, reader.size, reader.export()
        options, rows = saved.spec, saved.counters["head"] - saved.first
        reward = reader.array("reward", np.float32, (rows,))
        links = reader.array("next", np.uint32, (rows,))
        flags = [reader.array(name, np.bool_, (rows,)) for name in ["terminated", "truncated"]]
        first_steps, count = None, int((links == 0).sum())
        if manifest["version"] > 1:
            first_steps = reader.array("episode_step", np.int64, (count,))
        episodes = find_episodes(reward, links, flags[0], flags[1], first_steps)
        about = {"file": str(path), "kind": "checkpoint", "format": manifest["version"]}
        return about | _of_buffer(options, rows, size, episodes), episodes


def _of_directory(path: Path) -> tuple[dict[str, Any], Episodes]:
    file = MappedFile(Descriptor(os.open, path / "ring", os.O_RDONLY), path / "ring")
    with file.naming_faults():
        file.read_preface()
    if file.version == 1:  # to open it would be to change it
        raise identify.ForeignFileError(
            f"{path} is a buffer's directory of format 1; ReplayBuffer.open migrates it"
        )
    with ReplayBuffer.open(path) as buffer, buffer.paused():
        ids, options = buffer.ids(), spec_of(buffer)
        steps, at = buffer.take(ids, ["reward", "terminated", "truncated"]), buffer.locate(ids)
        links = buffer.walk(ids, 1)[0] - ids
        size = buffer.nbytes
    first_steps = at.step[at.before == 0]
    episodes = find_episodes(steps.reward, links, steps.terminated, steps.truncated, first_steps)
    about = {"file": str(path), "kind": "directory", "format": file.version}
    return about | _of_buffer(options, len(ids), size, episodes), episodes


def _of_buffer(options: spec.Spec, rows: int, size: int, episodes: Episodes) -> dict[str, Any]:
    return {
        "integrity": "ok",
        "rows": rows,
        **{name: options[name] for name in ["capacity", "num_envs", "alpha", "compress"]},
        "bytes": size,
        "bytes_per_transition": round(size / rows, 1) if rows else None,
        "fields": _leaves(options["fields"]),
        **_summary(episodes),
    }


def _leaves(fields: dict[str, Any]) -> dict[str, Any]:
    return {n: leaf for root, part in fields.items() for n, leaf in description.leaves(root, part)}


def _summary(episodes: Episodes) -> dict[str, Any]:
    ended = episodes.terminated | episodes.truncated
    return {
        "episodes": len(ended),
        "terminated": int(episodes.terminated.sum()),
        "truncated": int((episodes.truncated & ~episodes.terminated).sum()),
        "unfinished": int((~ended).sum()),
        "returns": _spread(episodes.returns[episodes.are_whole]),
        "lengths": _spread(episodes.lengths[episodes.are_whole]),
    }


def _spread(values: NDArray[Any]) -> dict[str, float] | None:
    finite = values[np.isfinite(values)]  # a ReplayMemory accepts any reward
    if not len(finite):
        return None
    return {"min": float(finite.min()), "mean": float(finite.mean()), "max": float(finite.max())}


def _buffer_lines(report: dict[str, Any]) -> dict[str, Any]:
    each, is_saved = report["bytes_per_transition"], report["kind"] == "checkpoint"
    return {
        "file": f"{report['file']} ({report['kind']} format {report['format']})",
        "integrity": "ok, the checksum matches"
        if is_saved
        else "ok, it opens; rows have no checksum",
        "rows": f"{report['rows']:,} of {report['capacity']:,}",
        "size": f"{report['bytes']:,} bytes"
        + (f", {each:,} a transition" if each else "")
        + (", compressed" if report["compress"] else ""),
        "envs": report["num_envs"],
        "sampling": "uniform" if report["alpha"] is None else f"alpha {report['alpha']}",
    }


def _lines(report: dict[str, Any]) -> dict[str, Any]:
    if report["kind"] != "dataset":
        lines = _buffer_lines(report)
    else:
        lines = {
            "file": f"{report['file']} ({NOUNS[report['format']]})",
            "integrity": "ok, every row was read",
            "rows": f"{report['rows']:,}",
            "envs": report["num_envs"],
        }
    lines |= {
        **{name: _describe_field(leaf) for name, leaf in report["fields"].items()},
        "episodes": "{episodes:,}: {terminated:,} terminated, {truncated:,} truncated, "
        "{unfinished:,} unfinished".format(**report),
    }
    for name in ["returns", "lengths"]:
        if report[name]:
            lines[name] = "min {min:g}, mean {mean:g}, max {max:g}".format(**report[name])
    if report.get("notes"):
        lines["notes"] = "; ".join(report["notes"])
    if "plot" in report:
        lines["plot"] = report["plot"]
    return lines


def _describe_field(leaf: dict[str, Any]) -> str:
    text = f"{leaf['dtype']} {tuple(leaf['shape'])}"
    if leaf["store"] != leaf["dtype"]:
        text += f", stored as {leaf['store']}"
    if "terms" in leaf:
        text += f", a history of {leaf['frame_stack']} steps of the terms {leaf['terms']}"
    elif leaf["frame_stack"] > 1:
        text += f", {leaf['frame_stack']} frames on axis {leaf['stack_axis']}"
    return text
