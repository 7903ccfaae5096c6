"""`Storage`: positions from self-play, with their policies and returns."""

from __future__ import annotations

import copy
import logging
import os
import reprlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Draws
from .._core.returns import discounted_returns
from .._files import old_pickle
from .._os.atomic import replace_atomically
from .._util import batching
from .._util.coerce import to_count, to_finite, to_numbers, to_reals
from .._util.nested import map_arrays
from .callbacks import Callback

_log = logging.getLogger("replaymem.training")


class Examples(NamedTuple):
    """A batch from a `Storage`."""

    state: Any
    policy: NDArray[Any]
    returns: NDArray[np.float64]

    def as_dict(self) -> dict[str, Any]:
        """The fields by name. The arrays are not copied."""
        return self._asdict()

    def map(self, fn: Callable[[Any], Any]) -> Examples:
        """A batch with ``fn(array)`` in place of each array."""
        return Examples(*map_arrays(fn, self))

    @classmethod
    def concatenate(cls, batches: Iterable[Examples]) -> Examples:
        """Join batches along their first axes."""
        return cls(*batching.join_tuples(cls, batches))

    def torch(self, device: Any = "cpu") -> Any:
        """The same batch as PyTorch tensors on `device`. On the CPU they share its memory."""
        return self.map(batching.to_torch(device))

    def pin_memory(self) -> Examples:
        """The same batch as PyTorch tensors in pinned memory."""
        return self.map(batching.to_pinned())

    def jax(self, device: Any = None) -> Any:
        """A copy of the batch as JAX arrays on `device`, or on JAX's default one."""
        return self.map(batching.to_jax(device))


class Storage(Callback):
    """Keeps ``(state, probabilities, return)`` for the newest steps of finished episodes.

    Parameters
    ----------
    out_path : path
        The file that `store` and `load` use.
    exp_replay_size : int
        How many steps to keep.
    gamma : float
        The discount: -1 for a two-player game.

    Attributes
    ----------
    small_bag : deque
        The episode in play, as ``(state, reward, probabilities)``.
    big_bag : deque
        The finished episodes, each last step first.
    """

    def __init__(
        self, out_path: str | os.PathLike[str], exp_replay_size: float, gamma: float
    ) -> None:
        if not to_reals("exp_replay_size", exp_replay_size) >= 0:
            raise ValueError(f"exp_replay_size must be at least 0, got {exp_replay_size}")
        discounted_returns([], gamma)  # refuses a bad gamma now, and not after a whole game
        self.out_path, self.exp_replay_size, self.gamma = out_path, exp_replay_size, gamma
        self.small_bag: deque[Any] = deque()
        self.big_bag: deque[Any] = deque()
        self._recent_action_probs: NDArray[Any] | None = None

    def on_episode_start(self, episode: int, train_mode: bool) -> None:
        """Forget the steps of an episode that did not finish."""
        self.small_bag.clear()  # an episode that was cut short has no returns

    def on_action_planned(self, step: int, logits: Any, info: Any) -> None:
        """Note the policy of the coming step. Despite their name, `logits` are visit counts."""
        counts = to_finite("logits", logits)
        if counts.size == 0 or counts.min() < 0:
            raise ValueError(
                f"logits must be visit counts, not negative; got {reprlib.repr(logits)}"
            )
        shares = counts / counts.sum() if counts.any() else np.full(counts.shape, 1 / counts.size)
        given = np.asarray(logits).dtype
        self._recent_action_probs = shares.astype(given) if given.kind == "f" else shares

    def on_step_taken(self, step: int, transition: Any, info: Any) -> None:
        """Keep the step with its planned probabilities, until its episode ends."""
        state, reward, probs = self._create_small_package(transition)
        shape = to_finite("reward", reward).shape
        if self.small_bag and shape != (expected := np.shape(self.small_bag[-1][1])):
            raise ValueError(f"reward has shape {shape}, and the last one had {expected}")
        self.small_bag.append((_detached(state), _detached(reward), probs))
        self._trim(self.small_bag)
        if transition.is_terminal:
            returns = discounted_returns([reward for _, reward, _ in self.small_bag], self.gamma)
            values = returns.tolist() if returns.ndim == 1 else list(returns)
            for value in reversed(values):
                state, _, probs = self.small_bag.pop()
                self.big_bag.append((state, probs, value))
            self._trim(self.big_bag)

    def _create_small_package(self, transition: Any) -> tuple[Any, Any, Any]:
        """What to keep of a step. Override it to store another form of the state."""
        return transition.state, transition.reward, self._recent_action_probs

    def _trim(self, bag: deque[Any]) -> None:
        while len(bag) > self.exp_replay_size:
            bag.popleft()

    def sample(self, batch_size: int, seed: int | np.random.Generator | None = None) -> Examples:
        """Stacked ``(state, policy, returns)``, drawn uniformly with replacement.

        With no seed it follows `np.random.seed`. States that are dicts, or tuples of arrays,
        are stacked field by field.
        """
        if not self.big_bag:
            raise ValueError("cannot sample: no episode has finished")
        drawn = Draws(seed).below(len(self.big_bag), to_count("batch_size", batch_size, 1))
        states, policies, returns = zip(*[self.big_bag[n] for n in drawn.tolist()], strict=True)
        return Examples(
            _stack("the states", states),
            _stack("the policies", policies),
            np.array(returns, np.float64),
        )

    def store(self) -> None:
        """Pickle `big_bag` to `out_path`, atomically."""
        Path(self.out_path).parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(self.out_path) as file:
            old_pickle.dump(self.big_bag, file, {})

    def load(self, *, trusted: bool = False) -> None:
        """Replace `big_bag` with what was stored. A missing file is only logged."""
        path = Path(self.out_path)
        if not path.exists():
            _log.warning("there are no examples to load at %s", path)
            return
        with path.open("rb") as file, old_pickle.reading(path):
            examples = old_pickle.load(file, {}, trusted)
            if not isinstance(examples, deque | list) or not all(
                isinstance(example, tuple | list) and len(example) == 3 for example in examples
            ):
                raise ValueError("it does not hold (state, probabilities, return) examples")
        self.big_bag = deque(examples)
        self._trim(self.big_bag)

    @property
    def metrics(self) -> dict[str, Any]:
        """How many samples it holds, under the key "# samples"."""
        return {"# samples": len(self.big_bag)}


def _detached(value: Any) -> Any:
    """A copy of anything that an environment is likely to write to again."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if hasattr(value, "detach"):  # a tensor
        value = value.detach()
    mutable = isinstance(value, list | tuple | dict) or hasattr(value, "__array__")
    return copy.deepcopy(value) if mutable else value


def _stack(name: str, values: Sequence[Any]) -> Any:
    if isinstance(values[0], tuple) and not all(map(np.isscalar, values[0])):
        return tuple(_stack(name, parts) for parts in zip(*values, strict=True))
    if not isinstance(values[0], dict):
        return to_numbers(name, values)
    if any(not isinstance(value, dict) or value.keys() != values[0].keys() for value in values):
        raise ValueError(f"{name} do not all have the keys {list(values[0])}")
    return {key: _stack(f"{name}[{key!r}]", [value[key] for value in values]) for key in values[0]}
