# The order in which a checkpoint lists frames, so that it needs no slot numbers.
#
# For each row, oldest first: the frames of its state, unless an earlier row links to it; then
# the one new frame of its next state if that is a shift, or else all of them.
# Writes must be paused, or the engine not yet shared.

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint32_t

from ..store.engine cimport Engine
from ..store.ring cimport Ring, Row, advance, link_of, position_of, row_at, row_count, states_of
from ..store.slots cimport Slots
from ..store.states cimport shares_frames, trace_state
from ..values.shapes cimport data

import numpy as np


@cython.final
@cython.auto_pickle(False)
cdef class LinkedRows:
    """The live rows of an engine, by age, once their links are known to be sound."""

    cdef Engine _engine
    cdef Ring* _ring
    cdef uint32_t _tail, _size
    cdef cnp.ndarray _continued  # whether an earlier row links to each

    def __cinit__(self, Engine engine not None):
        self._engine, self._ring = engine, &engine.ring
        self._tail = position_of(self._ring, self._ring.header.tail)
        self._size = row_count(self._ring)
        self._continued = np.zeros(self._size, bool)
        cdef uint8_t* continued = <uint8_t*>data(self._continued)
        cdef uint32_t age, link
        for age in range(self._size):
            link = link_of(_row(self, age))
            if link and (link >= self._size - age or continued[age + link]):
                raise ValueError(f"row {age} links to a row that cannot follow it")
            continued[age + link] |= link != 0

    @property
    def episode_count(self):
        return self._size - int(np.count_nonzero(self._continued))

    def shifts(self, size_t field):
        """For each row, whether its next state is stored as one new frame on its state."""
        cdef const Slots* slots = _frames(self._engine, field)
        cdef cnp.ndarray shifts = np.empty(self._size, bool)
        cdef const uint32_t* states
        cdef uint32_t age
        for age in range(self._size):
            states = states_of(_row(self, age), field)
            data(shifts)[age] = shares_frames(slots, states[0], states[1])
        return shifts

    def list_frames(self, size_t field, uint32_t start, uint32_t stop):
        """The slots of the frames that the rows from age `start` up to `stop` bring."""
        cdef const Slots* slots = _frames(self._engine, field)
        cdef cnp.ndarray listed = np.empty(2 * <size_t>(stop - start) * slots.depth, np.uint32)
        cdef uint32_t* out = <uint32_t*>data(listed)
        cdef const uint8_t* continued = <uint8_t*>data(self._continued)
        cdef const uint32_t* states
        cdef uint32_t age
        for age in range(start, min(stop, self._size)):
            states = states_of(_row(self, age), field)
            if not continued[age]:
                trace_state(slots, states[0], out)
                out += slots.depth
            if shares_frames(slots, states[0], states[1]):
                out[0] = states[1]
                out += 1
            else:
                trace_state(slots, states[1], out)
                out += slots.depth
        return listed[:out - <uint32_t*>data(listed)]

    def number_frames(self, size_t field, shifts):
        """Give the rows slots from 0 up, in the listed order."""
        cdef Slots* slots = _frames(self._engine, field)
        cdef cnp.ndarray shifted = np.ascontiguousarray(np.broadcast_to(shifts, self._size), bool)
        cdef const uint8_t* continued = <uint8_t*>data(self._continued)
        cdef uint32_t age, used = 0
        cdef Row* row
        cdef uint32_t* states
        cdef size_t shifts_count = np.count_nonzero(shifted)
        if ((self.episode_count + self._size - shifts_count) * slots.depth + shifts_count
                > slots.free.high_water):
            raise ValueError("the rows need more frames than there are")
        for age in range(self._size):
            row = _row(self, age)
            states = states_of(row, field)
            if not continued[age]:
                states[0] = _number(slots, &used, 0, slots.depth)
            states[1] = _number(slots, &used, states[0],
                                1 if data(shifted)[age] else slots.depth)
            if link_of(row):
                states_of(_row(self, age + link_of(row)), field)[0] = states[1]


cdef inline uint32_t _position(LinkedRows rows, uint32_t age) noexcept:
    return advance(rows._ring, rows._tail, age)


cdef inline Row* _row(LinkedRows rows, uint32_t age) noexcept:
    return row_at(rows._ring, _position(rows, age))


cdef inline uint32_t _number(Slots* slots, uint32_t* used, uint32_t previous,
                             uint32_t count) noexcept:
    """Take the next `count` slots, linked back to `previous`. Returns the last."""
    for _ in range(count):
        slots.links[used[0]] = previous
        previous = used[0]
        used[0] += 1
    return previous
