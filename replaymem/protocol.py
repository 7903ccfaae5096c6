"""What every buffer answers, and so all that mixtures, views, hindsight and loaders ask."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _finals
from ._util.batching import batch_sizes, end_to_end, in_shape
from ._util.coerce import to_batch_shape, to_count, to_flag, to_id_list, to_real
from ._util.nested import leaves, map_arrays
from ._util.tensors import join, padding_of
from .batches import BatchSize, Episodes, Locations, Sequences, Steps, Transitions

Ids = NDArray[np.int64]


class BasicReplay(Protocol):
    """The members of `Replay` that any class must have to pass for one."""

    if TYPE_CHECKING:  # read-only, so that a property will do as well as an attribute

        @property
        def fields(self) -> dict[str, Any]: ...
        @property
        def alpha(self) -> float | None: ...
        @property
        def summed(self) -> tuple[str, ...]: ...
    else:
        fields: dict[str, Any]
        alpha, summed = None, ()

    @abstractmethod
    def ids(self) -> NDArray[np.int64]:
        """The ids of the live rows. They are not negative, and are never reused."""

    @abstractmethod
    def sample_ids(
        self,
        count: int,
        *,
        after: int = 0,
        across: bool = False,
        newest: int | None = None,
        beta: float = 0.4,
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Draw rows that `after` live steps follow, and give their ids and importance weights."""

    @abstractmethod
    def locate(self, ids: ArrayLike) -> Locations:
        """Say which environment and episode each row is of, and how far along it lies."""

    @abstractmethod
    def walk(
        self, ids: ArrayLike, offsets: ArrayLike, *, across: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The rows that lie `offsets` steps on, or else the nearest, and which were reached."""

    @abstractmethod
    def take(
        self, ids: ArrayLike, fields: Iterable[Any] | None = None, *, mask: ArrayLike | None = None
    ) -> Steps:
        """The steps with the given ids, as they were stored, in arrays of their own."""

    @abstractmethod
    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> int:
        """Overwrite the rewards and extras of rows, but for the id -1. Counts the live ones."""

    @abstractmethod
    def seed(self, seed: int | None) -> None:
        """Restart its random stream."""

    def __len__(self) -> int:
        return len(self.ids())

    def stats(self) -> dict[str, Any]:
        """Counts of what it holds and has done, of which one is its `size`."""
        return {"size": len(self)}

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The priorities of rows as they were set. Without `alpha`, all 1."""
        return np.ones(self.locate(ids).step.shape)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of rows. Without `alpha`, it refuses."""
        raise ValueError(f"a {type(self).__name__} has no priorities")

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """The transitions with the given ids, as `sample` would give them, with weight 1."""
        starts, gamma = to_id_list(ids), to_real("gamma", gamma, 1)
        reach = min(to_count("n_step", n_step, 1), max(len(self), 1))
        rows, valid = self.walk(starts[:, None], np.arange(reach))
        sums = [("extras", name) for name in self.summed]
        window = self.take(rows, ["reward", "terminated", *sums])
        ended_before = window.terminated.cumsum(1) > window.terminated
        steps = (valid & ~ended_before).sum(1, dtype=np.int32)
        ends, powers = (np.arange(len(starts)), steps - 1), np.cumprod([1, *[gamma] * reach])

        def total(values: NDArray[Any]) -> Any:
            terms = values * powers[:-1].reshape(-1, *[1] * (values.ndim - 2))
            exact = terms.cumsum(1)[ends]
            with np.errstate(over="ignore"):
                narrow = exact.astype(values.dtype)
            if values is not window.reward and (np.isinf(narrow) > np.isinf(exact)).any():
                raise ValueError(f"the n-step sum of an extra is too large for {values.dtype}")
            return narrow

        totals = {name: map_arrays(total, window.extras[name]) for name in self.summed}
        first = self.take(starts, ["obs", "action", "extras"])
        last = self.take(rows[ends], ["next_obs", "terminated", "truncated"])
        return Transitions(
            obs=first.obs,
            action=first.action,
            reward=total(window.reward),
            next_obs=last.next_obs,
            terminated=last.terminated,
            truncated=last.truncated,
            discount=np.where(last.terminated, 0, powers[steps]).astype(np.float32),
            weight=first.weight,
            ids=starts,
            extras=first.extras | totals,
            steps=steps,
        )

    def sample(
        self, batch_size: BatchSize, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> Transitions:
        """Draw transitions, from the rows of `sample_ids`."""
        n_step, gamma = to_count("n_step", n_step, 1), to_real("gamma", gamma, 1)
        shape = to_batch_shape("batch_size", batch_size)
        with pause(self):
            ids, weight = sample_each_batch(self, shape, beta=beta)
            batch = self.get(ids, n_step, gamma)
        batch.weight = weight
        return in_shape(batch, shape)

    def sample_windows(
        self,
        batch_size: BatchSize,
        length: int,
        *,
        before: int = 0,
        across: bool = False,
        pad: bool = False,
        finals: bool = False,
        fields: Iterable[Any] | None = None,
        beta: float = 0.4,
    ) -> Steps:
        """Draw rows, and copy the `length` steps that start at each, and `before` earlier ones."""
        shape, length = to_batch_shape("batch_size", batch_size), to_count("length", length, 1)
        before, pad = to_count("before", before), to_flag("pad", pad)
        if to_flag("finals", finals):
            form = _finals.Form(length, before, to_flag("across", across), pad, beta)
            with pause(self):
                return _finals.draw(self, hooks(self), shape, form, fields)
        offsets, after = np.arange(-before, length), 0 if pad else length - 1
        with pause(self):
            ids, weight = sample_each_batch(self, shape, after=after, across=across, beta=beta)
            rows, valid = self.walk(ids[:, None], offsets, across=across)
            steps = self.take(rows, fields, mask=valid)
        steps.weight = weight
        return in_shape(steps, shape)

    def sample_sequences(
        self, batch_size: BatchSize, length: int, pad: bool = False, beta: float = 0.4
    ) -> Sequences:
        """Draw runs of `length` consecutive steps, none of which crosses an episode's end."""
        shape = to_batch_shape("batch_size", batch_size)
        steps = end_to_end(self.sample_windows(batch_size, length, pad=bool(pad), beta=beta), shape)
        padding, starts = ~steps.mask, steps.ids[:, 0].copy()
        columns = steps.action, steps.reward, steps.terminated, steps.truncated
        for array in leaves((steps.next_obs, columns, steps.extras)):
            array[padding] = padding_of(array)
        obs = map_arrays(lambda a, b: np.concatenate([a[:, :1], b], 1), steps.obs, steps.next_obs)
        runs = Sequences(obs, *columns, steps.mask, steps.weight, starts, steps.extras)
        return in_shape(runs, shape)


def sample_each_batch(
    buffer: BasicReplay, shape: tuple[int, ...], **options: Any
) -> tuple[Ids, Any]:
    """The ids and weights of the batches, end to end."""
    if len(shape) == 1:
        return buffer.sample_ids(shape[0], **options)
    drawn = [buffer.sample_ids(size, **options) for size in batch_sizes(shape)]
    ids, weights = zip(*drawn, strict=True)
    return join("ids", ids), join("weight", weights)


class Hooks:
    """What a subclass can answer beyond `Replay`. Ask through `hooks`.

    These defaults are the answers of a buffer that has none of its own.
    """

    __slots__ = ()

    def _rehearse(self, ids: Ids, **values: Any) -> None:
        """Refuse what `update` or `update_priorities` would, so that several change or none."""

    def _sample_goals(self, batch_size: BatchSize, **options: Any) -> Any:
        """What `hindsight` starts from, if it has a faster way to draw that. Otherwise None.

        Several batches come end to end.
        """

    def _list_episodes(self) -> Episodes | None:
        """What `episodes` gives, in any order, if it has a faster way to find that."""

    def _draws_by_priority(self) -> bool:
        """Whether `sample_ids` is known to follow the priorities, and no rule of its own."""
        return False

    def _weights_of(self, ids: Ids) -> NDArray[np.float64] | None:
        """What multiplies these rows' chances besides their priorities, if it knows."""
        return np.ones(len(ids)) if self._draws_by_priority() else None

    def _sample_among(
        self,
        shape: tuple[int, ...],
        listed: Ids,
        excludes: bool,
        weights: NDArray[np.float64] | None,
        after: int,
        beta: float,
    ) -> tuple[Ids, NDArray[np.float32]] | None:
        """A view's `sample_ids`, if it has a fast way to draw that and finds the rows."""

    def _are_live(self, ids: Ids) -> NDArray[np.bool_] | None:
        """Which rows are not evicted, if it can tell without listing them all."""

    def _generator(self) -> np.random.Generator | None:
        """One that follows from its random stream."""

    def _made_of(self) -> tuple[Any, ...]:
        """The buffers whose rows it gives, if it has none of its own."""
        return ()

    def _has_learnt_rewards(self) -> bool:
        """Whether it knows that rewards have been overwritten."""
        return False

    def _takes_copies(self) -> bool:
        """Whether it has `_add_copies`."""
        return False

    def _jpeg_leaves(self) -> dict[str, Any]:
        """Its JPEG fields' descriptions by name, if `take` and `_add_copies` know `AsStored`."""
        return {}

    def _add_copies(
        self, steps: Steps, priority: Any, previous: int, rehearses: bool = False
    ) -> int:
        """Add steps that belong to no environment, and return the id of the last.

        Those that are `first` start episodes. `previous` is what the copy's last call returned, or
        -1. A rehearsal refuses what the real call would, and changes nothing.
        """
        raise NotImplementedError

    def _pause_order(self) -> tuple[int, ...]:
        """Whoever pauses several buffers does so in this order, which all processes agree on."""
        return ()

    def _facts(self) -> dict[str, str] | None:
        """Lines for its summary, which take no time and no network to find. None once closed."""
        return {}

    def _device(self) -> Any:
        """Where its tensors lie, or None if it takes and gives NumPy arrays."""

    def _tensors(self, name: str, value: Any, leading: tuple[int, ...]) -> Any:
        """With a device: the argument of that name of `add_vector`, checked and on the device."""

    def _lasting(self, value: Any) -> Any:
        """With a device: a copy there, which any mode and any graph may write to."""

    def _wait_to_draw(self, deadline: float) -> float | None:
        """Sleep once if a rate limit holds draws back, and otherwise return None.

        `deadline` is 0 the first time, and then what the last call returned.
        """

    def _uncount(self, ids: Ids) -> None:
        """Take a draw that failed after all off the rate limit's count."""

    def _is_stray(self) -> bool:
        """Whether it is a private copy of a buffer that is still in use."""
        return False

    def _count_writes(self, make_tally: Callable[[], NDArray[Any]]) -> NDArray[Any] | None:
        """The array in which it counts its writes from now on, if a copy would miss them."""

    def _mass(self, after: int, across: bool, newest: int | None) -> float:
        """For a shard: that of all the rows that `sample_ids` would draw among."""
        return 0.0

    def _swap_stream(self, stream: Any) -> Any:
        """For a shard: go on from this seed or state, and return the old state as plain data."""


_NO_HOOKS = Hooks()
_MEMBERS = ["fields", *(name for name in vars(BasicReplay) if not name.startswith("_")), "__len__"]


def hooks(buffer: object) -> Hooks:
    return buffer if isinstance(buffer, Hooks) else _NO_HOOKS


def check_replay(name: str, buffer: object, *besides: str) -> None:
    """It need not be a subclass. `besides` names any further members that it must have."""
    members = besides if isinstance(buffer, Hooks) else (*_MEMBERS, *besides)
    if lacking := [member for member in members if not hasattr(buffer, member)]:
        raise TypeError(
            f"{name} must be a ReplayBuffer or another Replay, got {type(buffer).__name__}, "
            f"which has no {lacking[0]}"
        )


def pause(buffer: object) -> contextlib.AbstractContextManager[None]:
    """Holds its writers back, if it can."""
    return getattr(buffer, "paused", contextlib.nullcontext)()


def parts_of(buffer: object) -> list[Any]:
    """The buffers that hold the rows of a mixture or a view, or else the buffer itself."""
    return [part for each in hooks(buffer)._made_of() for part in parts_of(each)] or [buffer]


def are_live(buffer: BasicReplay, ids: Ids) -> NDArray[np.bool_]:
    """Either answer may come for an id that was never issued."""
    live = hooks(buffer)._are_live(ids)
    return np.isin(ids, buffer.ids()) if live is None else live


def generator_of(buffer: object) -> np.random.Generator:
    return hooks(buffer)._generator() or np.random.default_rng()


def importance_weights(masses: NDArray[np.float64], beta: float) -> NDArray[np.float32]:
    """Those of rows drawn in proportion to `masses`, over the largest along the last axis."""
    weights: NDArray[np.float64] = (masses.min(-1, initial=np.inf, keepdims=True) / masses) ** beta
    return weights.astype(np.float32)
