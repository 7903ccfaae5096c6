"""Intel Coach's `.srs` files: a pickled dict of a count, a mean, a deviation and two sums."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.moments import Moments
from .._files import old_pickle
from .._os.atomic import replace_atomically
from .._util.coerce import to_finite

NAMES = ("_mean", "_std", "_count", "_sum", "_sum_squares")


def state_of(moments: Moments, std: NDArray[Any]) -> dict[str, Any]:
    count, mean = moments.count, moments.mean
    values = mean, std, count, count * mean, moments.m2 + count * mean**2
    return dict(zip(NAMES, values, strict=True))


def moments_of(state: dict[str, Any]) -> Moments:
    count, mean, std, squares = (
        to_finite(name, state[name]) for name in ["_count", "_mean", "_std", "_sum_squares"]
    )
    with np.errstate(over="ignore", invalid="ignore"):
        # The sums lose digits when the mean is large, and the deviation has a floor. So the
        # deviation is used wherever the sums cannot tell it from the truth.
        by_sums, by_std = squares - count * mean**2, std**2 * max(count.item() - 1, 1)
        m2 = np.where(abs(by_std - by_sums) <= 1e-14 * squares, by_std, np.maximum(by_sums, 0))
    return Moments(mean.shape, count.item(), mean, m2)


def write(path: Path, moments: Moments, std: NDArray[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as file:
        old_pickle.dump(state_of(moments, std), file, {})


def read(path: Path, trusted: bool) -> Moments:
    with path.open("rb") as file, old_pickle.reading(path):
        return moments_of(old_pickle.load(file, {}, trusted))


def find(folder: Path, prefix: str, extension: str) -> Path:
    """The newest file for a prefix. Names look like `3_Step-100.ckpt.<prefix>.srs`."""
    stems = [
        path.name.removesuffix(f".{extension}")
        for path in (folder.iterdir() if folder.is_dir() else [])
        if path.name.endswith(f".{extension}") and path.is_file()
    ]
    ranks = {stem: rank for stem in stems if (rank := _rank(stem, prefix)) is not None}
    if not ranks:
        if Path(prefix).name != prefix and (folder / f"{prefix}.{extension}").is_file():
            return folder / f"{prefix}.{extension}"
        raise ValueError(f"{folder} has no .{extension} file for the prefix {prefix!r}")
    best = max(ranks.values())
    winners = sorted(f"{stem}.{extension}" for stem, rank in ranks.items() if rank == best)
    if len(winners) > 1:
        raise ValueError(f"the prefix {prefix!r} is ambiguous in {folder}: {', '.join(winners)}")
    return folder / winners[0]


def _rank(stem: str, prefix: str) -> tuple[int, bool, int, bool] | None:
    """Within a checkpoint, a name that goes on past the prefix is another filter's."""
    forms = [f".{stem}.", f".{re.sub(r'^[0-9]+_', '', stem)}."]
    if not any(f".{prefix}." in form for form in forms):
        return None
    number = re.match(r"[0-9]+", stem)
    ends = any(form.endswith(f".{prefix}.") for form in forms)
    step = re.match(r"[0-9]+_Step-([0-9]+)", stem)
    return int(number[0]) if number else -1, ends, int(step[1]) if step else -1, stem == prefix
