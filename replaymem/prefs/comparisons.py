"""Labelled pairs from the other forms that people's judgements come in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.coerce import to_real, to_reals
from .names import number_values

_MOST_CLIPS = 10_000  # which make 50 million pairs


def pairs_from_ranking(order: ArrayLike) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """``(pairs, labels)`` for every two clips of a ranking, which lists the best first.

    Examples
    --------
    >>> [part.tolist() for part in pairs_from_ranking([7, 3, 5])]
    [[[7, 3], [7, 5], [3, 5]], [1.0, 1.0, 1.0]]
    """
    if np.ndim(order) != 1:
        raise ValueError(f"order must list clips, best first, and has shape {np.shape(order)}")
    clips, places = number_values("order", order, np.size(order))
    if len(clips) < len(places):
        raise ValueError(f"order lists {clips.tolist()[np.bincount(places).argmax()]!r} twice")
    pairs = clips[places][_every_pair(len(places))]
    return pairs, np.ones(len(pairs))


def pairs_from_ratings(
    ratings: ArrayLike | Mapping[Any, float], margin: float = 0
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """``(pairs, labels)`` for every two rated clips. The higher wins, by more than `margin`.

    Nearer ratings tie, and a clip whose rating is NaN is left out. The pairs hold places in
    `ratings`, or its keys if it is a dict.

    Examples
    --------
    >>> [part.tolist() for part in pairs_from_ratings([2, 5, 4], margin=1)]
    [[[0, 1], [0, 2], [1, 2]], [0.0, 0.0, 0.5]]
    """
    margin = to_real("margin", margin)
    given = list(ratings.values()) if isinstance(ratings, Mapping) else ratings
    values = to_reals("ratings", given).astype(np.float64)
    if values.ndim != 1 or np.isinf(values).any():
        raise ValueError(f"ratings must be one finite number a clip, and have shape {values.shape}")
    rated = np.flatnonzero(~np.isnan(values))
    pairs = rated[_every_pair(len(rated))]
    gaps = values[pairs[:, 0]] - values[pairs[:, 1]]
    labels = np.where(abs(gaps) <= margin * (1 + 1e-9), 0.5, gaps > 0)  # 0.4 - 0.3 is above 0.1
    if isinstance(ratings, Mapping):
        clips, places = number_values("the keys of ratings", list(ratings), len(values))
        return clips[places][pairs], labels
    return pairs, labels


def _every_pair(count: int) -> NDArray[np.int64]:
    if count > _MOST_CLIPS:
        raise ValueError(f"{count:,} clips pass the limit of {_MOST_CLIPS:,}")
    return np.stack(np.triu_indices(count, 1), axis=1)


def to_soft_labels(name: str, labels: ArrayLike) -> NDArray[np.float64]:
    values = to_reals(name, labels).astype(np.float64)
    if values.ndim != 1:
        raise ValueError(f"{name} must have one entry a pair, and has shape {values.shape}")
    if len(bad := np.flatnonzero((values < 0) | (values > 1))):
        raise ValueError(f"{name} must be from 0 to 1, and row {bad[0]} holds {values[bad[0]]}")
    return values
