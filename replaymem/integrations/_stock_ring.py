"""What the buffers for Stable-Baselines3 and CleanRL share: the stock buffer's layout and draws."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._options.description import refuse_text
from .._options.spaces import fields_of, narrowed, stack_axes
from .._util.coerce import to_count
from .._util.nested import map_arrays
from ..batches import Transitions
from ..buffer import ReplayBuffer
from ..fields import Field
from ..protocol import check_replay
from ._interventions import intervention, intervention_at, may_intervene, replaced

_STOCK_ARRAYS = {"observations", "next_observations", "actions", "rewards", "timeouts"}
_TENSOR_ALIGNMENT = 64


class StockRing:
    """A stock buffer has `buffer_size` positions, each with a step of every environment."""

    to_torch: Any
    handle_timeout_termination: bool

    def _lay_out(
        self,
        buffer_size: int,
        spaces: tuple[Any, Any],
        n_envs: int,
        store: DTypeLike | None,
        frame_stack: Any,
        stack_axis: Any,
        **options: Any,
    ) -> None:
        obs, action = narrowed(_obs_fields(spaces[0]), store), _action_field(spaces[1])
        self.observation_space, self.action_space = spaces
        self.obs_shape = map_arrays(lambda field: field.shape, obs)
        self.action_dim, self.n_envs = action.shape[0], to_count("n_envs", n_envs, 1)
        self.buffer_size = max(to_count("buffer_size", buffer_size, 1) // n_envs, 1)
        self._first_id = 0
        self._buffer = ReplayBuffer(
            self.buffer_size * n_envs,
            obs,
            action,
            num_envs=n_envs,
            frame_stack=frame_stack,
            stack_axis=stack_axes(obs, frame_stack) if stack_axis is None else stack_axis,
            **options,
        )
        refuse_text("this buffer", self._buffer.fields["extras"])

    @property
    def buffer(self) -> ReplayBuffer:
        """The `replaymem.ReplayBuffer` that holds the steps.

        A loaded one may take its place, or one that `for_env` built for the same spaces.
        """
        return self._buffer

    @buffer.setter
    def buffer(self, other: ReplayBuffer) -> None:
        self._adopt(other)

    def _adopt(self, other: ReplayBuffer) -> None:
        check_replay("buffer", other, "paused", "capacity", "num_envs", "add_vector")
        refuse_text("this buffer", other.fields["extras"])
        for name, fits, needed in [
            ("capacity", other.capacity // self.n_envs == self.buffer_size, self._buffer.capacity),
            ("num_envs", other.num_envs >= self.n_envs, self.n_envs),
            ("fields", self._can_use(other.fields), self._buffer.fields),
        ]:
            if not fits:
                came = getattr(other, name)
                raise ValueError(f"that buffer has {name}={came}, and this one needs {needed}")
        self._buffer, self._first_id = other, 0
        self._shapes = map_arrays(lambda field: field.shape, other.fields)

    def _can_use(self, fields: dict[str, Any]) -> bool:
        """Each is as the stock buffer would lay it out or as its space has it, however stored."""

        def widened(nested: Any) -> Any:
            return map_arrays(lambda field: Field(field.shape, field.dtype), nested)

        obs, action = self.observation_space, self.action_space
        return (
            widened(fields["extras"]) == widened(self._buffer.fields["extras"])
            and widened(fields["obs"]) in (_obs_fields(obs), fields_of("obs", obs))
            and widened(fields["action"]) in (_action_field(action), fields_of("", action))
        )

    @functools.cached_property
    def _shapes(self) -> Any:
        """Those that `buffer` holds, which for a number may lack the stock buffer's axis."""
        return map_arrays(lambda field: field.shape, self._buffer.fields)

    @property
    def full(self) -> bool:
        """Whether the next step will overwrite the oldest."""
        return len(self._buffer) == self._buffer.capacity

    @property
    def pos(self) -> int:
        """The index that the stock buffer would write its next step to."""
        if not self.full:
            return self.size() % self.buffer_size
        return (self._head() - self._first_id) // self.n_envs % self.buffer_size

    def __getattr__(self, name: str) -> Any:
        hint = ": read its rows through .buffer" if name in _STOCK_ARRAYS else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def size(self) -> int:
        """How many steps of the vector environment it holds."""
        return min(-(-len(self._buffer) // self.n_envs), self.buffer_size)

    def _head(self) -> int:
        return int(self._buffer.stats()["added"])

    def reset(self) -> None:
        """Drop every row."""
        self._buffer.clear()
        self._first_id = self._head()

    def _add(self, step: tuple[Any, ...], timed_out: NDArray[Any], extras: Any = None) -> None:
        obs, next_obs, action, reward, done = step
        self._buffer.add_vector(
            self._by_env(obs, self._shapes["obs"]),
            self._by_env(action, self._shapes["action"], flattened=True),
            self._by_env(reward, ()),
            self._by_env(next_obs, self._shapes["obs"]),
            np.logical_and(self._by_env(done, ()), np.logical_not(timed_out)),
            timed_out,
            None if self._buffer.num_envs == self.n_envs else range(self.n_envs),
            extras,
        )

    def _executed(
        self, actions: Any, infos: Any, convert: Callable[[Any], Any] = np.asarray
    ) -> Any:
        """With each action that a person gave in place of the policy's."""
        if isinstance(infos, Mapping):
            rows = range(self.n_envs if may_intervene(infos) else 0)
            found = [intervention_at(infos, row) for row in rows]
        else:
            listed = infos if isinstance(infos, list | tuple) else []
            found = [intervention(info) if isinstance(info, Mapping) else None for info in listed]
        for row, action in enumerate(found):
            if action is not None:
                actions = replaced(np.reshape(actions, (self.n_envs, -1)), row, np.ravel(action))
                actions[row] = convert(actions[row : row + 1])[0]
        return actions

    def _timed_out(self, infos: Any) -> NDArray[Any]:
        if not self.handle_timeout_termination:
            return np.zeros(self.n_envs, bool)
        self._check_listed(infos, "with Gymnasium's, pass handle_timeout_termination=False")
        return np.array([info.get("TimeLimit.truncated", False) for info in infos])

    def _check_listed(self, infos: Any, advice: str) -> None:
        if infos is None or isinstance(infos, Mapping) or len(infos) != self.n_envs:
            raise ValueError(
                f"infos must list a dict for each of the {self.n_envs} environments, got "
                f"{reprlib.repr(infos)}; {advice}"
            )

    def _by_env(self, value: Any, shape: Any, flattened: bool = False) -> Any:
        """Add or flatten axes as the stock buffer does, but never reshape one image to another."""
        if isinstance(shape, dict):
            return {key: self._by_env(part, shape.get(key, ())) for key, part in value.items()}
        array, wanted = np.asarray(value), (self.n_envs, *shape)
        fits = flattened or len(shape) <= 1 or array.shape == shape
        return array.reshape(wanted) if fits and array.size == np.prod(wanted) else array

    def _draw_ids(self, batch_size: int) -> NDArray[Any]:
        """From NumPy's global stream, as the stock buffer draws. Writes must be paused."""
        rows = len(self._buffer)
        if not rows:
            raise ValueError("cannot sample from an empty buffer")
        if rows % self.n_envs:  # steps were added through `buffer`, and form no whole vectors
            return self._head() - 1 - np.random.randint(0, rows, batch_size)
        return self._ids_at(np.random.randint(0, self.size(), size=batch_size))

    def _ids_at(self, positions: NDArray[Any]) -> NDArray[Any]:
        envs = np.random.randint(0, self.n_envs, size=len(positions))
        steps_back = (self.pos - 1 - positions) % self.buffer_size + 1
        # A first vector that is not whole begins with the newest rows.
        back = (steps_back * self.n_envs - envs - 1) % max(len(self._buffer), 1)
        return np.asarray(self._head() - 1 - back)

    def _stock_arrays(self, batch: Transitions) -> dict[str, Any]:
        def shaped(obs: Any) -> Any:
            return map_arrays(lambda a, shape: a.reshape(len(a), *shape), obs, self.obs_shape)

        actions = batch.action.reshape(len(batch), self.action_dim)
        return {
            "observations": shaped(batch.obs),
            "actions": actions.astype(_stock_dtype(actions.dtype), copy=False),
            "next_observations": shaped(batch.next_obs),
            "dones": batch.terminated[:, None].astype(np.float32),
            "rewards": batch.reward[:, None],
        }

    def _tensors(self, nested: Any) -> Any:
        def tensor(array: NDArray[Any]) -> Any:
            # BLAS may round differently on memory that is less aligned than PyTorch's own.
            return self.to_torch(array, copy=array.ctypes.data % _TENSOR_ALIGNMENT != 0)

        return map_arrays(tensor, nested)


def _obs_fields(space: Any) -> Any:
    fields = fields_of("observation_space", space)
    if not isinstance(fields, dict):
        return _flat("observation_space", space, fields)
    return {
        key: _flat(f"observation_space[{key!r}]", space[key], field)
        for key, field in fields.items()
    }


def _flat(name: str, space: Any, field: Any) -> Field:
    from gymnasium import spaces

    if not isinstance(field, Field):
        raise TypeError(f"{name} is a {type(space).__name__}, which Stable-Baselines3 cannot use")
    return Field((1,), field.dtype) if isinstance(space, spaces.Discrete) else field


def _action_field(space: Any) -> Field:
    field = _flat("action_space", space, fields_of("action_space", space))
    return Field((int(np.prod(field.shape)),), _stock_dtype(field.dtype))


def _stock_dtype(action_dtype: Any) -> Any:
    return np.float32 if action_dtype == np.float64 else action_dtype
