"""Owns a ring's memory and its lock. Every operation on the ring goes through here."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT32_MAX, int64_t, uint32_t

from .column cimport DETACH_BYTES, Column
from .draw cimport Stream
from .gather cimport Gather
from .region cimport Region, commit
from .ring cimport MAX_FIELDS, Header, Lock, Ring, Row, Span, row_count
from .slots cimport FreeList, Slots
from .tree cimport lay_out_tree

import os
import threading
import weakref

import numpy as np

cnp.import_array()


cdef extern from "lock.h" nogil:
    void rm_lock_init(Lock* lock)
    bint rm_lock_try(Lock* lock)
    void rm_lock_acquire(Lock* lock)
    void rm_lock_release(Lock* lock)
    void rm_detached_begin()
    void rm_detached_end()
    void rm_guard_forks()

cdef enum:  # the region's sections; each key then has two, its links and its frames
    HEADER, LANES, ROWS, TREE, FIRST_KEY

MAX_CAPACITY = 1_000_000_000  # a link has 30 bits

cdef object engines = weakref.WeakSet()
cdef object forking = threading.local()  # two threads may fork at once


def _before_fork():
    forking.ordinals = weakref.WeakKeyDictionary()
    for engine in list(engines):
        (<Engine>engine)._forks += 1
        forking.ordinals[engine] = (<Engine>engine)._forks


def _in_child():
    for engine in list(engines):
        engine._become_child(forking.ordinals.get(engine, 0))


rm_guard_forks()
os.register_at_fork(before=_before_fork, after_in_child=_in_child)


cdef int64_t _copy_header(Ring* ring, void* header) noexcept nogil:
    (<Header*>header)[0] = ring.header[0]
    return 0


cdef int64_t _copy_stream(Ring* ring, void* to_and_from) noexcept nogil:
    (<Stream**>to_and_from)[0][0] = (<Stream**>to_and_from)[1][0]
    return 0


cdef int64_t _count_frames(Ring* ring, void* counts) noexcept nogil:
    cdef int key
    for key in range(ring.key_count):
        (<uint32_t*>counts)[key] = ring.keys[key].free.high_water - ring.keys[key].free.count
    return row_count(ring)


cdef int64_t _step_pauses(Ring* ring, void* pauses) noexcept nogil:
    (<int*>pauses)[0] += 1
    return 0


@cython.final
@cython.auto_pickle(False)
cdef class Engine:
    """A ring of `capacity` rows, with states for `keys` and plain values for `columns`.

    `eager` slots are used before any freed one is. With `masked`, each row keeps whether it
    terminated as a float32 mask that users may write to.
    """

    def __cinit__(self, uint32_t capacity, keys, columns, seed, uint32_t lanes=0, alpha=None,
                  size_t eager=0, bint masked=False):
        self.keys, self.columns, self.alpha = tuple(keys), tuple(columns), alpha
        if not 1 <= capacity <= MAX_CAPACITY:
            raise ValueError(f"the capacity must be from 1 to {MAX_CAPACITY:,}, got {capacity:,}")
        if max(len(self.keys), len(self.columns)) > MAX_FIELDS:
            raise ValueError(f"a buffer can have {MAX_FIELDS} observation fields at most, "
                             "and as many others")
        self.ring.capacity, self.ring.lane_count = capacity, lanes
        self.ring.key_count, self.ring.column_count = len(self.keys), len(self.columns)
        self.ring.keys = <Slots*>PyMem_Calloc(len(self.keys), sizeof(Slots))
        self.ring.columns = <Span*>PyMem_Calloc(len(self.columns), sizeof(Span))
        if self.ring.keys == NULL or self.ring.columns == NULL:
            raise MemoryError()
        self._lay_out(eager, masked)
        self.ring.header.max_priority = self.ring.header.max_mass = 1
        rm_lock_init(&self.ring.header.lock)
        self._gate = threading.RLock()
        self.start_stream(seed)
        engines.add(self)

    def __dealloc__(self):
        PyMem_Free(self.ring.keys)
        PyMem_Free(self.ring.columns)

    cdef size_t _lay_out_record(self, bint masked) except 0:
        cdef size_t index, unit, end = sizeof(Row) + 2 * sizeof(uint32_t) * len(self.keys)
        cdef Column column
        if masked:
            self.ring.mask_offset = end
            end += sizeof(float)
        for index, column in enumerate(self.columns):
            unit = min(column.store.itemsize, 4)
            self.ring.columns[index] = Span((end + unit - 1) // unit * unit, column.size)
            end = self.ring.columns[index].offset + column.size
        return (end + 3) // 4 * 4

    cdef int _lay_out(self, size_t eager, bint masked) except -1:
        cdef Ring* ring = &self.ring
        cdef Slots* slots
        cdef Column key
        ring.stride = self.step_bytes = self._lay_out_record(masked)
        sizes = [
            sizeof(Header) + ring.key_count * sizeof(FreeList),
            ring.lane_count * sizeof(int64_t),
            <object>ring.capacity * ring.stride,
            0 if self.alpha is None else lay_out_tree(&ring.tree, NULL, ring.capacity),
        ]
        for key in self.keys:
            # Every row a chain of its own, and the first state of the row that evicts one.
            reserved = max((2 * <size_t>ring.capacity + 1) * key.format.depth, eager)
            if reserved > INT32_MAX:
                raise ValueError(f"{key.name} could need {reserved:,} frames at this capacity, "
                                 f"and the limit is {INT32_MAX:,}")
            sizes += [reserved * sizeof(uint32_t), <object>reserved * key.format.size]
            self.step_bytes += key.size

        self.region = Region(sizes)
        ring.header = <Header*>self.region.section(HEADER)
        ring.lanes = <int64_t*>self.region.section(LANES)
        ring.rows = self.region.section(ROWS)
        if self.alpha is not None:
            lay_out_tree(&ring.tree, <double*>self.region.section(TREE), ring.capacity)
        for index, key in enumerate(self.keys):
            slots = ring.keys + <int>index
            links = FIRST_KEY + 2 * index
            slots.free = <FreeList*>(ring.header + 1) + <int>index
            slots.links = <uint32_t*>self.region.section(links)
            slots.frames = self.region.section(links + 1)
            slots.frame_bytes, slots.depth = key.format.size, key.format.depth
            slots.eager, slots.reserved = eager, sizes[links] // sizeof(uint32_t)
            sizes[links + 1] = eager * key.format.size  # make_room commits the rest
        for index, size in enumerate(sizes):
            if not commit(self.region.section(index), size):
                raise MemoryError(f"the system refused {size:,} bytes for the buffer")
        return 0

    def start_stream(self, seed):
        """Start this process's random stream from a SeedSequence."""
        self._seed, self._forks = seed, 0
        self.stream.words = seed.generate_state(4, np.uint64).tolist()

    def _become_child(self, ordinal):
        self._gate, self._pauses = threading.RLock(), 0
        self.start_stream(np.random.SeedSequence(
            self._seed.entropy, spawn_key=(*self._seed.spawn_key, ordinal)))

    cdef int64_t _locked(self, Operation operation, void* request, bint writes,
                         bint slow) noexcept:
        cdef Lock* lock = &self.ring.header.lock
        cdef int64_t result
        if not slow and rm_lock_try(lock):
            result = PAUSED if writes and self._pauses else operation(&self.ring, request)
            rm_lock_release(lock)
            return result
        rm_detached_begin()
        with nogil:
            rm_lock_acquire(lock)
            result = PAUSED if writes and self._pauses else operation(&self.ring, request)
            rm_lock_release(lock)
            rm_detached_end()
        return result

    cdef int64_t inspect(self, Operation operation, void* request, bint slow) noexcept:
        """Run an operation that changes no row. A `slow` one releases the GIL."""
        return self._locked(operation, request, False, slow)

    cdef int64_t write(self, Operation operation, void* request, bint slow) except? PAUSED:
        """Run an operation that changes rows, once no other thread has writes paused."""
        cdef int64_t result = self._locked(operation, request, True, slow)
        if result == PAUSED:
            with self._gate:
                result = self._locked(operation, request, True, slow)
        if result == PAUSED:
            raise RuntimeError("cannot change a buffer from inside the call that is saving it")
        if result == NO_MEMORY:
            raise MemoryError("the system refused more memory for states; nothing was added")
        return result

    cdef int64_t read(self, Operation select, void* request, Gather gather, bint slow) noexcept:
        """Fill a batch. `select` writes the gather's indexes, and returns the oldest id used.

        A large batch is copied outside the lock. If a writer evicted one of its rows meanwhile
        it is selected again and copied inside, so no row is torn and no reader starves.
        """
        cdef Lock* lock = &self.ring.header.lock
        cdef int64_t oldest
        if not slow and gather.nbytes < DETACH_BYTES and rm_lock_try(lock):
            oldest = select(&self.ring, request)
            if oldest >= 0:
                gather.run()
            rm_lock_release(lock)
            return oldest
        rm_detached_begin()
        with nogil:
            rm_lock_acquire(lock)
            oldest = select(&self.ring, request)
            if oldest >= 0:
                rm_lock_release(lock)
                gather.run()
                rm_lock_acquire(lock)
                if oldest < self.ring.header.tail:
                    oldest = select(&self.ring, request)
                    if oldest >= 0:
                        gather.run()
            rm_lock_release(lock)
            rm_detached_end()
        return oldest

    def paused(self):
        """Hold other threads' writes back, so that the ring can be read at leisure."""
        return _Pause(self)

    @property
    def capacity(self):
        return self.ring.capacity

    @property
    def lanes(self):
        return self.ring.lane_count

    @property
    def masked(self):
        return self.ring.mask_offset != 0

    @property
    def eager(self):
        return self.ring.keys.eager if self.ring.key_count else 0

    def counters(self):
        """The header's values, as of one moment."""
        cdef Header header
        self.inspect(_copy_header, &header, False)
        return {"head": header.head, "tail": header.tail, "stale_updates": header.stale_updates,
                "silent_resets": header.silent_resets,
                "max_priority": header.max_priority, "max_mass": header.max_mass}

    def usage(self):
        """The live rows, and the frames that each key has in use, as of one moment."""
        cdef uint32_t[MAX_FIELDS] frames
        rows = self.inspect(_count_frames, frames, False)
        return rows, [frames[key] for key in range(self.ring.key_count)]

    def bytes_for(self, rows, frames):
        """The memory that so many rows, and so many frames of each key, take."""
        total = rows * self.ring.stride + sum(
            [count * (key.frame_bytes + sizeof(uint32_t)) for count, key in zip(frames, self.keys)])
        return total if self.alpha is None else total + rows * sizeof(double) * 8 // 7

    @property
    def random_state(self):
        """The seed and the place in the stream, as plain integers."""
        cdef Stream stream
        cdef (Stream*)[2] copy = [&stream, &self.stream]
        self.inspect(_copy_stream, copy, False)
        return {"entropy": self._seed.entropy, "spawn_key": list(self._seed.spawn_key),
                "forks": self._forks, "words": list(stream.words)}


@cython.final
@cython.auto_pickle(False)
cdef class _Pause:
    """Compiled, so that Ctrl-C cannot land between taking the gate and the `with` block."""

    cdef Engine _engine
    cdef object _gate

    def __cinit__(self, Engine engine not None):
        self._engine, self._gate = engine, engine._gate

    def __enter__(self):
        self._gate.acquire()
        self._engine.inspect(_step_pauses, &self._engine._pauses, False)

    def __exit__(self, *exception):
        if self._gate is self._engine._gate:  # a forked child starts with no pause
            self._engine._pauses -= 1
        self._gate.release()
