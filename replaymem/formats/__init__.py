"""Readers and writers of files. They deal in arrays, and know no buffer."""

__all__: list[str] = []
