# The index of episodes as a file keeps it: in the order of their oldest live rows, each one's first
# id, the step of that row, and its track.

cimport numpy as cnp
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint32_t

from ..store.engine cimport Engine
from ..store.episodes cimport SILENT_RESET, Episode, Index, Place, episode_at, episode_of, step_of
from ..store.repair cimport reindex
from ..store.ring cimport Ring, link_of, position_of, row_count
from ..values.shapes cimport data

import numpy as np

from ..store.layout import nodes_for


def oldest_step(Engine engine not None):
    """That of the oldest row, or 0. Writes must be paused."""
    cdef const Ring* ring = &engine.ring
    return step_of(&ring.index, position_of(ring, ring.header.tail)) if row_count(ring) else 0


def restore_episodes(LinkedRows rows not None, first_ids, steps, tracks, breaks=False):
    cdef Py_ssize_t slot, count = rows.episode_count
    cdef cnp.ndarray table = np.stack([first_ids, steps, tracks], axis=1).astype(np.int64)
    most = [rows._ring.header.head, rows._ring.header.head, rows._ring.index.track_count - 1]
    if len(table) != count or not ((table >= 0) & (table <= most)).all():
        raise ValueError("its episodes do not fit its rows")
    origins = (np.broadcast_to(breaks, count) * SILENT_RESET).tolist()
    _take_episodes(rows)
    cdef const int64_t* values = <const int64_t*>data(table)
    for slot in range(count):
        episode_at(&rows._ring.index, slot)[0] = Episode(
            values[3 * slot], values[3 * slot + 1], values[3 * slot + 2], 0, 0, origins[slot])
    _place_rows(rows, False)
    _lay_tracks(rows)


def restore_unknown_episodes(LinkedRows rows not None, open_ids=()):
    """For rows of format 1. `open_ids` has each environment's last id plus 1, or 0."""
    cdef Index* index = &rows._ring.index
    cdef int64_t tail = rows._ring.header.tail
    cdef uint32_t track, age
    rows._ring.header.known_from = rows._ring.header.head
    _take_episodes(rows)
    _place_rows(rows, True)
    free_tracks = dict.fromkeys(range(index.track_count))
    for track, after_last in zip(range(1, index.track_count), open_ids):
        if tail < after_last <= rows._ring.header.head:
            age = after_last - 1 - tail
            if _row(rows, age).bits == 0:
                episode_of(index, _position(rows, age)).track = track
                index.tracks[track].open = after_last
                del free_tracks[track]
    _share_out_tracks(rows, list(free_tracks))
    _lay_tracks(rows)


cdef int _take_episodes(LinkedRows rows) except -1:
    count = rows.episode_count
    _use_slots(rows._engine, rows._ring.index.episodes, count)
    nodes = nodes_for(rows._size, min(rows._ring.index.track_count, count))
    return _use_slots(rows._engine, rows._ring.index.nodes, nodes)


cdef void _place_rows(LinkedRows rows, bint starts_episodes) noexcept:
    """Each episode's `length` must be the step of its oldest row, unless it starts them there."""
    cdef Index* index = &rows._ring.index
    cdef const uint8_t* continued = <uint8_t*>data(rows._continued)
    cdef Episode* episode
    cdef Place* place
    cdef uint32_t age, link, slot = 0
    for age in range(rows._size):
        place = index.places + _position(rows, age)
        if not continued[age]:
            place.episode, slot = slot, slot + 1
            if starts_episodes:
                episode_at(index, place.episode)[0] = Episode(
                    rows._ring.header.tail + age, 0, UINT32_MAX, 0, 0, 0)
        episode = episode_at(index, place.episode)
        place.step = <uint32_t>episode.length
        episode.length += 1
        link = link_of(_row(rows, age))
        if link:
            index.places[_position(rows, age + link)].episode = place.episode


cdef int _share_out_tracks(LinkedRows rows, list free_tracks) except -1:
    """Episodes that overlap in time need different tracks, and otherwise any will do."""
    cdef const uint8_t* continued = <uint8_t*>data(rows._continued)
    cdef Episode* episode
    cdef uint32_t age
    for age in reversed(range(rows._size)):
        episode = episode_of(&rows._ring.index, _position(rows, age))
        if episode.track == UINT32_MAX:
            if not free_tracks:
                raise ValueError("more episodes overlap than it has environments")
            episode.track = free_tracks.pop()
        if not continued[age]:
            free_tracks.append(episode.track)
    return 0


cdef int _lay_tracks(LinkedRows rows) except -1:
    if not reindex(rows._ring):
        raise ValueError("its episodes do not fit its rows")
    return 0


def follow_links(links):
    """From each row's link: its episode's number, by their oldest rows, and how far along it is."""
    cdef cnp.ndarray checked = np.ascontiguousarray(links, np.uint32)
    cdef size_t age, link, size = len(checked)
    cdef cnp.ndarray numbers = np.empty(size, np.uint32), depths = np.zeros(size, np.uint32)
    cdef uint32_t* number = <uint32_t*>data(numbers)
    cdef uint32_t* depth = <uint32_t*>data(depths)
    cdef uint32_t found = 0
    for age in range(size):
        if depth[age] == 0:
            number[age], found = found, found + 1
        link = (<const uint32_t*>data(checked))[age]
        if link:
            if link >= size - age or depth[age + link]:
                raise ValueError(f"row {age} links to a row that cannot follow it")
            number[age + link], depth[age + link] = number[age], depth[age] + 1
    return numbers, depths
