"""A self-play store, and small helpers for a training loop."""

from .callbacks import ReturnTracker
from .logs import TensorBoardLogger, TqdmStream
from .storage import Storage

__all__ = ["ReturnTracker", "Storage", "TensorBoardLogger", "TqdmStream"]
