"""Checkpoints: a buffer's blocks as the members of an archive, and back."""

from .opening import opened
from .reading import Reader
from .saving import save, save_in_background
from .writing import write

__all__ = ["Reader", "opened", "save", "save_in_background", "write"]
