"""Trades shares of statistics with Redis.

Two hashes map a share's id to its count, and to its means and sums of squared deviations as
little-endian float64. The first also has the field `shape`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.moments import Moments
from .server import address_of, library, patience, reaching

# Scripts are atomic, and unlike a transaction they run alike on one server and on a cluster.
_LIST = "return {redis.call('HGETALL', KEYS[1]), redis.call('HKEYS', KEYS[2])}"

# ARGV: the shape, how many ids are wanted, those ids, and then an id,
# a count and values for each share offered.
_TRADE = """
local offers = 3 + tonumber(ARGV[2])
if offers <= #ARGV then redis.call('HSETNX', KEYS[1], 'shape', ARGV[1]) end
local reply = {redis.call('HGET', KEYS[1], 'shape') or ARGV[1]}
if reply[1] ~= ARGV[1] then return reply end
for i = offers, #ARGV, 3 do
    if tonumber(ARGV[i + 1]) > tonumber(redis.call('HGET', KEYS[1], ARGV[i]) or 0)
            or redis.call('HEXISTS', KEYS[2], ARGV[i]) == 0 then
        redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 2])
        redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
    end
end
for i = 3, offers - 1 do
    reply[#reply + 1] = {redis.call('HGET', KEYS[1], ARGV[i]), redis.call('HGET', KEYS[2], ARGV[i])}
end
return reply
"""


def trade(
    server: Any, name: str, shape: tuple[int, ...], shares: Mapping[str, Moments], timeout: float
) -> dict[str, Moments]:
    """Send the shares that are newer here, and return those that are newer there."""
    redis = library()
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if isinstance(server, str):
        with redis.Redis.from_url(server, **patience(timeout)) as client:
            return trade(client, name, shape, shares, timeout)
    if not isinstance(server, redis.Redis | redis.RedisCluster):
        raise TypeError(
            f"server must be a redis:// URL, a redis.Redis or a redis.RedisCluster, got {server!r}"
        )
    if isinstance(server, redis.RedisCluster) and name[:1] in ("", "}"):
        raise ValueError(f"on a cluster, name cannot be empty or start with '}}', got {name!r}")
    if server.get_encoder().decode_responses:
        raise ValueError("the Redis client must not have decode_responses=True: values are binary")
    try:
        with reaching(server):
            return _trade(server, name, shape, shares)
    except ValueError as error:
        raise ValueError(f"cannot sync {name!r} at {address_of(server)}: {error}") from error


def _trade(
    client: Any, name: str, shape: tuple[int, ...], shares: Mapping[str, Moments]
) -> dict[str, Moments]:
    keys = [f"replaymem:stats:1:{{{name}}}:{part}" for part in ["counts", "values"]]
    listed, present = client.eval(_LIST, 2, *keys)
    counts = dict(zip(listed[::2], listed[1::2], strict=True))
    # A server that evicts keys may have dropped either hash.
    there = {key.decode(): float(counts[key]) for key in present if key in counts}
    wanted = [key for key, n in there.items() if key not in shares or n > shares[key].count]
    offers = [
        part
        for key, share in shares.items()
        if share.count > there.get(key, 0)
        for part in (key, share.count, np.array([share.mean, share.m2], "<f8").tobytes())
    ]
    label = json.dumps(shape)
    stored, *found = client.eval(_TRADE, 2, *keys, label, len(wanted), *wanted, *offers)
    if stored.decode() != label:
        raise ValueError(f"its samples have shape {stored.decode()}, and these have {label}")
    return {
        key: Moments(shape, float(count), *np.frombuffer(values, "<f8").reshape(2, *shape))
        for key, (count, values) in zip(wanted, found, strict=True)
        if count and values is not None
    }
