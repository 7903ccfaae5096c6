# Sets up a fresh engine, which no other thread has seen, to hold what an earlier one held.

from libc.stdint cimport int64_t, uint32_t

from ..store cimport tree
from ..store.append cimport refresh_tree
from ..store.engine cimport Engine
from ..store.repair cimport mend_links
from ..store.ring cimport row_count
from ..store.room cimport commit_slots
from ..store.slots cimport Slots, release_slot

import numpy as np

from ..._util.coerce import to_count, to_real

LARGEST_MASS = tree.MAX_MASS


cdef int _use_slots(Engine engine, Slots* slots, high_water) except -1:
    cdef uint32_t used = to_count("the number of slots", high_water, most=slots.reserved)
    if not commit_slots(&engine.ring, slots, used):
        raise engine.region.shortage("there is no room for the buffer's states")
    slots.free.high_water = used
    return 0


def restore_ids(Engine engine not None, tail, head, known_from=0):
    """Declare the rows from `tail` up to `head` live. The caller fills them in."""
    cdef int64_t first = to_count("the first id", tail, most=1 << 62)
    cdef int64_t stop = to_count("the next id", head, first, first + engine.ring.capacity)
    engine.ring.header.tail, engine.ring.header.head = first, stop
    engine.ring.header.known_from = to_count("the first known id", known_from, most=stop)


def restore_slots(Engine engine not None, str pool not None, high_water, freed=()):
    """Declare a pool's slots used up to `high_water`, but for the `freed` ones."""
    cdef Slots* slots = _pool(engine, pool)
    _use_slots(engine, slots, high_water)
    for slot in freed:
        release_slot(slots, to_count("a free slot", slot, most=<int64_t>slots.free.high_water - 1))


def restore_links(Engine engine not None):
    """Undo any link that a killed writer had made to a row that it did not finish."""
    if not mend_links(&engine.ring):
        raise ValueError("its rows do not fit together")


def restore_counters(Engine engine not None, counters):
    """Take over the rest of what `Engine.counters` gave, and sum the masses filled in."""
    header = engine.ring.header
    header.stale_updates = to_count("stale_updates", counters["stale_updates"], most=1 << 62)
    header.silent_resets = to_count("silent_resets", counters["silent_resets"], most=1 << 62)
    header.max_priority = to_real("max_priority", counters["max_priority"])
    header.max_mass = to_real("max_mass", counters["max_mass"], LARGEST_MASS)
    header.attachments = to_count("attachments", counters.get("attachments", 0), most=1 << 62)
    header.drawn = to_count("drawn", counters.get("drawn", 0), most=1 << 62)
    header.relabelled = to_count("relabelled", counters.get("relabelled", 0), most=1)
    header.counted_from = to_count("counted_from", counters.get("counted_from", 0), 0, header.head)
    if tree.has_leaves(&engine.ring.tree):
        refresh_tree(&engine.ring)


def note_cuts(Engine engine not None):
    """Its rows that are terminated in mid-episode are a `ReplayMemory`'s written masks."""
    engine.ring.header.has_cuts = True


def note_relabelled(Engine engine not None):
    engine.ring.header.relabelled = True


def restore_random_state(Engine engine not None, state):
    """The reverse of `Engine.random_state`."""
    words = [to_count("a word of the random state", word, most=0xffffffffffffffff)
             for word in state["words"]]
    if len(words) != 4 or not any(words):
        raise ValueError("the random state must be four words that are not all zero")
    engine._seed = np.random.SeedSequence(state["entropy"], spawn_key=state["spawn_key"])
    engine._forks = to_count("the number of forks", state["forks"], most=1 << 62)
    engine.stream.words = words


def restart_limit(Engine engine not None):
    """Start a new rate limit level: the live rows count towards `min_size`, and owe no draws."""
    cdef int64_t counted = min(<int64_t>row_count(&engine.ring), engine.ring.limit.min_size)
    engine.ring.header.counted_from, engine.ring.header.drawn = engine.ring.header.head - counted, 0
