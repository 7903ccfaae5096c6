"""Replaces the `common_utils` module of HumbleRL's AlphaZero and World-Models."""

from __future__ import annotations

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from ..training import ReturnTracker, Storage, TensorBoardLogger, TqdmStream

__all__ = [
    "ReturnTracker",
    "Storage",
    "TensorBoardLogger",
    "TqdmStream",
    "create_directory",
    "force_cpu",
    "get_configs",
    "get_model_path_if_exists",
    "limit_gpu_memory_usage",
    "mute_tf_logs_if_needed",
    "obtain_config",
]

_PathLike = str | os.PathLike[str]
_Given = TypeVar("_Given", bound=_PathLike)
_DEFAULTS = "config.json.dist"
_log = logging.getLogger("replaymem.training")


def get_configs(
    config_path: _PathLike | None, *, default_path: _PathLike | None = None
) -> tuple[Any, Any]:
    """The JSON in `config.json.dist`, and that in `config_path`, or `{}` if it is missing.

    Without `default_path`, the first is looked for beside the calling module, and then in the
    working directory.
    """
    if default_path is None:
        caller = sys._getframe(1).f_globals.get("__file__")
        folders = [Path(caller).absolute().parent, Path.cwd()] if caller else [Path.cwd()]
        default_path = next((f / _DEFAULTS for f in folders if (f / _DEFAULTS).is_file()), None)
        if default_path is None:
            places = " or ".join(map(str, dict.fromkeys(folders)))
            raise FileNotFoundError(f"there is no {_DEFAULTS} in {places}; pass default_path=")
    default = _read_json(Path(default_path))
    return default, _read_json(Path(config_path)) if config_path and _exists(config_path) else {}


def _exists(path: _PathLike) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (to Path, an empty name is the working directory)


def _read_json(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return json.loads(data)  # from bytes, so that a BOM and UTF-16 are recognised
    except json.JSONDecodeError as error:
        raise json.JSONDecodeError(
            f"{path} is not JSON: {error.msg}", error.doc, error.pos
        ) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: the encoding is unknown; save it as UTF-8"
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None


def obtain_config(ctx: Any, use_gpu: bool = True) -> Any:
    """Prepare the GPU or hide it, and return `ctx.obj`."""
    if use_gpu:
        limit_gpu_memory_usage()
    else:
        force_cpu()
    return ctx.obj


def limit_gpu_memory_usage() -> None:
    """Make TensorFlow take GPU memory as it needs it. Call this before it first uses the GPU."""
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"


def force_cpu() -> None:
    """Hide every GPU from the frameworks that start after this call."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def mute_tf_logs_if_needed() -> None:
    """Silence TensorFlow's own logs, unless the environment sets their level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def create_directory(dirname: _PathLike) -> None:
    """Make a folder and its parents, unless it exists or its name is empty."""
    if dirname:
        Path(dirname).mkdir(parents=True, exist_ok=True)


def get_model_path_if_exists(
    path: _Given | None, default_path: _Given, model_name: str
) -> _Given | None:
    """`path`, which must exist. For None, the default if that exists, or else None."""
    if path is not None:
        if not _exists(path):
            raise ValueError(f"the weights of {model_name} are not at {path}")
        return path
    if _exists(default_path):
        return default_path
    _log.info("%s has no weights at %s, so it starts afresh", model_name, default_path)
    return None
