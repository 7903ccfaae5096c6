"""Connections to Redis that fail within a time-out, with an error that names the server."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .._util.coerce import to_real
from .._util.optional import needs


def library() -> Any:
    with needs("Sharing statistics", "redis"):
        import redis
        import redis.backoff
        import redis.retry
    return redis


def patience(timeout: float) -> dict[str, Any]:
    """A client's options. Its own retries would multiply the time-out."""
    if to_real("timeout", timeout, most=1e6) == 0:
        raise ValueError("timeout must be more than 0")
    redis = library()
    return {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 0),
    }


def address_of(client: Any) -> str:
    """Where a client connects, without its password."""
    if isinstance(client, library().RedisCluster):
        return ", ".join(node.name for node in client.get_nodes()) or "a cluster with no node"
    options = getattr(getattr(client, "connection_pool", None), "connection_kwargs", {})
    return str(options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}")


@contextlib.contextmanager
def reaching(client: Any) -> Iterator[None]:
    try:
        yield
    except (library().RedisError, library().exceptions.RedisClusterException) as error:
        raise ConnectionError(f"could not use Redis at {address_of(client)}: {error}") from error
