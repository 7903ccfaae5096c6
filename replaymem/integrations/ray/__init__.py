"""A buffer sharded over Ray actors. It needs the `ray` extra, and a Ray that is running."""

from .sharded import ShardedBuffer

__all__ = ["ShardedBuffer"]
