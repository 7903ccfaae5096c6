"""What a pickled `ReplayMemory` holds: plain arrays, with no trace of the engine's layout.

It is a versioned dict, with the slot numbers and the free list, which are checked as it loads. A
subclass's attributes are kept, as in a `ReplayBuffer`'s pickle.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.api.faces import MemoryCore
from .._core.export import contents
from .._core.export import restore as restoring
from .._files.versions import MEMORY_PICKLE
from .._util.coerce import to_count, to_dtype, to_shape

_OLD_ATTRIBUTES = (
    "buffer_size", "state_shape", "state_buffer_size", "insert", "full", "stats", "state", "action",
    "reward", "terminal_mask", "state_1_idx", "state_2_idx", "state_free_slots",
)  # fmt: skip


def capture(memory: MemoryCore) -> dict[str, Any]:
    engine = memory._engine
    with engine.paused():
        size = memory.size()
        high_water, freed = contents.freed_slots(engine, 0)
        counters = engine.counters()
        return {
            "version": MEMORY_PICKLE.version,
            "buffer_size": engine.layout.capacity,
            "state_buffer_size": engine.layout.eager,
            "steps_added": counters["head"],
            "oldest_step": contents.oldest_step(engine),
            "known_from": counters["known_from"],
            "relabelled": counters["relabelled"],
            "stats": copy.copy(memory.stats),
            "random_state": engine.random_state,
            "state": contents.frames(engine, 0, engine.layout.obs_columns[0].shape)[
                :high_water
            ].copy(),
            "freed_slots": freed,
            "slots": contents.state_slots(engine, 0)[:size].copy(),
            "continues": contents.bits(engine)[:size] >> contents.ROW_LINK_SHIFT != 0,
            "action": contents.column(engine, 0)[:size].copy(),
            "reward": contents.rewards(engine)[:size].copy(),
            "terminal_mask": contents.masks(engine)[:size].copy(),
        }


def take_from_old_module(attributes: dict[str, Any], seed: Any) -> dict[str, Any]:
    """Remove what the replaced module's own pickle holds, and return it as `capture` would."""
    old = {name: attributes.pop(name, None) for name in _OLD_ATTRIBUTES}
    try:
        size = old["buffer_size"] if old["full"] else old["insert"]
        masks = old["terminal_mask"][:size, 0]
        words = seed.generate_state(4, np.uint64).tolist()
        return {
            "version": 1,
            "buffer_size": old["buffer_size"],
            "state_buffer_size": len(old["state"]),
            "steps_added": old["insert"] + (size if old["full"] else 0),
            "stats": old["stats"],
            "random_state": {"entropy": seed.entropy, "spawn_key": [], "forks": 0, "words": words},
            "state": old["state"],
            "freed_slots": list(old["state_free_slots"]),
            "slots": np.stack([old["state_1_idx"], old["state_2_idx"]], axis=1)[:size],
            "continues": masks != 0,
            "action": old["action"][:size],
            "reward": old["reward"][:size, 0],
            "terminal_mask": masks,
        }
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"the pickled ReplayMemory is damaged: {error}") from error


def restore(memory: MemoryCore, state: Any) -> None:
    """Give `memory` the captured contents, or raise and leave it as it was."""
    version = state.get("version") if isinstance(state, dict) else None
    MEMORY_PICKLE.check("this pickled ReplayMemory", version)
    try:
        memory._adopt(_rebuild(state))
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"the pickled ReplayMemory is damaged: {error}") from error


def _rebuild(state: dict[str, Any]) -> MemoryCore:
    states, actions = state["state"], state["action"]
    memory = MemoryCore()
    memory._allocate(
        to_count("buffer_size", state["buffer_size"]),
        to_shape("the state shape", states.shape[1:]),
        to_count("action_dim", actions.shape[1]),
        to_dtype("the state dtype", states.dtype),
        to_count("state_buffer_size", state["state_buffer_size"]),
        np.random.SeedSequence(0),
    )
    memory.stats = state["stats"]
    engine = memory._engine
    head = to_count("steps_added", state["steps_added"])
    size = min(head, engine.layout.capacity)
    restoring.restore_ids(engine, head - size, head)
    restoring.restore_random_state(engine, state["random_state"])
    known_from = state["known_from"] if state["version"] > 1 else head
    kept = {"known_from": known_from, "relabelled": state.get("relabelled", 0)}
    restoring.restore_counters(engine, engine.counters() | kept)

    continues = np.array(state["continues"], bool)
    freed = np.array(state["freed_slots"], np.int64)
    slots = contents.state_slots(engine, 0, writable=True)[:size]
    for name, view, values in [
        ("slots", slots, state["slots"]),
        ("continues", contents.bits(engine)[:size], continues * (1 << contents.ROW_LINK_SHIFT)),
        ("action", contents.column(engine, 0)[:size], actions),
        ("reward", contents.rewards(engine)[:size], state["reward"]),
        ("terminal_mask", contents.masks(engine)[:size], state["terminal_mask"]),
    ]:
        if values.shape != view.shape:
            raise ValueError(f"{name} has shape {values.shape}, expected {view.shape}")
        view[...] = values
    if size and continues[(head - 1) % engine.layout.capacity]:
        raise ValueError("the newest episode has no end")
    _check_slots(slots, continues, freed, len(states))
    restoring.restore_slots(engine, "frames_0", len(states), freed.tolist())
    contents.frames(engine, 0, states.shape[1:])[: len(states)] = states
    restoring.index_rows(engine, oldest_step=state["oldest_step"] if state["version"] > 1 else 0)
    return memory


def _check_slots(
    slots: NDArray[np.int32], continues: NDArray[np.bool_], freed: NDArray[np.int64], count: int
) -> None:
    """The engine indexes by these numbers unchecked, so they must be exactly right."""
    first, second = slots.T
    if (second != np.roll(first, -1))[continues].any():
        raise ValueError("consecutive rows do not share a state")
    every_slot = np.sort(np.concatenate([first, second[~continues], freed]))
    if len(every_slot) != count or not np.array_equal(every_slot, np.arange(count)):
        raise ValueError("not every slot is either free or used, once")
