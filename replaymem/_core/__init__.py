"""Compiled code: the engine in the subpackages, and loops over plain arrays beside them."""
