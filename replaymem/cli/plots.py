"""Pictures of all the episodes, and of one. They need no display."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._os.atomic import replace_atomically
from .._util.optional import needs
from ..batches import Episodes
from .episodes import are_complete, endings
from .footage import Camera, Curves, Footage

_WIDTH, _PANEL_HEIGHT = 9, 1.6  # inches
_MOST_LINES, _MOST_STILLS, _MOST_MARKED, _LONGEST_NAME = 8, 8, 40, 70
_LEAST_AVERAGED = 5
_STYLE: Any = {
    "text.parse_math": False,  # a name may hold a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.linewidth": 1.1,
}


def _format_of(path: Path) -> str:
    return path.suffix[1:].lower() or "png"


def check_format(path: Path) -> None:
    with needs("A picture", "matplotlib"):
        from matplotlib.backend_bases import FigureCanvasBase

    if _format_of(path) not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} names no kind of picture, as .png, .svg and .pdf do")


@contextlib.contextmanager
def _drawing(path: Path, title: str, height: float) -> Iterator[Any]:
    check_format(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        figure.suptitle(title, fontsize=11)
        yield figure
        with replace_atomically(path) as file:
            figure.savefig(file, format=_format_of(path), dpi=110)


def _printable(name: str) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _count_along(axis: Any, most_ticks: Any = "auto") -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(
        MaxNLocator(most_ticks, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )
    axis.set_major_formatter("{x:,.0f}")


def plot_episodes(episodes: Episodes, name: str, path: Path) -> None:
    title = f"{_printable(name)}: {len(episodes):,} episodes, {episodes.length.sum():,} steps"
    complete = are_complete(episodes) & np.isfinite(episodes.returns)
    kinds = {
        "terminated": (complete & episodes.terminated, "o", "C0"),
        "truncated": (complete & ~episodes.terminated, "o", "C1"),
        "partial": (~complete, "x", "grey"),
    }
    ids, window = episodes.id[complete], int(complete.sum()) // 20
    style = {"markersize": 5 if len(ids) < 300 else 2, "alpha": 0.7, "rasterized": True}
    with _drawing(path, title, 5) as figure:
        top, bottom = figure.subplots(2, sharex=True)
        for axes, label, values in [
            (top, "return", episodes.returns),
            (bottom, "length", episodes.length),
        ]:
            for kind, (own, marker, colour) in kinds.items():
                if own.any():
                    axes.plot(episodes.id[own], values[own], marker, c=colour, label=kind, **style)
            if window >= _LEAST_AVERAGED:
                sums = np.cumsum(np.append(0, values[complete]))
                means = (sums[window:] - sums[:-window]) / window
                axes.plot(ids[window - 1 :], means, "k", label=f"mean of the last {window:,}")
            axes.set_title(label + _extremes(ids, values[complete]))
            axes.grid()
        bottom.set_xlabel("episode id, which is that of its first step")
        _count_along(bottom.xaxis, 7)
        _count_along(bottom.yaxis)
        if top.lines:
            figure.legend(handles=list(top.lines), loc="outside lower center", ncols=4)


def _extremes(ids: NDArray[np.int64], values: NDArray[Any]) -> str:
    """It names the episodes that are worth a closer look."""
    if not len(values):
        return ""
    least, most = values.argmin(), values.argmax()
    if least == most:
        return f": always {values[most]:,g}"
    return (
        f": mean {values.mean():,g}, from {values[least]:,g} in episode {ids[least]} "
        f"to {values[most]:,g} in episode {ids[most]}"
    )


def plot_episode(footage: Footage, name: str, path: Path) -> None:
    episode, all_curves = footage.episode, footage.curves()
    title = (
        f"{_printable(name)}\nepisode {episode.id[0]}: {footage.length:,} steps, "
        f"return {episode.returns[0]:,g}, {endings(episode)[0]}"
    )
    strips = [_strip(footage, camera) for camera in footage.cameras]
    heights = [0.9 * _WIDTH * len(strip) / strip.shape[1] for strip, _ in strips]
    heights = [min(height, 2 * _PANEL_HEIGHT) for height in heights]
    heights += [_PANEL_HEIGHT * (0.6 if of.lows.shape[1] == 1 else 1) for of in all_curves]
    with _drawing(path, title, sum(heights) + 0.45 * len(heights) + 0.8) as figure:
        panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        for axes, camera, (strip, steps) in zip(panels, footage.cameras, strips, strict=False):
            axes.imshow(strip)
            places = (np.arange(len(steps)) + 0.5) * strip.shape[1] / len(steps)
            axes.set_xticks(places, [f"step {step:,}" for step in steps])
            axes.set(yticks=[], frame_on=False, title=_printable(camera.part.name))
            axes.tick_params(length=0)
        below = zip(panels[len(strips) :], footage.plotted, all_curves, strict=True)
        for axes, part, curves in below:
            _plot_curves(axes, _printable(part.name), curves, footage)
            if axes.lines and np.dtype(part.leaf["dtype"]).kind in "biu":
                _count_along(axes.yaxis, 4)
        too_large = _printable(", ".join(footage.left_out))
        panels[-1].set_xlabel("step" + f" (too large to draw: {too_large})" * bool(too_large))


def _strip(footage: Footage, camera: Camera) -> tuple[NDArray[np.uint8], list[int]]:
    """Some frames in a row, with a white line between them, and their steps."""
    frames = list(camera.frames(footage.stills))
    height, width = frames[0].shape[:2]
    count = min(len(frames), _MOST_STILLS, max(round(_MOST_STILLS * height / width), 2))
    chosen = np.linspace(0, len(frames) - 1, count).round().astype(int)
    margins = (0, 0), (width // 64 + 1,) * 2, (0, 0)
    strip = np.hstack([np.pad(frames[number], margins, constant_values=255) for number in chosen])
    return strip, (footage.first_step + footage.still_steps[chosen]).tolist()


def _plot_curves(axes: Any, name: str, curves: Curves, footage: Footage) -> None:
    lows, highs, gaps = curves
    start, count = footage.first_step, lows.shape[1]
    steps = start + footage.stretch * np.arange(len(lows))
    if count <= _MOST_LINES:
        marker = "." if footage.length <= _MOST_MARKED or gaps.any() else ""
        zigzag = np.stack([lows, highs], 1).reshape(-1, count)
        lines = axes.plot(steps.repeat(2), zigzag, marker=marker, markersize=3)
        if count > 1:
            place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "labelspacing": 0.2}
            axes.legend(lines, map(str, range(count)), handlelength=1, **place)
        axes.grid()
    else:
        least, most = np.fmin.reduce(lows), np.fmax.reduce(highs)
        with np.errstate(all="ignore"):
            levels = np.where(most > least, ((lows + highs) / 2 - least) / (most - least), 0.5)
        extent = start - 0.5, steps[-1] + footage.stretch - 0.5, count - 0.5, -0.5
        colours = {"cmap": "viridis", "vmin": 0, "vmax": 1, "interpolation": "nearest"}
        axes.imshow(
            np.where(np.isnan(lows), np.nan, levels).T, aspect="auto", extent=extent, **colours
        )
        _count_along(axes.yaxis, 6)
        name += f": {count:,} numbers, each from its least (dark) to its greatest (light)"
    if gaps.any():
        at_the_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(steps[gaps > 0], np.full(np.count_nonzero(gaps), 0.97), "rv", ms=4, **at_the_top)
        name += f"; {gaps.sum():,} not finite (red)"
    axes.set(title=name, xlim=(start - 0.5, start + footage.length - 0.5))
    _count_along(axes.xaxis)
