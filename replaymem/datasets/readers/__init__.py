"""Readers of other projects' files. They deal in arrays, and know no buffer."""
