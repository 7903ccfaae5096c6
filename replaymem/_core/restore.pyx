"""Sets up a fresh engine, which no other thread has seen, to hold what an earlier one held."""

from libc.stdint cimport int64_t, uint32_t

from .engine cimport Engine
from .ring cimport refresh_tree
from .room cimport commit_slots
from .slots cimport Slots, release_slot

import numpy as np

from . import priorities
from .coerce import to_count, to_real


def restore_ids(Engine engine not None, tail, head):
    """Declare the rows from `tail` up to `head` live. The caller fills them in."""
    cdef int64_t first = to_count("the first id", tail, most=1 << 62)
    cdef int64_t stop = to_count("the next id", head, first, first + engine.ring.capacity)
    engine.ring.header.tail, engine.ring.header.head = first, stop


def restore_slots(Engine engine not None, size_t key, high_water, freed=()):
    """Declare a key's slots used up to `high_water`, but for the `freed` ones."""
    cdef Slots* slots = engine.ring.keys + key
    cdef uint32_t used = to_count("the number of frames", high_water, most=slots.reserved)
    if not commit_slots(engine.ring.backing, slots, used):
        raise engine.region.shortage("there is no room for the buffer's states")
    slots.free.high_water = used
    for slot in freed:
        release_slot(slots, to_count("a free slot", slot, most=<int64_t>used - 1))


def restore_counters(Engine engine not None, counters):
    """Take over the rest of what `Engine.counters` gave, and sum the masses filled in."""
    header = engine.ring.header
    header.stale_updates = to_count("stale_updates", counters["stale_updates"], most=1 << 62)
    header.silent_resets = to_count("silent_resets", counters["silent_resets"], most=1 << 62)
    header.max_priority = to_real("max_priority", counters["max_priority"])
    header.max_mass = to_real("max_mass", counters["max_mass"], priorities.MAX_MASS)
    if engine.ring.tree.height:
        refresh_tree(&engine.ring)


def restore_random_state(Engine engine not None, state):
    """The reverse of `Engine.random_state`."""
    words = [to_count("a word of the random state", word, most=0xffffffffffffffff)
             for word in state["words"]]
    if len(words) != 4 or not any(words):
        raise ValueError("the random state must be four words that are not all zero")
    engine._seed = np.random.SeedSequence(state["entropy"], spawn_key=state["spawn_key"])
    engine._forks = to_count("the number of forks", state["forks"], most=1 << 62)
    engine.stream.words = words
