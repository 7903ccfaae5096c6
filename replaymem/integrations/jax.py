"""Importing this makes every kind of batch a JAX pytree, as calling `jax()` on a batch does."""

from .._util.pytrees import load_jax

__all__: list[str] = []

load_jax("replaymem.integrations.jax")
