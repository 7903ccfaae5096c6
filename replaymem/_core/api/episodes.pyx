"""Lists a ring's episodes, and draws rows from some of them."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free

from ..read.choose.by_episode cimport ByEpisode, by_episode
from ..read.choose.prioritized cimport prioritized
from ..read.choose.selector cimport Selector
from ..read.choose.uniform cimport uniform
from ..read.gather cimport Gather
from ..read.plans cimport read_batch
from ..store.engine cimport Engine
from ..store.episodes cimport Episode, Place, episode_at
from ..store.late_index cimport catch_up_index
from ..store.prefetch cimport prefetch
from ..store.reach cimport Reach, position_at, reach_of
from ..store.ring cimport (
    NO_MEMORY,
    REFUSED,
    Ring,
    Row,
    is_known,
    is_open,
    is_terminated,
    is_truncated,
    position_of,
    row_at,
    row_count,
)
from ..store.slots cimport slots_in_use
from ..store.tree cimport has_leaves
from ..values.shapes cimport data, item_count
from .compose cimport AnchorRequest, Choice, resolve_anchors

import numpy as np

from ...batches import Episodes

cnp.import_array()

cdef enum:
    BYTES_AHEAD = 2048

# The fields of `Episodes`.
cdef struct Entry:
    int64_t id, env, oldest, length
    double returns
    uint8_t terminated, truncated, open, whole

cdef struct Listing:
    Entry* entries
    size_t room
    uint32_t* numbers  # by slot: 1 + the episode's place among the entries, once it has one
    size_t count

cdef object ENTRY = np.dtype(list(zip(Episodes.__dataclass_fields__, "qqqqd????")), align=True)


cdef inline Entry _entry_from(const Ring* ring, uint32_t position, int64_t id) noexcept nogil:
    """`position` and `id` are those of the episode's oldest live row."""
    cdef const Episode* episode = episode_at(&ring.index, ring.index.places[position].episode)
    cdef Reach reach = reach_of(ring, position, False)
    cdef const Row* last = row_at(ring, position_at(ring, &reach, reach.after)[0])
    return Entry(episode.first_id, <int64_t>episode.track - 1 if is_known(ring, position) else -1,
                 id, episode.live, 0, is_terminated(ring, last), is_truncated(last),
                 is_open(ring, position), episode.length == episode.live)


cdef inline void _sum_rows(const Ring* ring, Listing* listing, uint32_t start, uint32_t stop,
                           int64_t id_of_0) noexcept nogil:
    cdef const Place* places = ring.index.places
    cdef const char* record = ring.rows + start * ring.stride
    cdef size_t stride = ring.stride, ahead = (BYTES_AHEAD // stride + 8) * stride
    cdef uint32_t slot, position = start
    cdef Entry* entry
    cdef double total
    while position < stop:
        slot = places[position].episode
        if listing.numbers[slot] == 0:
            listing.entries[listing.count] = _entry_from(ring, position, id_of_0 + position)
            listing.count += 1
            listing.numbers[slot] = listing.count
        entry = listing.entries + listing.numbers[slot] - 1
        total = entry.returns
        while position < stop and places[position].episode == slot:
            prefetch(record + ahead)
            total += (<const Row*>record).reward
            record += stride
            position += 1
        entry.returns = total


cdef int64_t _list(Ring* ring, void* pointer) noexcept nogil:
    """With too little room, it says how much it needs."""
    cdef Listing* listing = <Listing*>pointer
    cdef int64_t tail = ring.header.tail, start = position_of(ring, tail)
    cdef int64_t stop = start + row_count(ring), capacity = ring.capacity
    if slots_in_use(ring.index.episodes) > listing.room:
        listing.room = slots_in_use(ring.index.episodes)
        return REFUSED
    listing.numbers = <uint32_t*>calloc(ring.index.episodes.free.high_water + 1, sizeof(uint32_t))
    if listing.numbers == NULL:
        return NO_MEMORY
    catch_up_index(ring)
    _sum_rows(ring, listing, start, min(stop, capacity), tail - start)
    _sum_rows(ring, listing, 0, max(stop - capacity, 0), tail - start + capacity)
    free(listing.numbers)
    return 0


def list_episodes(Engine engine not None):
    """In the order of their oldest live rows."""
    cdef Listing listing = Listing(NULL, 0, NULL, 0)
    cdef int64_t status = REFUSED
    while status == REFUSED:
        listing.room += listing.room // 8  # for those that start meanwhile
        entries = np.empty(listing.room, ENTRY)
        listing.entries = <Entry*>data(entries)
        status = engine.inspect(_list, &listing, True)
    if status == NO_MEMORY:
        raise MemoryError("not enough memory to list the episodes")
    return Episodes(*[entries[name][:listing.count] for name in ENTRY.names])


def sample_among(Engine engine not None, tuple shape not None, const int64_t[::1] listed not None,
                 bint excludes, const double[::1] weights, uint32_t after, double beta):
    """The ids and weights, or None if it finds no such rows. The arguments must be checked."""
    ids, weight = np.empty(shape, np.int64), np.empty(shape, np.float32)
    cdef AnchorRequest request
    request.count = item_count(ids)
    cdef Gather memory = Gather.create(request.count, 0)
    cdef Selector usual = (prioritized(&engine.ring, &engine.stream)
                           if has_leaves(&engine.ring.tree) else uniform(&engine.stream))
    cdef ByEpisode chosen = by_episode(
        &usual, &listed[0] if len(listed) else NULL, len(listed), excludes,
        &weights[0] if weights is not None and len(listed) else NULL, after,
        <uint32_t*>memory.scratch(sizeof(uint32_t)))
    request.anchors = <uint32_t*>memory.scratch(sizeof(uint32_t))
    request.choice = Choice(&chosen.selector, <double*>memory.scratch(sizeof(double)), beta,
                            shape[len(shape) - 1], False, <float*>data(weight),
                            <int64_t*>data(ids))
    if read_batch(engine, resolve_anchors, &request, memory, request.count) < 0:
        return None
    return ids, weight
