"""Sets up an engine that no other thread has seen, to hold what an earlier one held."""

from libc.stdint cimport UINT32_MAX, int64_t, uint32_t

from ..api.with_texts cimport hold_texts
from ..store cimport tree
from ..store.append cimport refresh_tree
from ..store.engine cimport Engine
from ..store.episodes cimport Episode, Index, Place, episode_at, episode_of
from ..store.repair cimport mend_links, rebuild_texts, reindex
from ..store.ring cimport Receipt, Ring, advance, link_of, position_of, row_at, row_count
from ..store.room cimport commit_slots
from ..store.slots cimport Slots, release_slot
from ..values.columns cimport Texts
from ..values.format cimport NewTexts
from ..values.shapes cimport Shape, set_length

import numpy as np

from ..._util.coerce import to_count, to_real
from ..store.layout import nodes_for


cdef int _use_slots(Engine engine, Slots* slots, high_water) except -1:
    cdef uint32_t used = to_count("the number of slots", high_water, most=slots.reserved)
    if not commit_slots(&engine.ring, slots, used):
        raise engine.region.shortage("there is no room for the buffer's states")
    slots.free.high_water = used
    return 0


def restore_ids(Engine engine not None, tail, head):
    """Declare the rows from `tail` up to `head` live. The caller fills them in."""
    cdef int64_t first = to_count("the first id", tail, most=1 << 62)
    cdef int64_t stop = to_count("the next id", head, first, first + engine.ring.capacity)
    engine.ring.header.tail, engine.ring.header.head = first, stop


def restore_slots(Engine engine not None, str pool not None, high_water, freed=()):
    """Declare a pool's slots used up to `high_water`, but for the `freed` ones."""
    cdef size_t number = [each.name for each in engine.layout.pools].index(pool)
    cdef Slots* slots = engine.ring.pools + number
    _use_slots(engine, slots, high_water)
    for slot in freed:
        release_slot(slots, to_count("a free slot", slot, most=<int64_t>slots.free.high_water - 1))


def restore_counters(Engine engine not None, counters):
    """Take over the rest of what `Engine.counters` gave, and sum the masses filled in."""
    header = engine.ring.header
    header.stale_updates = to_count("stale_updates", counters["stale_updates"], most=1 << 62)
    header.silent_resets = to_count("silent_resets", counters["silent_resets"], most=1 << 62)
    header.known_from = to_count("the first known id", counters.get("known_from", 0), 0,
                                 header.head)
    header.has_cuts = to_count("has_cuts", counters.get("has_cuts", 0), most=1)
    header.max_priority = to_real("max_priority", counters["max_priority"])
    header.max_mass = to_real("max_mass", counters["max_mass"], tree.MAX_MASS)
    header.attachments = to_count("attachments", counters.get("attachments", 0), most=1 << 62)
    header.drawn = to_count("drawn", counters.get("drawn", 0), most=1 << 62)
    header.relabelled = to_count("relabelled", counters.get("relabelled", 0), most=1)
    header.counted_from = to_count("counted_from", counters.get("counted_from", 0), 0, header.head)
    header.receipts = 0
    for receipt in counters.get("writers", [])[:engine.ring.ledger_size]:
        writer, following, head = [to_count("a receipt", n, most=1 << 62) for n in receipt]
        engine.ring.ledger[header.receipts] = Receipt(writer, following, head)
        header.receipts += 1
    if tree.has_leaves(&engine.ring.tree):
        refresh_tree(&engine.ring)


def store_texts(Engine engine not None, str name not None, values):
    """Store a block's texts. Returns their column as the rows keep it, in bytes."""
    cdef Shape rows
    set_length(&rows, len(values))
    cdef Texts texts = Texts.accept(name, values, &rows)
    cdef NewTexts* new = &texts.new
    if not hold_texts(&engine.ring, &new, 1):
        raise engine.region.shortage("there is no room for the buffer's texts")
    return np.frombuffer((<char*>new.slots)[:new.rows * sizeof(uint32_t)], np.uint8)


def recount_texts(Engine engine not None):
    """Free those that no live row has."""
    if not rebuild_texts(&engine.ring):
        raise ValueError("its texts do not fit its rows")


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


def index_rows(Engine engine not None, open_ids=(), oldest_step=0):
    """Work the episodes out from the links of rows that were copied whole, and give them tracks.

    `open_ids` has each environment's last id plus 1, or 0.
    """
    cdef Ring* ring = &engine.ring
    if not mend_links(ring):  # a killed writer may have linked to a row that it did not finish
        raise ValueError("its rows do not fit together")
    cdef bytearray continued = _find_continued(ring)
    cdef uint32_t track, last
    count = continued.count(0)
    _use_slots(engine, ring.index.episodes, count)
    _use_slots(engine, ring.index.nodes,
               nodes_for(row_count(ring), min(ring.index.track_count, count)))
    _place_rows(ring, continued, to_count("oldest_step", oldest_step, 0, ring.header.tail))
    free_tracks = dict.fromkeys(range(ring.index.track_count))
    for track, after_last in zip(range(1, ring.index.track_count), open_ids):
        if ring.header.tail < after_last <= ring.header.head:
            last = position_of(ring, after_last - 1)
            if row_at(ring, last).bits == 0:
                episode_of(&ring.index, last).track = track
                ring.index.tracks[track].open = after_last
                del free_tracks[track]
    _share_out_tracks(ring, continued, list(free_tracks))
    if not reindex(ring):
        raise ValueError("its episodes do not fit its rows")


cdef inline uint32_t _position(const Ring* ring, uint32_t age) noexcept:
    return advance(ring, position_of(ring, ring.header.tail), age)


cdef bytearray _find_continued(const Ring* ring):
    """For each row, by age, whether an earlier one links to it."""
    cdef bytearray continued = bytearray(row_count(ring))
    cdef uint32_t age, link
    for age in range(row_count(ring)):
        link = link_of(row_at(ring, _position(ring, age)))
        if link and continued[age + link]:
            raise ValueError(f"row {age} links to a row that cannot follow it")
        continued[age + link] |= link != 0
    return continued


cdef int _place_rows(Ring* ring, bytearray continued, int64_t oldest_step) except -1:
    cdef Index* index = &ring.index
    cdef Episode* episode
    cdef Place* place
    cdef uint32_t age, link, slot = 0
    cdef int64_t step
    for age in range(row_count(ring)):
        place = index.places + _position(ring, age)
        if not continued[age]:
            place.episode, slot, step = slot, slot + 1, 0 if age else oldest_step
            episode_at(index, place.episode)[0] = Episode(
                ring.header.tail + age - step, step, UINT32_MAX, 0, 0, 0)
        episode = episode_at(index, place.episode)
        place.step = <uint32_t>episode.length
        episode.length += 1
        link = link_of(row_at(ring, _position(ring, age)))
        if link:
            index.places[_position(ring, age + link)].episode = place.episode
    return 0


cdef int _share_out_tracks(Ring* ring, bytearray continued, list free_tracks) except -1:
    """Episodes that overlap in time need different tracks, and otherwise any will do."""
    cdef Episode* episode
    cdef uint32_t age
    for age in reversed(range(row_count(ring))):
        episode = episode_of(&ring.index, _position(ring, age))
        if episode.track == UINT32_MAX:
            if not free_tracks:
                raise ValueError("more episodes overlap than it has environments")
            episode.track = free_tracks.pop()
        if not continued[age]:
            free_tracks.append(episode.track)
    return 0
