"""A replay buffer for Stable-Baselines3."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._util.coerce import to_count, to_real
from ..._util.optional import needs
from ...batches import Transitions
from ...buffer import ReplayBuffer as _Buffer
from ...protocol import BasicReplay, check_replay, pause
from .._stock_ring import StockRing
from .preloading import copy_episodes

with needs("This buffer", "stable-baselines3"):
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.utils import get_device
    from stable_baselines3.her import HerReplayBuffer

    from .actions import needs_scaling, refuse_unscaled, scaled
    from .saving import save_atomically

_USUAL_GAMMA = 0.99
_WITHOUT_PRIORITIES = "stable_baselines3.", "sb3_contrib.", "sbx."
_CALLERS = 9  # how far up the stack the model is looked for

# Each buffer's model, once it is found. It is kept here, so that no pickle or copy takes it along.
_models: weakref.WeakKeyDictionary[Any, Callable[[], Any]] = weakref.WeakKeyDictionary()


class _Samples(type_aliases.ReplayBufferSamples):
    """The stock tuple, with the attributes `ids`, `weights` and `extras` besides."""


class _DictSamples(type_aliases.DictReplayBufferSamples):
    """The same, for dict observations."""


class ReplayBuffer(StockRing, buffers.ReplayBuffer):
    """Pass this as ``replay_buffer_class=`` to DQN, SAC or TD3.

    It draws the same batches as the stock buffer. `optimize_memory_usage` changes nothing, since
    each state is stored once anyway. The keyword-only options go in ``replay_buffer_kwargs``.

    As in the stock buffer, spaces cannot be tuples or nested dicts, and Gymnasium's dict of `infos`
    needs ``handle_timeout_termination=False``. `buffer` holds actions as the model stores them. If
    yours go beyond ±1, or 32 or more all keep to a narrower action space, the model refuses to
    learn from them. An algorithm that sets no priorities draws evenly from a buffer that has them.

    Parameters
    ----------
    n_steps : int, optional
        Sum up to this many rewards. The default is the model's, or 1 without a model.
    gamma : float, optional
        The discount within those sums. The default is the model's, or 0.99 without a model.
        Either option is refused if it contradicts the model.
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
        uses those, and the algorithms of Stable-Baselines3 and sb3-contrib are refused. With
        `extras` or `alpha`, a batch also has `extras`, `ids` and `weights`.
    """

    beta = 0.4

    # Defaults too for a buffer that was pickled without them.
    _taken_gamma: float | None = None  # while `gamma` is this, nobody has chosen another
    _taken_steps: int | None = 1  # the same, for `n_steps`
    _last_reset: Any = None
    _by_priority = False
    _scaled_until = 0  # the rows before this id have actions that a model can use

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
        n_steps: int | None = None,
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
        self.n_steps = 1 if n_steps is None else to_count("n_steps", n_steps, 1)
        self._taken_steps = 1 if n_steps is None else None
        self.gamma = _USUAL_GAMMA if gamma is None else to_real("gamma", gamma, 1)
        self._taken_gamma = _USUAL_GAMMA if gamma is None else None
        both = observation_space, action_space
        options = {"compress": compress, "extras": extras, "alpha": alpha}
        self._lay_out(buffer_size, both, n_envs, store, frame_stack, stack_axis, **options)
        if alpha is not None:
            self._by_priority = True
            self._follow_numpys_seed()
        model = _calling_model()
        if model is None or model.replay_buffer is not None:
            return
        _models[self] = weakref.ref(model)
        self._take_settings(model)
        if model.num_timesteps:  # it is being loaded, perhaps only to predict
            return
        self._refuse_contradictions(model)
        if self._by_priority and _ignores_priorities(model):
            raise ValueError(
                f"alpha would do nothing, since {type(model).__name__} sets no priorities: use "
                "PrioritizedDQN, or a subclass of your own that sets them"
            )

    def _follow_numpys_seed(self) -> None:
        """The model has seeded NumPy's global stream, and knows nothing of the buffer's."""
        self._buffer.seed(int(np.random.randint(1 << 62, dtype=np.int64)))

    def _follow_model(self, added: Any = None) -> Any:
        """Its model, which passes on neither settings nor resets. For an add, only if it adds.

        A model adds its `_last_original_obs`. It is looked for only if that is not what is `added`.
        """
        model: Any = _models[self]() if self in _models else None
        is_known = model is not None and model.replay_buffer is self
        if not is_known or not (added is None or added is model._last_original_obs):
            model = _calling_model()
            if model is None or model.replay_buffer is not self:
                return None
            _models[self] = weakref.ref(model)
        self._take_settings(model)
        self._refuse_contradictions(model)
        self._check_new_actions()
        return model

    def _take_settings(self, model: Any) -> None:
        if self.gamma == self._taken_gamma:
            self.gamma = self._taken_gamma = float(model.gamma)
        if self.n_steps == self._taken_steps:
            steps = model.replay_buffer_kwargs.get("n_steps") or model.n_steps
            self.n_steps = self._taken_steps = to_count("n_steps", steps, 1)

    def _refuse_contradictions(self, model: Any) -> None:
        for name, differs in [
            ("n_steps", model.n_steps not in (1, self.n_steps)),
            ("gamma", self.n_steps > 1 and self.gamma != model.gamma),
        ]:
            if differs:
                raise ValueError(
                    f"the buffer has {name}={getattr(self, name)}, and the model {name}="
                    f"{getattr(model, name)}: leave it out of replay_buffer_kwargs, or set "
                    f"model.replay_buffer.{name}"
                )
        if self.n_steps > 1 and isinstance(self, HerReplayBuffer):
            raise ValueError(
                f"hindsight draws single steps, and the model has n_steps={self.n_steps}"
            )

    def _check_new_actions(self) -> None:
        """Those of the rows that came through `buffer`, and not from the model or `preload`."""
        if (head := self._head()) > self._scaled_until and needs_scaling(self.action_space):
            with self._buffer.paused():
                ids = np.arange(max(self._scaled_until, self._buffer.stats()["evicted"]), head)
                refuse_unscaled(self._buffer.take(ids, ["action"]).action, self.action_space)
        self._scaled_until = head

    def _adopt(self, other: _Buffer) -> None:
        if self._by_priority and getattr(other, "alpha", 0) is None:
            raise ValueError(f"that buffer has alpha=None, and this one {self._buffer.alpha}")
        super()._adopt(other)
        self._last_reset, self._scaled_until = None, 0

    def preload(self, source: BasicReplay, *, actions: Literal["env", "scaled"] = "env") -> None:
        """Add every step of another buffer, such as a dataset of demonstrations.

        Episodes and flags are kept, and of the extras and observed keys those that this buffer
        has. Images are transposed if the model transposes them.

        The steps join the first environment's, whose open episode ends there.

        Parameters
        ----------
        source : replaymem.Replay
        actions : "env" or "scaled"
            What the source holds. An environment's continuous actions are scaled to ±1, as SAC
            and TD3 store them.

        Raises
        ------
        ValueError
            If the steps do not fit its fields or its capacity. The buffer is unchanged.
        """
        if actions not in ("env", "scaled"):
            raise ValueError(f"actions must be 'env' or 'scaled', got {actions!r}")
        check_replay("source", source)
        with pause(source):  # it refuses this read if its steps form no episodes
            source.get(source.ids()[:1], self.n_steps)
        is_checked = self._scaled_until == self._head() or not len(self._buffer)
        copy_episodes(source, self._buffer, self._scaled if actions == "env" else np.asarray)
        if is_checked:
            self._scaled_until = self._head()

    def _scaled(self, actions: NDArray[Any]) -> NDArray[Any]:
        return scaled(actions, self.action_space)

    @property
    def dones(self) -> _Dones:
        """Stands in for the stock buffer's array of that name."""
        return _Dones(self)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step of every environment, in the order of the stock buffer's arguments."""
        timed_out, model = self._timed_out(infos), self._follow_model(obs)
        extras = self._extras_of(infos)
        # The model makes this array anew whenever it resets its environments, and only then.
        if model is not None and model._last_episode_starts is not self._last_reset:
            self._end_episodes()
            self._last_reset = model._last_episode_starts
        action = self._executed(action, infos, np.asarray if model is None else self._scaled)
        self._add((obs, next_obs, action, reward, done), timed_out, extras)
        if model is not None:
            self._scaled_until += self.n_envs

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
        model = self._follow_model()
        with self._buffer.paused():
            # Priorities that came in a loaded buffer would bias a loss that has no weights.
            if not self._by_priority or _ignores_priorities(model):
                return self._samples_of(self._draw_ids(batch_size), env)
            ids, weight = self._buffer.sample_ids(batch_size, beta=self.beta)
            return self._samples_of(ids, env, weight)

    def _get_samples(self, batch_inds: NDArray[Any], env: Any = None) -> Any:
        self._follow_model()
        with self._buffer.paused():
            return self._samples_of(self._ids_at(batch_inds), env)

    def _samples_of(self, ids: NDArray[Any], env: Any, weight: Any = None) -> Any:
        """Writes must be paused."""
        batch, discounts = self._buffer.get(ids, self.n_steps), None
        batch.weight = batch.weight if weight is None else weight
        if self.n_steps == 1:
            rewards = self._normalize_reward(batch.reward[:, None], env)
        else:
            offsets = np.arange(self.n_steps)
            rows, _ = self._buffer.walk(ids[:, None], offsets)
            inside = offsets < batch.steps[:, None]  # a terminal step may end a sum in mid-episode
            rewards = self._buffer.take(rows, ["reward"]).reward
            rewards, discounts = self._sum(rewards, inside, env)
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


save_atomically(ReplayBuffer)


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


def _ignores_priorities(model: Any) -> bool:
    return type(model).__module__.startswith(_WITHOUT_PRIORITIES)


def _calling_model() -> Any:
    frame = sys._getframe(1)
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
