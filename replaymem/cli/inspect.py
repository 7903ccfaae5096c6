"""`replaymem inspect`: what a checkpoint holds, read without loading its states."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._buffer import checkpoint, description, spec
from ..formats import identify
from ..formats.archive import ArchiveReader
from ..formats.versions import CHECKPOINT
from . import inspect_prefs
from .crowd import add_trusted_flag
from .episodes import Episodes, find_episodes, plot_episodes


def register(commands: Any) -> None:
    summary = "describe a checkpoint or a preference file, and check its integrity"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--plot",
        metavar="IMAGE",
        nargs="?",
        const="",
        help="draw the episodes' returns and lengths (default: FILE.png)",
    )
    add_trusted_flag(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    try:
        found = inspect_prefs.examine(options.file, options.trusted)
        report, episodes = _examine(options.file) if found is None else (found, None)
    except ValueError as error:
        if options.json:
            verdict = "unchecked" if isinstance(error, identify.ForeignFileError) else "failed"
            print(
                json.dumps({"file": str(options.file), "integrity": verdict, "error": str(error)})
            )
        raise
    if options.plot is not None:
        if episodes is None:
            raise ValueError(f"--plot draws a checkpoint's episodes, and {options.file} has none")
        image = Path(options.plot or f"{options.file}.png")
        if image.exists() and image.samefile(options.file):
            raise ValueError(f"the plot would overwrite the checkpoint {options.file}")
        plot_episodes(episodes, options.file.name, image)
        report["plot"] = str(image)
    if options.json:
        print(json.dumps(report, indent=2, allow_nan=False))
        return
    lines = report if episodes is None else _checkpoint_lines(report)
    for name, value in lines.items():
        text = ", ".join(f"{n} {key}" for key, n in value.items()) if type(value) is dict else value
        print(f"{name:<{max(map(len, lines))}}  {text}")


def _examine(path: Path) -> tuple[dict[str, Any], Episodes]:
    identify.refuse_foreign(path, "a checkpoint or a preference file", surely=False)
    with path.open("rb") as file, ArchiveReader(file, str(path), CHECKPOINT) as reader:
        manifest, rows, size = reader.manifest, checkpoint.count_rows(reader), reader.size
        options, _ = spec.from_manifest(manifest)
        checkpoint.check_sizes(reader)
        episodes = find_episodes(
            reader.array("reward", np.float32, (rows,)),
            reader.array("next", np.uint32, (rows,)),
            reader.array("terminated", np.bool_, (rows,)),
            reader.array("truncated", np.bool_, (rows,)),
        )
        ended = episodes.terminated | episodes.truncated
        report = {
            "file": str(path),
            "kind": "checkpoint",
            "format": manifest["version"],
            "integrity": "ok",
            "rows": rows,
            **{name: options[name] for name in ["capacity", "num_envs", "alpha", "compress"]},
            "bytes": size,
            "bytes_per_transition": round(size / rows, 1) if rows else None,
            "fields": {
                name: leaf
                for root, part in options["fields"].items()
                for name, leaf in description.leaves(root, part)
            },
            "episodes": len(ended),
            "terminated": int(episodes.terminated.sum()),
            "truncated": int((episodes.truncated & ~episodes.terminated).sum()),
            "unfinished": int((~ended).sum()),
            "returns": _spread(episodes.returns[ended]),
            "lengths": _spread(episodes.lengths[ended]),
        }
    return report, episodes


def _spread(values: NDArray[Any]) -> dict[str, float] | None:
    finite = values[np.isfinite(values)]  # a ReplayMemory accepts any reward
    if not len(finite):
        return None
    return {"min": float(finite.min()), "mean": float(finite.mean()), "max": float(finite.max())}


def _checkpoint_lines(report: dict[str, Any]) -> dict[str, Any]:
    each = report["bytes_per_transition"]
    lines = {
        "file": f"{report['file']} (checkpoint format {report['format']})",
        "integrity": "ok, the checksum matches",
        "rows": f"{report['rows']:,} of {report['capacity']:,}",
        "size": f"{report['bytes']:,} bytes"
        + (f", {each:,} a transition" if each else "")
        + (", compressed" if report["compress"] else ""),
        "envs": report["num_envs"],
        "sampling": "uniform" if report["alpha"] is None else f"alpha {report['alpha']}",
        **{name: _describe_field(leaf) for name, leaf in report["fields"].items()},
        "episodes": "{episodes:,}: {terminated:,} terminated, {truncated:,} truncated, "
        "{unfinished:,} unfinished".format(**report),
    }
    for name in ["returns", "lengths"]:
        if report[name]:
            lines[name] = "min {min:g}, mean {mean:g}, max {max:g}".format(**report[name])
    if "plot" in report:
        lines["plot"] = report["plot"]
    return lines


def _describe_field(leaf: dict[str, Any]) -> str:
    text = f"{leaf['dtype']} {tuple(leaf['shape'])}"
    if leaf["store"] != leaf["dtype"]:
        text += f", stored as {leaf['store']}"
    if leaf["frame_stack"] > 1:
        text += f", {leaf['frame_stack']} frames on axis {leaf['stack_axis']}"
    return text
