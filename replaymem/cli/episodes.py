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
    has_start: NDArray[np.bool_]
    """False where its first steps were evicted."""

    @property
    def are_whole(self) -> NDArray[np.bool_]:
        return (self.terminated | self.truncated) & self.has_start


def find_episodes(
    reward: NDArray[np.float32],
    links: NDArray[Any],
    terminated: NDArray[np.bool_],
    truncated: NDArray[np.bool_],
    first_steps: NDArray[np.int64] | None,
) -> Episodes:
    """`first_steps` numbers each episode's oldest row, in the order of those rows."""
    last, ends = _last_steps(links), np.flatnonzero(links == 0)
    returns, lengths = np.bincount(last, reward)[ends], np.bincount(last)[ends]
    has_start = np.ones(len(links), bool)
    if first_steps is not None:
        is_oldest = np.ones(len(links), bool)
        is_oldest[(np.arange(len(links)) + links)[links > 0]] = False
        has_start[last[is_oldest]] = first_steps == 0
    return Episodes(returns, lengths, terminated[ends], truncated[ends], has_start[ends])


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
    ended = episodes.are_whole
    numbers, window = np.flatnonzero(ended), int(ended.sum()) // 20
    for axes, name, values in [
        (top, "return", episodes.returns),
        (bottom, "length", episodes.lengths),
    ]:
        axes.plot(numbers, values[ended], ".", alpha=0.5, label="whole", rasterized=True)
        axes.plot(np.flatnonzero(~ended), values[~ended], "x", color="grey", label="partial")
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
