"""The episodes in a checkpoint's rows, and a picture of them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._os.atomic import replace_atomically
from .._util.optional import needs


class Episodes(NamedTuple):
    """One entry an episode, in the order of their last steps."""

    returns: NDArray[Any]
    lengths: NDArray[Any]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


def find_episodes(
    reward: NDArray[np.float32],
    links: NDArray[np.uint32],
    terminated: NDArray[np.bool_],
    truncated: NDArray[np.bool_],
) -> Episodes:
    links = np.where(terminated, 0, links)
    last, ends = _last_steps(links), np.flatnonzero(links == 0)
    returns, lengths = np.bincount(last, reward)[ends], np.bincount(last)[ends]
    return Episodes(returns, lengths, terminated[ends], truncated[ends])


def _last_steps(links: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, the index of the row that ends its episode."""
    last: NDArray[np.int64] = np.arange(len(links)) + links
    # Each pass doubles how far along its episode every row points.
    while not np.array_equal(further := last[last], last):
        last = further
    return last


def plot_episodes(episodes: Episodes, title: str, path: Path) -> None:
    with needs("--plot", "matplotlib"):
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    top, bottom = figure.subplots(2, sharex=True)
    ended = episodes.terminated | episodes.truncated
    numbers, window = np.flatnonzero(ended), int(ended.sum()) // 20
    for axes, name, values in [
        (top, "return", episodes.returns),
        (bottom, "length", episodes.lengths),
    ]:
        axes.plot(numbers, values[ended], ".", alpha=0.5, label="finished", rasterized=True)
        axes.plot(np.flatnonzero(~ended), values[~ended], "x", color="grey", label="unfinished")
        if window > 1:
            sums = np.cumsum(np.append(0, values[ended]))
            means = (sums[window:] - sums[:-window]) / window
            axes.plot(numbers[window - 1 :], means, label=f"mean of the last {window}")
        axes.set_ylabel(name)
        axes.grid(alpha=0.3)
    bottom.set_xlabel("episode")
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(handles=list(top.lines), loc="outside lower center", ncols=3, frameon=False)
    with replace_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")
