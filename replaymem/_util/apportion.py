"""Shares a whole number out."""

from __future__ import annotations

from collections.abc import Sequence


def apportion(
    total: int, weights: Sequence[int], owed: Sequence[float] = ()
) -> tuple[list[int], tuple[float, ...]]:
    """Each one's share rounded up or down, and the fraction that it is owed after that.

    Those owed most are rounded up, and of equal ones the first. Some weight must be above 0.
    """
    whole, owed = sum(weights), owed or [0.0] * len(weights)
    counts, remainders = map(list, zip(*(divmod(total * w, whole) for w in weights), strict=True))
    behind = [old + remainder / whole for old, remainder in zip(owed, remainders, strict=True)]
    ranked = sorted(range(len(counts)), key=lambda n: (not remainders[n], -behind[n]))
    for number in ranked[: total - sum(counts)]:
        counts[number] += 1
        behind[number] -= 1
    return counts, tuple(behind)
