"""Chooses which pairs of clips to ask about."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Draws
from .._util.coerce import to_count, to_reals
from .database import Seed

_CANDIDATES_PER_PAIR = 10


def draw_pairs(
    clips: int, count: int, *, replace: bool = False, seed: Seed = None
) -> NDArray[np.int64]:
    """`count` uniform pairs of two different clips out of `clips`, as shape (count, 2).

    No pair comes twice, in either order, unless `replace` is true.
    """
    clips, count = to_count("clips", clips, most=2**31), to_count("count", count)
    if clips < 2:
        raise ValueError(f"a pair needs at least 2 clips, got {clips}")
    draws, possible = Draws(seed), clips * (clips - 1) // 2
    if replace:
        first = draws.below(clips, count)
        return np.stack([first, (first + 1 + draws.below(clips - 1, count)) % clips], axis=1)
    if count > possible:
        raise ValueError(f"{clips:,} clips make only {possible:,} pairs, and {count:,} were asked")
    # With the clips on a circle, pair number n is a clip and the one so many places on.
    gap, first = np.divmod(draws.generator.choice(possible, count, replace=False), clips)
    pairs = np.stack([first, (first + gap + 1) % clips], axis=1)
    return np.where(draws.below(2, count)[:, None], pairs, pairs[:, ::-1])


def choose_pairs(
    returns: ArrayLike,
    count: int,
    method: str = "disagreement",
    *,
    candidates: int | None = None,
    seed: Seed = None,
) -> NDArray[np.int64]:
    """The `count` most informative of some random pairs, best first, as shape (count, 2).

    Parameters
    ----------
    returns : array_like, shape (models, clips)
        Each model's predicted return for each clip.
    method : str
        "disagreement" ranks by the spread over the models of the Bradley-Terry probability,
        "entropy" by the entropy of its mean, and "uniform" not at all.
    candidates : int, optional
        How many different pairs to rank. The default is ten times `count`.
    """
    predicted = np.atleast_2d(to_reals("returns", returns).astype(np.float64))
    if predicted.ndim != 2 or not len(predicted) or not np.isfinite(predicted).all():
        raise ValueError(f"returns must be finite, of shape (models, clips), got {predicted.shape}")
    models, clips = predicted.shape
    if method not in ("disagreement", "entropy", "uniform"):
        raise ValueError(f"method must be disagreement, entropy or uniform, got {method!r}")
    if method == "disagreement" and models < 2:
        raise ValueError("disagreement needs the returns of at least 2 models")
    count = to_count("count", count)
    if method == "uniform":
        return draw_pairs(clips, count, seed=seed)
    wanted = _CANDIDATES_PER_PAIR * count if candidates is None else candidates
    pool = min(to_count("candidates", wanted, count), clips * (clips - 1) // 2)
    pairs = draw_pairs(clips, max(pool, count), seed=seed)
    lean: Any = np.tanh((predicted[:, pairs[:, 0]] - predicted[:, pairs[:, 1]]) / 2)  # 2p - 1
    # Entropy falls as the mean probability leaves a half, so it need not be worked out.
    cost = -lean.std(axis=0) if method == "disagreement" else abs(lean.mean(axis=0))
    return pairs[np.argsort(cost, kind="stable")[:count]]
