# Gives the rows of a fresh engine their slots, in the order in which a checkpoint lists frames.

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint32_t

from ..store.engine cimport Engine
from ..store.ring cimport Ring, Row, advance, link_of, position_of, row_at, row_count, states_of
from ..store.slots cimport Slots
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

    def number_frames(self, size_t field, shifts, bases):
        """From 0 up. Each episode has so many `bases` before the frames of its oldest state."""
        cdef Slots* slots = _frames(self._engine, field)
        cdef cnp.ndarray shifted = np.ascontiguousarray(np.broadcast_to(shifts, self._size), bool)
        cdef const uint8_t* continued = <uint8_t*>data(self._continued)
        cdef cnp.ndarray leading = np.array(np.broadcast_to(bases, self.episode_count), np.uint8)
        cdef const uint8_t* lead = <uint8_t*>data(leading)
        cdef uint32_t age, used = 0
        cdef Row* row
        cdef uint32_t* states
        cdef size_t shifts_count = np.count_nonzero(shifted)
        if ((self.episode_count + self._size - shifts_count) * slots.depth + shifts_count
                + int(leading.sum(dtype=np.int64)) > slots.free.high_water):
            raise ValueError("the rows need more frames than there are")
        for age in range(self._size):
            row = _row(self, age)
            states = states_of(row, field)
            if not continued[age]:
                states[0] = _number(slots, &used, 0, lead[0] + slots.depth)
                lead += 1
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
