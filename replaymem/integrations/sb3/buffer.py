"""A replay buffer for Stable-Baselines3."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._util.coerce import to_count, to_real
from ..._util.optional import needs
from ...batches import Transitions
from ...buffer import ReplayBuffer as _Buffer
from .._stock_ring import StockRing

with needs("This buffer", "stable-baselines3"):
    from gymnasium import spaces
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.utils import get_device

_USUAL_GAMMA = 0.99
_TELLING_ROWS = 32
_SCALING = (
    "SAC and TD3 expect them scaled to ±1, so pass those that you add yourself through "
    "model.policy.scale_action"
)
_CALLERS = 8  # how far up the stack the model is looked for


class _Samples(type_aliases.ReplayBufferSamples):
    """The stock tuple, with the attributes `ids`, `weights` and `extras` besides."""


class _DictSamples(type_aliases.DictReplayBufferSamples):
    """The same, for dict observations."""


class ReplayBuffer(StockRing, buffers.ReplayBuffer):
    """Pass this as ``replay_buffer_class=`` to DQN, SAC or TD3.

    It draws the same batches as the stock buffer. `optimize_memory_usage` changes nothing, since
    each state is stored once anyway. The keyword-only options go in ``replay_buffer_kwargs``.

    Parameters
    ----------
    n_steps : int
        Sum up to this many rewards.
    gamma : float, optional
        The discount within those sums. The default is the model's, or 0.99 without a model.
    frame_stack : int, or a dict of them by key
        How many frames an observation stacks, so that each is stored once.
    stack_axis : 0 or -1, or a dict of them by key, optional
        By default it is worked out from the shape.
    store : dtype, optional
        Keep float observations as this narrower float, such as ``"float16"``.
    compress : bool
        Compress each frame, without loss.
    extras : dict of Field, optional
        Keys of each step's info to keep.
    alpha : float, optional
        Draw by priority, with weights to the power of the attribute `beta`. `PrioritizedDQN`
        uses those, and stock algorithms are refused. With `extras` or `alpha`, a batch also has
        `extras`, `ids` and `weights`.
    """

    beta = 0.4

    # Defaults too for a buffer that was pickled without them.
    _taken_gamma: float | None = None  # while `gamma` is this, nobody has chosen another
    _last_reset: Any = None
    _by_priority = False
    _warned: frozenset[str] = frozenset()

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: Any = 1,
        stack_axis: Any = None,
        store: DTypeLike | None = None,
        compress: bool = False,
        extras: Mapping[str, Any] | None = None,
        alpha: float | None = None,
    ) -> None:
        # The stock __init__ is not called: it would allocate the arrays that this replaces.
        self.device = get_device(device)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = to_count("n_steps", n_steps, 1)
        self.gamma = _USUAL_GAMMA if gamma is None else to_real("gamma", gamma, 1)
        self._taken_gamma = _USUAL_GAMMA if gamma is None else None
        both = observation_space, action_space
        options = {"compress": compress, "extras": extras, "alpha": alpha}
        self._lay_out(buffer_size, both, n_envs, store, frame_stack, stack_axis, **options)
        if alpha is not None:
            self._by_priority = True
            self._follow_numpys_seed()
        algorithm = type(self._follow_model(building=True))
        if self._by_priority and algorithm.__module__.startswith("stable_baselines3."):
            raise ValueError(
                f"alpha would do nothing, since {algorithm.__name__} sets no priorities: use "
                "PrioritizedDQN, or a subclass of your own that sets them"
            )

    def _follow_numpys_seed(self) -> None:
        """The model has seeded NumPy's global stream, and knows nothing of the buffer's."""
        self._buffer.seed(int(np.random.randint(1 << 62, dtype=np.int64)))

    def _follow_model(self, building: bool = False) -> Any:
        """The model that is calling, if one is. It passes on neither its gamma nor its resets."""
        model = _calling_model()
        if model is None or model.replay_buffer is not (None if building else self):
            return None
        if self.gamma == self._taken_gamma:
            self.gamma = self._taken_gamma = float(model.gamma)
        elif self.n_steps > 1 and self.gamma != model.gamma:
            self._warn_once(
                f"the buffer discounts its {self.n_steps}-step returns by gamma={self.gamma}, and "
                f"the model has gamma={model.gamma}"
            )
        if model.n_steps not in (1, self.n_steps):
            self._warn_once(
                f"the model's n_steps={model.n_steps} is ignored, and the buffer has n_steps="
                f"{self.n_steps}; pass replay_buffer_kwargs={{'n_steps': {model.n_steps}}} instead"
            )
        return model

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warnings.warn(message, UserWarning, stacklevel=2)

    def _adopt(self, other: _Buffer) -> None:
        if self._by_priority and getattr(other, "alpha", 0) is None:
            raise ValueError(f"that buffer has alpha=None, and this one {self._buffer.alpha}")
        super()._adopt(other)
        self._last_reset = None
        if self._holds_narrow_actions():
            self._warn_once(f"the buffer's actions all lie in {self.action_space}; {_SCALING}")

    def _holds_narrow_actions(self) -> bool:
        """Whether they keep to bounds that are narrower than ±1, as scaled ones would not."""
        space = self.action_space
        if not isinstance(space, spaces.Box) or len(self._buffer) < _TELLING_ROWS:
            return False
        with self._buffer.paused():
            ids = self._buffer.ids()
            actions = self._buffer.get(ids[:: len(ids) // _TELLING_ROWS]).action.reshape(
                -1, *space.shape
            )
        is_narrow = (space.low > -1).any() or (space.high < 1).any()
        return bool(is_narrow and ((space.low <= actions) & (actions <= space.high)).all())

    @property
    def dones(self) -> _Dones:
        """Stands in for the stock buffer's array of that name."""
        return _Dones(self)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step of every environment, in the order of the stock buffer's arguments."""
        timed_out, model = self._timed_out(infos), self._follow_model()
        extras = self._extras_of(infos)
        # The model makes this array anew whenever it resets its environments, and only then.
        if model is not None and model._last_episode_starts is not self._last_reset:
            self._end_episodes()
            self._last_reset = model._last_episode_starts
        self._add((obs, next_obs, action, reward, done), timed_out, extras)

    def _extras_of(self, infos: Any) -> Any:
        if not self._shapes["extras"]:
            return None
        self._check_listed(infos, "the extras come from those")
        return _stacked("info", self._shapes["extras"], infos)

    def _end_episodes(self) -> None:
        for env in range(self.n_envs):  # any further ones are another writer's
            self._buffer.end_episode(env)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw a batch of tensors, normalized by `env` if that is a `VecNormalize`."""
        with self._buffer.paused():
            if not self._by_priority:
                return self._samples_of(self._draw_ids(batch_size), env)
            ids, weight = self._buffer.sample_ids(batch_size, beta=self.beta)
            return self._samples_of(ids, env, weight)

    def _get_samples(self, batch_inds: NDArray[Any], env: Any = None) -> Any:
        with self._buffer.paused():
            return self._samples_of(self._ids_at(batch_inds), env)

    def _samples_of(self, ids: NDArray[Any], env: Any, weight: Any = None) -> Any:
        """Writes must be paused."""
        model = self._follow_model()
        batch, discounts = self._buffer.get(ids, self.n_steps), None
        batch.weight = batch.weight if weight is None else weight
        if self.n_steps == 1:
            rewards = self._normalize_reward(batch.reward[:, None], env)
        else:
            rows, inside = self._buffer.walk(ids[:, None], np.arange(self.n_steps))
            rewards = self._buffer.take(rows, ["reward"]).reward
            rewards, discounts = self._sum(rewards, inside, env)
        is_continuous = model is not None and isinstance(self.action_space, spaces.Box)
        if is_continuous and abs(batch.action).max(initial=0) > 1.001:
            self._warn_once(f"the buffer holds actions beyond ±1; {_SCALING}")
        return self._as_samples(batch, rewards, discounts, env)

    def _as_samples(self, batch: Transitions, rewards: Any, discounts: Any, env: Any) -> Any:
        arrays = self._stock_arrays(batch) | {"rewards": rewards}
        for name in ["observations", "next_observations"]:
            arrays[name] = self._normalize_obs(arrays[name], env)
        arrays |= {} if discounts is None else {"discounts": discounts}
        is_dict = isinstance(batch.obs, dict)
        if not (self._by_priority or batch.extras):
            stock = type_aliases.DictReplayBufferSamples, type_aliases.ReplayBufferSamples
            return stock[not is_dict](**self._tensors(arrays))
        samples: Any = (_DictSamples if is_dict else _Samples)(**self._tensors(arrays))
        samples.weights, samples.extras = self._tensors((batch.weight[:, None], batch.extras))
        samples.ids = batch.ids
        return samples

    def _sum(self, rewards: NDArray[Any], inside: NDArray[np.bool_], env: Any) -> tuple[Any, Any]:
        """The returns and discounts. `VecNormalize` clips each reward, so it cannot scale sums."""
        powers = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)
        terms = self._normalize_reward(rewards, env) * powers[:-1] * inside
        return terms.sum(axis=1, keepdims=True), powers[inside.sum(axis=1, keepdims=True)]


class _Dones:
    """Takes the write with which a second `learn()` ends the last episode, and sets no flag.

    The last step should still bootstrap.
    """

    def __init__(self, owner: ReplayBuffer) -> None:
        self._owner, self._last = owner, (owner.pos - 1) % owner.buffer_size

    def __setitem__(self, position: Any, value: Any) -> None:
        if not (value is True and isinstance(position, int) and position == self._last):
            raise TypeError("dones cannot be written to")
        self._owner._end_episodes()

    def __getitem__(self, position: Any) -> Any:
        raise TypeError("dones cannot be read: read the rows through .buffer")


def _calling_model() -> Any:
    frame = sys._getframe(2)
    for _ in range(_CALLERS):
        if frame.f_back is None:
            break
        frame = frame.f_back
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(caller := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return caller
    return None


def _stacked(name: str, shapes: Any, infos: Any) -> Any:
    """The environments' values, for each of the nested keys of `shapes`."""
    if not isinstance(shapes, dict):
        return np.asarray(infos)
    for key in shapes:
        if lacking := [n for n, info in enumerate(infos) if key not in info]:
            raise ValueError(f"{name} of environment {lacking[0]} has no {key!r} for the extras")
    return {
        key: _stacked(f"{name}[{key!r}]", part, [info[key] for info in infos])
        for key, part in shapes.items()
    }
