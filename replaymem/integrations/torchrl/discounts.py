"""Makes TorchRL's losses discount an n-step sample rightly.

Some of them, such as IQL's and REDQ's, keep only ``"next"`` of a sample, and so lose the number of
steps at its root. None knows the gamma that its rewards were summed with. TorchRL has no hook for
either, so the two methods that apply a discount are wrapped. They treat other samples as before.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torchrl import objectives

from .tensordicts import GAMMA, NEXT_STEPS


def follow_samples() -> None:
    """Called once, when the package is imported."""
    estimator, loss = objectives.value.TD0Estimator, objectives.DistributionalDQNLoss
    estimate, forward = estimator.value_estimate, loss.forward

    @functools.wraps(estimate)
    def value_estimate(self: Any, tensordict: Any, *arguments: Any, **options: Any) -> Any:
        _check_gamma(self.gamma, tensordict)
        key, steps = self.tensor_keys.steps_to_next_obs, tensordict.get(NEXT_STEPS, None)
        if steps is not None and tensordict.get(key, None) is None:
            tensordict.set(key, steps)
        return estimate(self, tensordict, *arguments, **options)

    @functools.wraps(forward)
    def distributional(self: Any, input_tensordict: Any) -> Any:
        _check_gamma(self.gamma, input_tensordict)
        return forward(self, input_tensordict)

    estimator.value_estimate, loss.forward = value_estimate, distributional


def _check_gamma(own: Any, sample: Any) -> None:
    summed_with = sample.get(GAMMA, None)
    # A graph cannot branch on a value.
    if summed_with is None or torch.compiler.is_dynamo_compiling():
        return
    if summed_with.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    for gamma in summed_with.unique().tolist():
        if not math.isclose(gamma, float(own), rel_tol=1e-6):
            raise ValueError(
                f"the buffer sums rewards with gamma={gamma:.6g}, and the loss has gamma="
                f"{float(own):.6g}: give them the same"
            )
