# The usual step of one environment or of many, in a loop with half of `append_step`'s work.
#
# It serves one plain observation field. A step must go on with its episode, and must not evict the
# last row of one. Its frame then takes the slot of the frame that it evicts. Needs the ring's lock.

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memcpy

from .append cimport give_mass
from .bounds cimport bounded
from .episodes cimport Episode, Place
from .lock cimport rm_order_stores
from .prefetch cimport prefetch_span
from .ring cimport (
    LINK_SHIFT,
    TERMINATED,
    TRUNCATED,
    Header,
    NewSteps,
    Ring,
    Row,
    Span,
    head_position,
    link_of,
    states_of,
)
from .slots cimport Slots, take_slot
from .tracks cimport Track, pop_row, push_row
from .tree cimport has_leaves

cdef enum:
    AHEAD = 8  # rows; the frame that is evicted there is loaded now


cdef inline bint has_plain_states(const Ring* ring) noexcept nogil:
    return ring.obs_count == 1 and ring.frames.depth == 1 and ring.frames.chunks == NULL


cdef inline size_t append_usual_steps(Ring* ring, const NewSteps* steps, const uint8_t* terminated,
                                      const uint8_t* truncated, size_t step, size_t stop,
                                      size_t first_env) noexcept nogil:
    """Step i is of environment `first_env` + i. Returns the first that is not usual, or `stop`."""
    # Any store could change what a pointer leads to, so the loop works on copies.
    cdef Header* header = ring.header
    cdef Slots* slots = ring.frames
    cdef Slots* nodes = ring.index.nodes
    cdef char* rows = ring.rows
    cdef char* frames = slots.contents
    cdef Place* places = ring.index.places
    cdef Track* tracks = ring.index.tracks
    cdef Episode* episodes = <Episode*>ring.index.episodes.contents
    cdef const char* states = steps.states[0]
    cdef const char* next_states = steps.next_states[0]
    cdef size_t stride = ring.stride, size = slots.frame_bytes, capacity = ring.capacity
    cdef size_t earlier, link, position = head_position(ring)
    cdef int64_t head = header.head, tail = header.tail
    cdef uint32_t state, next_state, number, flags
    cdef Episode* episode
    cdef Track* track
    cdef Row* before
    cdef Row* row
    cdef Span* column
    cdef int index
    while step < stop:
        track = tracks + first_env + step + 1
        if track.open - 1 <= tail:
            break
        link = head - (track.open - 1)
        earlier = position - link + (capacity if link > position else 0)
        before = <Row*>(rows + bounded(earlier, capacity) * stride)
        row = <Row*>(rows + position * stride)
        state = bounded(states_of(before, 0)[1], slots.mapped)
        number = bounded(places[earlier].episode, ring.index.episodes.mapped)
        if memcmp(frames + state * size, states + step * size, size):
            break
        if <size_t>(head - tail) < capacity:
            next_state = take_slot(slots)
        elif link_of(row):
            header.tail = tail = tail + 1
            rm_order_stores()
            next_state, episode = states_of(row, 0)[0], episodes + places[position].episode
            if position + AHEAD < capacity:
                prefetch_span(frames + states_of(<Row*>(<char*>row + AHEAD * stride), 0)[0] * size,
                              min(size, <size_t>256))
            episode.live -= 1
            pop_row(nodes, tracks + episode.track)
        else:
            break

        episode = episodes + number
        before.bits |= link << LINK_SHIFT
        places[position] = Place(number, <uint32_t>episode.length)
        episode.length += 1
        episode.live += 1
        push_row(nodes, track, position)
        flags = (TERMINATED if terminated[step] else 0) | (TRUNCATED if truncated[step] else 0)
        row[0] = Row(flags, steps.rewards[step])
        states_of(row, 0)[0], states_of(row, 0)[1] = state, next_state
        slots.links[bounded(next_state, slots.mapped)] = state
        memcpy(frames + next_state * size, next_states + step * size, size)
        for index in range(ring.column_count):
            column = ring.columns + index
            memcpy(<char*>row + column.offset, steps.columns[index] + step * column.size,
                   column.size)
        if has_leaves(&ring.tree):
            give_mass(ring, position, steps, step)
        rm_order_stores()
        header.head = head = head + 1
        rm_order_stores()
        track.open = 0 if flags else head
        position = 0 if position + 1 == capacity else position + 1
        step += 1
    return step
