"""Priorities on a device: a wide sum tree, which a whole batch descends together.

It is float32, since not every device has more. Parents are summed anew from their children, and
each level is drawn with a number of its own, so rounding neither drifts nor adds up.
"""

from __future__ import annotations

from typing import Any

import torch

from .stream import Stream

LARGEST_MASS = 1e28  # a thousand million of them still sum to a float32
_CHILDREN = 32
_FLOAT32 = torch.finfo(torch.float32)


class Tree:
    def __init__(self, leaves: int, alpha: float, device: Any) -> None:
        self.alpha, self.levels = alpha, []
        self.most = min(LARGEST_MASS ** (1 / max(alpha, 0.5)), _FLOAT32.max)  # of a priority
        self.priorities = torch.zeros(leaves, dtype=torch.float32, device=device)
        self.largest = torch.ones((), dtype=torch.float32, device=device)
        while leaves > 1:
            leaves = -(-leaves // _CHILDREN)
            self.levels.append(self.priorities.new_zeros(leaves * _CHILDREN))

    def tensors(self) -> list[Any]:
        return [self.priorities, self.largest, *self.levels]

    def refuses(self, priorities: Any) -> Any:
        return ~((priorities >= 0) & (priorities <= self.most))

    def set(self, leaves: Any, priorities: Any) -> Any:
        """A leaf that is named twice must get one priority. Returns the last sums that it read."""
        self.largest.copy_(torch.maximum(self.largest, priorities.amax()))
        self.priorities.index_put_((leaves,), priorities)
        sums = self._masses(priorities)
        for level in self.levels[:-1]:
            level.index_put_((leaves,), sums)
            leaves = leaves // _CHILDREN
            sums = level.view(-1, _CHILDREN)[leaves].sum(1)
        self.levels[-1].index_put_((leaves,), sums)
        return sums

    def sum_all(self) -> None:
        """After `priorities` has been written to."""
        sums = self._masses(self.priorities)
        for level in self.levels:
            level[: len(sums)] = sums
            sums = level.view(-1, _CHILDREN).sum(1)

    def _masses(self, priorities: Any) -> Any:
        return torch.where(priorities > 0, (priorities**self.alpha).clamp(min=_FLOAT32.tiny), 0)

    def draw(self, stream: Stream, count: int) -> Any:
        """Leaves, in proportion to their masses. If none has any, all are the first."""
        fractions = stream.fractions(len(self.levels) * count).view(len(self.levels), count, 1)
        children = torch.arange(_CHILDREN, device=fractions.device)
        nodes = children.new_zeros(count)
        for number, level in enumerate(self.levels[::-1]):
            masses = level.view(-1, _CHILDREN)[nodes]
            sums = masses.cumsum(1)
            # By the masses themselves too, since a parallel sum need not be flat where they are 0.
            begun = (sums - masses <= fractions[number] * sums[:, -1:]) & (masses > 0)
            nodes = nodes * _CHILDREN + (children * begun).amax(1)
        return nodes
