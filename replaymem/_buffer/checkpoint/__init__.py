"""Checkpoints: an engine's live rows as the members of an archive."""

from .reading import check_sizes, count_rows, read
from .saving import save, save_in_background
from .writing import write

__all__ = ["check_sizes", "count_rows", "read", "save", "save_in_background", "write"]
