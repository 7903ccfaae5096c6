# For type checkers alone: the batch once it holds tensors. At run time it keeps its class.
# mypy: disable-error-code="assignment"

from typing import Any

from torch import Tensor

from .batches import PrefBatch

class TensorPrefBatch(PrefBatch):
    left: Tensor | Any
    right: Tensor | Any
    label: Tensor
    left_mask: Tensor
    right_mask: Tensor
