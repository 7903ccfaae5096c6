"""Shares a whole number out."""

from __future__ import annotations

from collections.abc import Sequence


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """By the largest remainder, and of equal ones the first. Some weight must be above 0."""
    whole = sum(weights)
    counts = [total * weight // whole for weight in weights]
    ranked = sorted(range(len(weights)), key=lambda index: -(total * weights[index] % whole))
    for index in ranked[: total - sum(counts)]:
        counts[index] += 1
    return counts
