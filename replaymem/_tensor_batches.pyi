# For type checkers alone: the batches once they hold tensors. At run time they keep their classes.
# mypy: disable-error-code="assignment"

from typing import Any

from torch import Tensor

from .batches import Chunks, Sequences, Steps, Transitions

class TensorTransitions(Transitions):
    obs: Tensor | Any
    action: Tensor | Any
    reward: Tensor
    next_obs: Tensor | Any
    terminated: Tensor
    truncated: Tensor
    discount: Tensor
    weight: Tensor
    ids: Tensor
    steps: Tensor

class TensorSteps(Steps):
    obs: Tensor | Any
    action: Tensor | Any
    reward: Tensor | Any
    next_obs: Tensor | Any
    terminated: Tensor | Any
    truncated: Tensor | Any
    ids: Tensor
    first: Tensor
    mask: Tensor
    weight: Tensor

class TensorSequences(Sequences):
    obs: Tensor | Any
    action: Tensor | Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    mask: Tensor
    weight: Tensor
    ids: Tensor

class TensorChunks(Chunks):
    obs: Tensor | Any
    action: Tensor | Any
    reward: Tensor | Any
    next_obs: Tensor | Any
    terminated: Tensor | Any
    truncated: Tensor | Any
    ids: Tensor
    weight: Tensor
