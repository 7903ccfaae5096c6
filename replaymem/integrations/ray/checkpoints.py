"""A sharded checkpoint: a folder with a file for each shard, and a manifest that names them."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._os.atomic import replace_atomically
from ..._os.locks import locked

_FORMAT, _VERSION = "replaymem.sharded", 1
_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 64 << 20
_SHARD = re.compile(r"shard-[0-9]+-[0-9a-f]{16}\.npz")


def write(folder: Path, shards: int, save: Callable[[list[Path]], dict[str, Any]]) -> None:
    """`save` writes the files and gives the rest of the manifest, whose arrival commits them."""
    folder.mkdir(exist_ok=True)
    generation = secrets.token_hex(8)
    files = [f"shard-{number}-{generation}.npz" for number in range(shards)]
    manifest = {"format": _FORMAT, "version": _VERSION, "files": files}
    with locked(folder):  # or one save could remove the files that another's manifest names
        manifest |= save([folder / name for name in files])
        if not all((folder / name).is_file() for name in files):
            raise OSError(f"{folder} must be on a file system that every node shares")
        with replace_atomically(folder / _MANIFEST) as file:
            file.write(json.dumps(manifest).encode())
        for path in folder.iterdir():
            if _SHARD.fullmatch(path.name) and path.name not in files:
                path.unlink()


def read_manifest(folder: Path) -> dict[str, Any]:
    with (folder / _MANIFEST).open("rb") as file:
        text = file.read(_MAX_MANIFEST_BYTES)
    try:
        manifest: dict[str, Any] = json.loads(text)
        if (manifest["format"], manifest["version"]) != (_FORMAT, _VERSION):
            raise ValueError("it is of another format, or from a newer release")
        if not (manifest["files"] and all(map(_SHARD.fullmatch, manifest["files"]))):
            raise ValueError("it names no shards")
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{folder} is damaged, or not a sharded checkpoint: {error}") from error
    return manifest
