"""`ReplayBuffer`: the general face of the engine."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _backing, _blueprint, _checkpoint, _layout, _spaces, _travel
from ._core.batches import Transitions
from ._core.coerce import to_seed
from ._core.engine import Engine
from ._core.sampling import BufferCore
from ._core.schema import Schema
from ._core.storage import Storage
from ._limits import warn_if_larger_than_ram
from ._pickling import CONTENTS, PickledByContents, set_attributes
from .fields import Field
from .formats.atomic import replace_atomically
from .formats.checkpoint import CheckpointReader
from .formats.identify import open_file

_Self = TypeVar("_Self", bound="ReplayBuffer")
Fields = Field | Mapping[str, Any] | tuple[Any, ...]

_RELABEL_BYTES = 32 << 20
_RELABEL_ROWS = 4096  # modest, since a model is usually run on each chunk


class ReplayBuffer(PickledByContents, BufferCore):
    """A ring of transitions that stores every state once, and returns each exactly as added.

    All its options combine, and any thread may call any method.

    Parameters
    ----------
    capacity : int
        How many transitions it holds, over all environments.
    obs, action : Field, or a dict or tuple of them, nested
    extras : dict of Field, optional
        Further values of each step.
    num_envs : int
        How many environments add steps, each to an episode of its own.
    frame_stack : int, or a dict of them by key
        How many frames an observation stacks. `obs` is the stacked shape; frames are stored once.
    stack_axis : 0 or -1, or a dict of them by key
    alpha : float, optional
        Sample in proportion to priority to this power. None samples uniformly.
    compress : bool
        Compress each frame of `obs`, without loss. It needs the lz4 package.
    shared : bool
        Let other processes use this very buffer: see `handle`. Linux only.
    directory : path, optional
        Keep it in a memory-mapped file there, which may be larger than RAM and outlives the
        process: see `open`. It can be shared too. Linux only.
    seed : int, optional
        Seeds the buffer's own random stream.

    Examples
    --------
    >>> buffer = ReplayBuffer(1000, obs=Field((2,), "float32"), action=Field((), "int64"))
    >>> buffer.add([0, 0], 1, 1.0, [1, 1], terminated=False)
    >>> buffer.add([1, 1], 0, 2.0, [2, 2], terminated=False, truncated=True)
    >>> batch = buffer.get([0], n_step=3, gamma=0.5)
    >>> batch.reward.tolist(), batch.discount.tolist(), batch.next_obs.tolist()
    ([2.0], [0.25], [[2.0, 2.0]])
    """

    def __init__(
        self,
        capacity: int,
        obs: Fields,
        action: Fields,
        *,
        extras: Mapping[str, Fields] | None = None,
        num_envs: int = 1,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        alpha: float | None = None,
        compress: bool = False,
        shared: bool = False,
        directory: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        blueprint = _blueprint.draw_up(
            capacity, obs, action, extras, num_envs, frame_stack, stack_axis, alpha, compress
        )
        with _backing.create(blueprint, to_seed(seed), shared, directory) as storage:
            if directory is None:
                warn_if_larger_than_ram(storage.engine, storage.engine.capacity)
        self._hold(storage)

    def _hold(self: _Self, storage: Storage) -> _Self:
        self._attach(storage)
        return self

    @classmethod
    def for_env(
        cls: type[_Self], env: Any, capacity: int, *, store: DTypeLike | None = None, **options: Any
    ) -> _Self:
        """A buffer for a Gymnasium environment, single or vector.

        The fields come from its spaces. So do `num_envs`, and `frame_stack` if it stacks frames.

        Parameters
        ----------
        store : dtype, optional
            Keep float observations as this narrower float, such as ``"float16"``.
        **options
            Any argument of `ReplayBuffer`. It overrides what the environment says.
        """
        found = _spaces.fields_of_env(env)
        obs = _spaces.narrowed(options.pop("obs", found["obs"]), store)
        action = options.pop("action", found["action"])
        options.setdefault("num_envs", getattr(env, "num_envs", 1))
        if "frame_stack" not in options:
            options["frame_stack"] = _spaces.stack_depths(obs, env)
        options.setdefault("stack_axis", _spaces.stack_axes(obs, options["frame_stack"]))
        return cls(capacity, obs, action, **options)

    @classmethod
    def _of_memory(cls, engine: Engine) -> ReplayBuffer:
        columns = {"obs": engine.keys[0], "action": engine.columns[0]}
        layout = {
            name: _layout.describe(name, Field(column.shape, column.dtype))
            for name, column in columns.items()
        }
        layout["extras"] = _layout.describe("extras", {})
        schemas = [Schema(name, column) for name, column in columns.items()]
        buffer = cls.__new__(cls)
        buffer._attach(Storage(engine, schemas[0], schemas[1], Schema("extras", {}), layout))
        return buffer

    @property
    def capacity(self) -> int:
        return self._storage.engine.capacity

    @property
    def num_envs(self) -> int:
        return max(self._storage.engine.lanes, 1)

    @property
    def alpha(self) -> float | None:
        return self._storage.engine.alpha

    @property
    def fields(self) -> dict[str, Any]:
        """The fields that it was built with, under the keys obs, action and extras."""
        return {name: _layout.unpack(part)[0] for name, part in self._storage.layout.items()}

    @property
    def nbytes(self) -> int:
        """The memory that the live transitions take. More is reserved, but not touched."""
        return self._storage.engine.nbytes

    @property
    def shared(self) -> bool:
        return self._storage.engine.file is not None

    def _is_stray(self) -> bool:
        return not self.closed and _travel.is_stray(self._storage.engine)

    def seed(self, seed: int | None) -> None:
        """Restart this process's random stream, as if the buffer had been built with `seed`."""
        self._storage.engine.start_stream(to_seed(seed))

    def ids(self) -> NDArray[np.int64]:
        """The ids of the live transitions, oldest first. Ids count from 0 and are never reused."""
        counters = self._storage.engine.counters()
        return np.arange(counters["tail"], counters["head"], dtype=np.int64)

    def stats(self) -> dict[str, Any]:
        """Counts of what it holds and has done, ready for `json.dumps`."""
        counters = self._storage.engine.counters()
        stats: dict[str, Any] = {
            "size": counters["head"] - counters["tail"],
            "capacity": self.capacity,
            "added": counters["head"],
            "evicted": counters["tail"],
            "nbytes": self.nbytes,
            "silent_resets": counters["silent_resets"],
            "stale_updates": counters["stale_updates"],
        }
        if self.alpha is not None:
            stats["max_priority"] = counters["max_priority"]
        return stats

    def relabel(self, fn: Callable[[Transitions], ArrayLike]) -> None:
        """Replace every live reward with ``fn(batch)``, called on chunks of one-step rows.

        The new rewards take effect together at the end, so nothing changes if `fn` fails.
        """
        engine = self._storage.engine
        counters = engine.counters()
        first, stop = counters["tail"], counters["head"]
        chunk = self._rows_a_chunk()
        rewards = np.zeros(stop - first, np.float32)
        for start in range(first, stop, chunk):
            with engine.paused():  # so that no row goes between choosing and reading it
                ids = np.arange(max(start, engine.counters()["tail"]), min(start + chunk, stop))
                batch = self.get(ids)
            if len(ids):
                rewards[ids - first] = self._check_rewards(fn(batch), len(ids))
        self._set_rewards(first, rewards)

    def _rows_a_chunk(self) -> int:
        engine = self._storage.engine
        row_bytes = engine.bytes_for(1, [2 * key.depth for key in engine.keys])
        return min(max(_RELABEL_BYTES // row_bytes, 1), _RELABEL_ROWS)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint. Whatever happens, `path` holds either the old file or the new.

        Other threads go on sampling meanwhile, and their changes wait.
        """
        storage = self._storage
        if self.shared and storage.engine.file.path == Path(path).resolve():
            raise ValueError(f"{path} is the file that the buffer lives in")
        with replace_atomically(path) as file:
            _checkpoint.write(storage, file)

    @classmethod
    def load(
        cls: type[_Self],
        path: str | os.PathLike[str],
        shared: bool = False,
        directory: str | os.PathLike[str] | None = None,
    ) -> _Self:
        """Read a checkpoint. The buffer draws the very samples that the saved one would have.

        Episodes that were open are closed, since their environments did not survive.

        Raises
        ------
        ValueError
            If the file is damaged, or from a newer release.
        """
        with open_file(path, "a checkpoint") as file:
            return cls.__new__(cls)._hold(_read(file, os.fspath(path), shared, directory))

    @classmethod
    def open(cls: type[_Self], directory: str | os.PathLike[str], *, force: bool = False) -> _Self:
        """Resume the buffer in a directory, or join the processes that have it open.

        Every add that returned is there, even if its process was killed. If the machine itself
        went down, rows may be torn, and it is refused unless `force` is true.
        """
        return cls.__new__(cls)._hold(_backing.reopen(directory, force))

    def handle(self) -> str:
        """A string with which another process on this machine can `attach` to a shared buffer."""
        return _backing.handle_of(self._storage)

    @classmethod
    def attach(cls: type[_Self], handle: str) -> _Self:
        """Join a shared buffer, with a random stream of one's own."""
        return cls.__new__(cls)._hold(_backing.attach(handle))

    def _capture(self) -> bytes:
        file = io.BytesIO()
        _checkpoint.write(self._storage, file)
        return file.getvalue()

    def _restore(self, contents: Any) -> None:
        self._attach(_read(io.BytesIO(contents), "the pickled buffer", False, None))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        storage, route = self._storage, _travel.route_from(sys._getframe().f_back)
        if self.shared and route.is_sent:  # it goes as itself, since adds to a copy would be lost
            directly = route is _travel.Route.SENT_DIRECTLY
            descriptor = _backing.sendable_descriptor(storage) if directly else None
            arguments = type(self), self.handle(), descriptor
            return _receive, arguments, self._attributes(), None, None, set_attributes
        note = _travel.depart(storage.engine, route)
        if self.shared and route is _travel.Route.CLOUDPICKLE:
            note["handle"] = self.handle()
        return self._reduced({_travel.NOTE: note})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        note = state.pop(_travel.NOTE, {})
        if "handle" in note and _travel.is_for_a_worker(note):
            with contextlib.suppress(OSError):  # then a copy is restored, and known for one
                self._hold(_backing.attach(note["handle"]))
                del state[CONTENTS]
                set_attributes(self, state)
                return
        super().__setstate__(state)
        if note:
            _travel.arrive(self._storage.engine, note)

    def close(self) -> None:
        """Give the memory back. Batches stay valid; any other use raises `ValueError`.

        The last to close a directory syncs it, and gets an `OSError` if that fails.
        """
        _backing.directory.depart_after(super().close)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.closed:
            return f"<{type(self).__name__}: closed>"
        fields = self.fields
        return (
            f"<{type(self).__name__}: {len(self):,} of {self.capacity:,} transitions, "
            f"obs={fields['obs']}, action={fields['action']}, "
            f"num_envs={self.num_envs}, alpha={self.alpha}>"
        )


def _read(file: BinaryIO, name: str, shared: bool, directory: _backing.Folder | None) -> Storage:
    _backing.check_place(shared, directory)
    # The checksum is compared first, and only then does a directory get its buffer.
    with contextlib.ExitStack() as created, CheckpointReader(file, name) as reader:
        _checkpoint.check_sizes(reader)
        blueprint, seed = _blueprint.from_manifest(reader.manifest)
        # So that processes which attach do not draw what those of the saved run drew.
        path = (*seed.spawn_key, reader.manifest["counters"]["head"])
        seed = np.random.SeedSequence(seed.entropy, spawn_key=path)
        storage = created.enter_context(_backing.create(blueprint, seed, shared, directory))
        _checkpoint.fill(storage, reader)
    return storage


def _receive(kind: type[ReplayBuffer], handle: str, descriptor: Any) -> ReplayBuffer:
    return kind.__new__(kind)._hold(_backing.unwrap(handle, descriptor))


ReplayBuffer.__module__ = "replaymem"  # so that pickles name the public path
