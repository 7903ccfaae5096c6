"""Starts Ray where it can reach nothing but loopback.

Left to itself, Ray binds to the outward address and contacts cloud metadata services.
`python -m benchmarks.ray_sandbox ARGUMENTS` runs Python in a network namespace of its own.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MARK = "REPLAYMEM_RAY_SANDBOX"
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1
_REQUEST = struct.Struct("16sH22x")


def _unshare() -> list[str]:
    return ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]


def is_available() -> bool:
    if not (sys.platform == "linux" and shutil.which("unshare")):
        return False
    return subprocess.run([*_unshare(), "true"], capture_output=True).returncode == 0


def command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.ray_sandbox", *arguments]


def _flags(interface: str, request: int = _GET_FLAGS, flags: int = 0) -> int:
    import fcntl

    with socket.socket() as handle:
        reply = fcntl.ioctl(handle, request, _REQUEST.pack(interface.encode(), flags))
    return _REQUEST.unpack(reply)[1]


def is_inside() -> bool:
    if _MARK not in os.environ:
        return False
    return [name for _, name in socket.if_nameindex() if _flags(name) & _UP] == ["lo"]


@contextlib.contextmanager
def local_ray() -> Iterator[Any]:
    if not is_inside():
        raise RuntimeError("start Ray only under `python -m benchmarks.ray_sandbox`")
    import ray

    ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        object_store_memory=1 << 30,
        _node_ip_address="127.0.0.1",
        log_to_driver=False,
    )
    try:
        yield ray
    finally:
        ray.shutdown()


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--entered"]:
        _flags("lo", _SET_FLAGS, _flags("lo") | _UP)
        os.execv(sys.executable, [sys.executable, *arguments[1:]])
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for the paths of Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        settings |= {"HOME": home, "RAY_TMPDIR": home, _MARK: "1"}
        entered = [*_unshare(), *command("--entered", *arguments)]
        return subprocess.call(entered, env=os.environ | settings)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
