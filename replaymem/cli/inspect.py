"""`replaymem inspect`: what a checkpoint or a dataset holds, without keeping its states."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checkpoint
from .._files import identify
from .._options import description, spec
from ..batches import Episodes
from ..blocks import spec_of
from ..datasets.sources import NOUNS, open_source
from ..datasets.tally import Tally
from ..prefs.tables.spreadsheet import write_table
from . import inspect_prefs, sources
from .crowd import add_trusted_flag
from .episodes import are_complete, print_table, read_episodes
from .plots import plot_episodes


def register(commands: Any) -> None:
    summary = "describe a saved buffer, a dataset or a preference file, and check its integrity"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", help="a file, a folder, or minari:ID")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument(
        "--episodes", dest="lists", action="store_true", help="list the episodes, in a table"
    )
    parser.add_argument("--csv", action="store_true", help="print that table as CSV")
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
    if options.csv and not options.lists:
        raise ValueError("--csv is for the table of --episodes")
    try:
        report, episodes = _examine(path, options)
    except ValueError as error:
        if options.json:
            verdict = "unchecked" if isinstance(error, identify.ForeignFileError) else "failed"
            print(json.dumps({"file": str(path), "integrity": verdict, "error": str(error)}))
        raise
    if episodes is None and (options.plot is not None or options.lists):
        flag = "--episodes lists" if options.lists else "--plot draws"
        raise ValueError(f"{flag} episodes, and {path} has none")
    if episodes is not None and options.plot is not None:
        image = Path(options.plot or f"{path}.png")
        sources.check_output(image, path)
        plot_episodes(episodes, path.name, image)
        report["plot"] = str(image)
    if episodes is not None and options.lists:
        _list(episodes, options)
        return
    if options.json:
        print(json.dumps(report, indent=2, allow_nan=False))
        return
    lines = report if episodes is None else _lines(report)
    for name, value in lines.items():
        text = ", ".join(f"{n} {key}" for key, n in value.items()) if type(value) is dict else value
        print(f"{name:<{max(map(len, lines))}}  {text}")


def _list(episodes: Episodes, options: argparse.Namespace) -> None:
    if options.csv:
        columns = {name: column.tolist() for name, column in episodes.as_dict().items()}
        write_table(sys.stdout, list(columns), zip(*columns.values(), strict=True))
    else:
        print_table(episodes)


def _examine(path: Path, options: argparse.Namespace) -> tuple[dict[str, Any], Episodes | None]:
    if not sources.is_minari(options) and (report := inspect_prefs.examine(path, options.trusted)):
        return report, None
    return examine_steps(options)


def examine_steps(options: argparse.Namespace) -> tuple[dict[str, Any], Episodes]:
    """A report on a source of transitions, and its episodes."""
    path = Path(options.file)
    if sources.is_buffer_directory(options):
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
    if warning := tally.jumps.warning():
        job.warn(f"{job.name}: {warning}")
    episodes = tally.episodes()
    report = {
        "file": options.file,
        "kind": "dataset",
        "format": found.format,
        "integrity": "ok",
        "rows": int(episodes.length.sum()),
        "num_envs": buffer.num_envs,
        "fields": _leaves(spec_of(buffer)["fields"]),
        **_summary(episodes),
        "notes": job.repairs.sentences(),
        "jumps": [{"episode": episode, "step": step} for episode, step in tally.jumps.found],
    }
    return report, episodes


def _of_checkpoint(path: Path) -> tuple[dict[str, Any], Episodes]:
    with checkpoint.opened(path) as reader:
        manifest, size, saved = reader.manifest, reader.size, reader.export()
        episodes = read_episodes(reader, saved.first, saved.counters["head"] - saved.first)
        about = {"file": str(path), "kind": "checkpoint", "format": manifest["version"]}
        return about | _of_buffer(saved.spec, size, episodes), episodes


def _of_directory(path: Path) -> tuple[dict[str, Any], Episodes]:
    buffer, version = sources.open_directory(path)
    with buffer, buffer.paused():
        options, size, episodes = spec_of(buffer), buffer.nbytes, buffer.episodes()
    about = {"file": str(path), "kind": "directory", "format": version}
    return about | _of_buffer(options, size, episodes), episodes


def _of_buffer(options: spec.Spec, size: int, episodes: Episodes) -> dict[str, Any]:
    rows = int(episodes.length.sum())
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
        "returns": _spread(episodes.returns[are_complete(episodes)]),
        "lengths": _spread(episodes.length[are_complete(episodes)]),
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
    if "quality" in leaf:
        text += f" of quality {leaf['quality']}"
    if "terms" in leaf:
        text += f", a history of {leaf['frame_stack']} steps of the terms {leaf['terms']}"
    elif leaf["frame_stack"] > 1:
        text += f", {leaf['frame_stack']} frames on axis {leaf['stack_axis']}"
    return text
