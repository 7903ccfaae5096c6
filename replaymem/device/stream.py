"""Random numbers from a counter on the device.

A `torch.Generator` can be neither compiled nor captured without the caller's help. These are the
same on every device, compiled or not.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

# SplitMix64's multipliers, as signed numbers.
_ROUNDS = ((-0x61C8864680B583EB, 32), (-0x40A7B892E31B1A47, 29), (-0x6B2FB644ECCEEE15, 32))
_FRACTION_BITS = 24  # a float32's


class Stream:
    def __init__(self, device: Any) -> None:
        self.state = torch.zeros(2, dtype=torch.int64, device=device)  # a key and a count
        self.forks = 0

    def start(self, seed: np.random.SeedSequence) -> None:
        self.state.copy_(torch.from_numpy((seed.generate_state(2, np.uint64) >> 2).view(np.int64)))

    def branch_off(self) -> None:
        """In a forked child, which must draw unlike its parent and its siblings."""
        self.start(np.random.SeedSequence(self.state.tolist(), spawn_key=[self.forks]))

    def integers(self, count: int) -> Any:
        """From 0 to 2**63."""
        device = self.state.device
        mixed = (self.state[1] + torch.arange(count, device=device)) ^ self.state[0]
        self.state += torch.arange(2, device=device) * count
        for multiplier, shift in _ROUNDS:
            mixed = mixed * multiplier
            mixed = mixed ^ (mixed >> shift)  # the shift repeats the sign, which so cancels
        return mixed

    def fractions(self, count: int) -> Any:
        """From 0 to just below 1."""
        return (self.integers(count) >> (63 - _FRACTION_BITS)).float() / 2**_FRACTION_BITS
