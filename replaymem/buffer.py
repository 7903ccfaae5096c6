"""`ReplayBuffer`: the general face of the engine."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import checkpoint
from ._buffer import backing, exporting, importing, travel
from ._buffer.fitting import warn_if_larger_than_ram
from ._core.api import adding, episodes, reading, updating
from ._core.api.faces import BufferCore
from ._core.export import contents, restore
from ._core.store.engine import Engine
from ._options import description, spaces, spec
from ._util.coerce import to_flag, to_seed
from ._util.pickling import set_attributes
from .batches import BatchSize, Episodes, Steps, Transitions
from .blocks import Arrivals, Export, Mark
from .compose import epochs
from .compose.replay import Derived
from .compose.summaries import in_bytes
from .fields import Field, History, Jpeg
from .limit import RateLimit
from .protocol import BasicReplay, Hooks, Ids

_Self = TypeVar("_Self", bound="ReplayBuffer")
_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]
Fields = Field | Mapping[str, Any] | tuple[Any, ...]


class ReplayBuffer(travel.Traveller, BufferCore, Derived, Hooks):
    """A ring of transitions that stores every state once, and returns each exactly as added.

    All its options combine, and any thread may call any method.

    Tensors may be on any device: a call waits for it, and widens bfloat16 and float8. The sum of a
    `summed` extra has its field's dtype, and a draw that would overflow it is refused. Reads that
    need episodes are refused once an environment has added 100 steps, and over 90% of the live
    steps that could have gone on with an episode did not.

    It warns if, once full, it would not fit in the RAM, its container's limit or ``ulimit -v``.
    Under such a limit, an add that truly has no room is refused whole.

    Parameters
    ----------
    capacity : int
        How many transitions it holds, over all environments.
    obs, action : Field, or a dict or tuple of them, nested
    extras : dict of Field, optional
        Further values of each step.
    num_envs : int
        How many environments add steps, each to an episode of its own.
    frame_stack : int or History, or a dict of them by key
        How many frames an observation stacks. `obs` is the stacked shape; frames are stored once.
    stack_axis : 0 or -1, or a dict of them by key
    alpha : float, optional
        Sample in proportion to priority to this power. None samples uniformly.
    summed : list of str, optional
        Names of float extras that n-step windows discount and sum, as they do the reward.
    limit : RateLimit, optional
        Make adds and draws wait for each other, to keep a replay ratio.
    compress : bool
        Compress the frames of `obs` without loss, most as their difference from the one before.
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
        frame_stack: int | History | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        alpha: float | None = None,
        summed: Iterable[str] | None = None,
        limit: RateLimit | None = None,
        compress: bool = False,
        shared: bool = False,
        directory: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        fields = obs, action, extras
        options = spec.draw_up(
            capacity, *fields, num_envs, frame_stack, stack_axis, alpha, compress, summed, limit
        )
        with backing.create(options, to_seed(seed), shared, directory) as engine:
            if directory is None:
                warn_if_larger_than_ram(engine.layout, engine.layout.capacity)
        self._attach(engine)

    def _hold(self: _Self, engine: Engine) -> _Self:
        self._attach(engine)
        return self

    @classmethod
    def for_env(
        cls: type[_Self],
        env: Any,
        capacity: int,
        *,
        store: DTypeLike | Jpeg | None = None,
        **options: Any,
    ) -> _Self:
        """A buffer for a Gymnasium environment, single or vector.

        The fields come from its spaces. So do `num_envs`, and `frame_stack` if it stacks frames.

        Parameters
        ----------
        store : dtype or Jpeg, optional
            Keep float observations as this narrower float, such as ``"float16"``. A `Jpeg` is for
            the images: the uint8 fields with two sides of 16 or more.
        **options
            Any argument of `ReplayBuffer`. It overrides what the environment says.
        """
        found = spaces.fields_of_env(env)
        obs = spaces.narrowed(options.pop("obs", found["obs"]), store)
        action = options.pop("action", found["action"])
        options.setdefault("num_envs", getattr(env, "num_envs", 1))
        if "frame_stack" not in options:
            options["frame_stack"] = spaces.stack_depths(obs, env)
        options.setdefault("stack_axis", spaces.stack_axes(obs, options["frame_stack"]))
        return cls(capacity, obs, action, **options)

    @classmethod
    def _of_memory(cls, engine: Engine) -> ReplayBuffer:
        columns = {"obs": engine.layout.obs_columns[0], "action": engine.layout.row_columns[0]}
        fields = {name: Field(column.shape, column.dtype) for name, column in columns.items()}
        engine.description = {
            name: description.describe(name, part)
            for name, part in [*fields.items(), ("extras", {})]
        }
        return cls.__new__(cls)._hold(engine)

    @property
    def capacity(self) -> int:
        """How many transitions it holds when full."""
        return self._engine.layout.capacity

    @property
    def num_envs(self) -> int:
        """How many environments add steps to it."""
        return max(self._engine.layout.env_count, 1)

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if it samples uniformly."""
        return self._engine.alpha

    @property
    def summed(self) -> tuple[str, ...]:
        """The names of the extras that n-step windows sum."""
        return self._engine.layout.summed

    @property
    def limit(self) -> RateLimit | None:
        """Its rate limit, if it has one."""
        options = self._engine.limit
        return None if options is None else RateLimit(**options)

    @property
    def fields(self) -> dict[str, Any]:
        """The fields that it was built with, under the keys obs, action and extras."""
        described = self._engine.description
        return {name: description.fields_of(part) for name, part in described.items()}

    @property
    def nbytes(self) -> int:
        """The memory that the live transitions take. More is reserved, but not touched."""
        engine = self._engine
        return engine.layout.bytes_in_use(*engine.usage())

    @property
    def shared(self) -> bool:
        """Whether other processes can use it: it lies in shared memory or in a directory."""
        return self._engine.file is not None

    def seed(self, seed: int | None) -> None:
        """Restart this process's random stream, as if the buffer had been built with `seed`."""
        self._engine.start_stream(to_seed(seed))

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For a ``with`` block in which several reads agree with one another.

        The changes and pauses of other threads and processes wait until it ends, and their
        sampling goes on. A change by the thread that entered the block raises `RuntimeError`.

        Under a rate limit, draw before any other read. The pause then begins once that draw has
        its turn, and the block's later draws do not wait.
        """
        return self._engine.paused()

    def __bool__(self) -> bool:
        """Unlike `len`, this is no read that a pause must keep true."""
        return not self._engine.is_empty

    def ids(self) -> NDArray[np.int64]:
        """The ids of the live transitions, oldest first. Ids count from 0 and are never reused."""
        counters = self._engine.counters()
        return np.arange(counters["tail"], counters["head"], dtype=np.int64)

    def stats(self) -> dict[str, Any]:
        """Counts of what it holds and has done, ready for `json.dumps`."""
        counters = self._engine.counters()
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
        if self._engine.limit is not None:
            stats["drawn"] = counters["drawn"]
        return stats

    def relabel(self, fn: Callable[[Transitions], ArrayLike]) -> None:
        """Replace every live reward with ``fn(batch)``, called on chunks of one-step rows.

        The new rewards take effect together at the end, so nothing changes if `fn` fails.
        """
        epochs.relabel(self, fn)

    @overload
    def save(self, path: _Path, *, wait: Literal[True] = True, incremental: bool = ...) -> None: ...
    @overload
    def save(
        self, path: _Path, *, wait: Literal[False], incremental: bool = ...
    ) -> Future[None]: ...
    @overload
    def save(self, path: _Path, *, wait: bool, incremental: bool = ...) -> Future[None] | None: ...
    def save(
        self, path: str | os.PathLike[str], *, wait: bool = True, incremental: bool = False
    ) -> Future[None] | None:
        """Write a checkpoint of the buffer as it is now, while others go on adding and sampling.

        Whatever happens, `path` holds either the old checkpoint or the new. If another save of this
        buffer is under way, this one starts when that has ended.

        Parameters
        ----------
        wait : bool
            If false, return a `concurrent.futures.Future` as soon as the save has started. A
            failure is logged, and raised by the future's `result`. Python waits for it at exit.
        incremental : bool
            Keep the checkpoint as a folder, in which a save writes only what has changed since the
            last, and removes what was evicted. The folder is made if need be.
        """
        engine, path = self._engine, os.fspath(path)
        incremental = to_flag("incremental", incremental)
        if self.shared and engine.file.path == Path(path).resolve():
            raise ValueError(f"{path} is the file that the buffer lives in")
        engine.counters()  # it is a read, after which this thread's pause must not be lifted
        if not to_flag("wait", wait):
            return checkpoint.save_in_background(self, path, incremental)
        checkpoint.save(self, path, incremental)
        return None

    @classmethod
    def load(
        cls: type[_Self],
        path: str | os.PathLike[str],
        shared: bool = False,
        directory: str | os.PathLike[str] | None = None,
        *,
        capacity: int | None = None,
        alpha: float | None = spec.KEEP,
        num_envs: int | None = None,
        compress: bool | None = None,
        limit: RateLimit | None = spec.KEEP,
    ) -> _Self:
        """Read a checkpoint. Unless it is changed, the buffer draws what the saved one would have.

        Episodes that were open are closed, since their environments did not survive.

        Besides the buffer it needs a few MiB, the distinct texts, 1 byte a row, 1 more for each
        stacked field, and 4 bytes for each compressed frame. Dropping rows or changing `compress`
        also holds an observation for each environment. Rows that a release before 0.2.0 saved with
        an `alpha` of 0 get the priority of a new row. A limit that differs only in `slack` or
        `timeout` keeps its counts.

        Parameters
        ----------
        capacity, alpha, num_envs, compress, limit : optional
            Change these options. A smaller capacity keeps the newest rows. Rows keep their ids,
            environments and priorities. ``alpha=None`` and ``limit=None`` turn those off.

        Raises
        ------
        ValueError
            If the file is damaged, or from a newer release.
        """
        changes = spec.check_changes(
            capacity=capacity, alpha=alpha, num_envs=num_envs, compress=compress, limit=limit
        )
        hold, source = cls.__new__(cls)._hold, checkpoint.opened(path)
        buffer = importing.load(hold, source, os.fspath(path), changes, shared, directory)
        if directory is None and changes.keys() & {"capacity", "compress"}:
            warn_if_larger_than_ram(buffer._engine.layout, buffer.capacity)
        return buffer

    @classmethod
    def open(cls: type[_Self], directory: str | os.PathLike[str], *, force: bool = False) -> _Self:
        """Resume the buffer in a directory, or join the processes that have it open.

        Every add that returned is there, even if its process was killed. If the machine itself
        went down, rows may be torn, and it is refused unless `force` is true.
        """
        return cls.__new__(cls)._hold(backing.reopen(directory, force))

    def handle(self) -> str:
        """A string with which another process on this machine can `attach` to a shared buffer."""
        return backing.handle_of(self._engine)

    @classmethod
    def attach(cls: type[_Self], handle: str) -> _Self:
        """Join a shared buffer, with a random stream of one's own."""
        return cls.__new__(cls)._hold(backing.attach(handle))

    def _sample_with_finals(
        self,
        size: BatchSize,
        length: int,
        before: int,
        across: bool,
        pad: bool,
        fields: Any,
        beta: float,
    ) -> Steps:
        """For the compiled `sample_windows`, which lies below the protocol."""
        options = {"before": before, "across": across, "pad": pad, "fields": fields, "beta": beta}
        return BasicReplay.sample_windows(self, size, length, finals=True, **options)

    # What `Hooks` declares, and explains.

    def _rehearse(self, ids: Ids, **values: Any) -> None:
        if "priorities" in values:
            updating.update_priorities(self._engine, ids, values["priorities"], True)
        else:
            updating.update(self._engine, ids, values.get("reward"), values.get("extras"), True)

    def _sample_goals(self, batch_size: BatchSize, **options: Any) -> Any:
        has_own_rule = type(self).sample is BasicReplay.sample  # type: ignore[comparison-overlap]
        return None if has_own_rule else reading.sample_goals(self._engine, batch_size, **options)

    def _list_episodes(self) -> Episodes:
        return episodes.list_episodes(self._engine)

    def _draws_by_priority(self) -> bool:
        return type(self).sample_ids is BufferCore.sample_ids

    def _sample_among(self, *arguments: Any) -> Any:
        if self._draws_by_priority():
            return episodes.sample_among(self._engine, *arguments)
        return None

    def _are_live(self, ids: Ids) -> NDArray[np.bool_]:
        return ids >= self._engine.counters()["tail"]

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self._engine.draw_seed())

    def _has_learnt_rewards(self) -> bool:
        return bool(self._engine.counters()["relabelled"])

    def _takes_copies(self) -> bool:
        return True

    def _jpeg_leaves(self) -> dict[str, Any]:
        return description.jpeg_leaves(self._engine.description["obs"])

    def _add_copies(
        self, steps: Steps, priority: Any, previous: int, rehearses: bool = False
    ) -> int:
        return adding.add_copies(self._engine, steps, priority, previous, rehearses)

    def _pause_order(self) -> tuple[int, ...]:
        if (file := self._engine.file) is None:
            return 1, id(self._engine)
        status = os.fstat(file.descriptor)
        return 0, status.st_dev, status.st_ino

    def _facts(self) -> dict[str, str] | None:
        if self.closed:
            return None
        engine = self._engine
        rows, slots = engine.usage()
        place = "" if engine.file is None else f", in {engine.file.path or 'shared memory'}"
        facts = {
            "transitions": f"{rows:,} of {self.capacity:,}",
            "episodes": f"{slots['episodes']:,}",
            "memory": in_bytes(self.nbytes) + ", compressed" * engine.layout.compress + place,
            "num_envs": f"{self.num_envs:,}",
        }
        return facts if self.limit is None else facts | {"limit": repr(self.limit)}

    def _wait_to_draw(self, deadline: float) -> float | None:
        return self._engine.wait_to_draw(deadline)

    def _uncount(self, ids: Ids) -> None:
        self._engine.uncount(len(ids))

    def _is_stray(self) -> bool:
        return not self.closed and travel.is_stray(self._engine)

    def _count_writes(self, make_tally: Callable[[], NDArray[Any]]) -> Any:
        if self.closed or self.shared:
            return None
        if self._engine.tally is None:
            self._engine.count_writes_in(make_tally())
        return self._engine.tally

    def _mass(self, after: int, across: bool, newest: int | None) -> float:
        rows = self.capacity if newest is None else min(newest, self.capacity)
        return contents.drawable_mass(self._engine, after, across, rows)

    def _swap_stream(self, stream: Any) -> Any:
        old = self._engine.random_state
        if isinstance(stream, int):
            self.seed(stream)
        else:
            restore.restore_random_state(self._engine, stream)
        return old

    # And what `Exporting` does.

    def _export(
        self,
        use: Callable[[Export], _Result],
        since: Mark | None = None,
        *,
        pauses: bool = True,
        with_slots: bool = False,
        resumes: bool = True,
    ) -> _Result:
        if pauses:
            return exporting.while_paused(self._engine, use, since, with_slots, resumes)
        return exporting.beside_writers(self._engine, use)

    def _import(self, export: Export) -> None:
        importing.take_in(self._engine, export)

    # And what `Linking` does.

    def _add_arrivals(self, arrivals: Arrivals) -> int:
        return adding.receive(self._engine, arrivals)

    def _receipt(self, writer: int) -> tuple[int, int] | None:
        return adding.receipt(self._engine, writer)

    def _mark_ledger(self, name: int) -> None:
        adding.mark_ledger(self._engine, name)

    def _end_episodes_at(self, ids: dict[int, int]) -> None:
        adding.end_episodes_at(self._engine, ids)

    def _hold_from(self, writer: int, first: int) -> int:
        return adding.hold_from(self._engine, writer, first)

    def _open_ids(self) -> NDArray[Any]:
        ids: NDArray[Any] = adding.open_ids(self._engine)
        return ids

    def _capture(self) -> bytes:
        file = io.BytesIO()
        self._export(lambda export: checkpoint.write(file, export))
        return file.getvalue()

    def _restore(self, captured: Any) -> None:
        loaded = ReplayBuffer.__new__(ReplayBuffer)  # so that a damaged pickle changes nothing
        name = "the pickled buffer"
        importing.load(loaded._hold, checkpoint.Reader(io.BytesIO(captured), name), name, {})
        self._attach(loaded._engine)

    def _sent(self, directly: bool) -> tuple[Any, ...]:
        """A shared buffer goes as itself, since adds to a copy would be lost."""
        if not self.shared:
            return super()._sent(directly)
        descriptor = backing.sendable_descriptor(self._engine) if directly else None
        arguments = type(self), self.handle(), descriptor
        return _receive, arguments, self._attributes(), None, None, set_attributes

    def close(self) -> None:
        """Give the memory back. Batches stay valid; any other use raises `ValueError`.

        The last to close a directory syncs it, and gets an `OSError` if that fails.
        """
        backing.directory.depart_after(self._detach)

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


def _receive(kind: type[ReplayBuffer], handle: str, descriptor: Any) -> ReplayBuffer:
    return kind.__new__(kind)._hold(backing.unwrap(handle, descriptor))
