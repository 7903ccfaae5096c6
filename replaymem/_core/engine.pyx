"""Owns a ring's memory and its lock. Every operation on the ring goes through here."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset

from .column cimport DETACH_BYTES, Column
from .draw cimport Stream
from .gate cimport SharedGate
from .gather cimport Gather
from .layout cimport commit_rows, free_layout, lay_out
from .lock cimport (
    RM_BUSY,
    RM_INHERITED,
    Lock,
    rm_detached_begin,
    rm_detached_end,
    rm_guard_forks,
    rm_lock_init,
    rm_lock_release,
    rm_lock_repaired,
    rm_lock_try,
    rm_lock_wait,
)
from .region cimport disk_reads
from .repair cimport rebuild
from .ring cimport MAX_FIELDS, Header, Ring, clear_ring, row_count
from .slots cimport slots_in_use

import os
import threading
import weakref
from functools import partial

import numpy as np

from .codec import lz4_functions
from .interrupts import Cleanup

cnp.import_array()

cdef enum:
    COLD_READS = 64  # batches that are requested ahead, after one that met the disk

MAX_CAPACITY = 1_000_000_000  # a link has 30 bits

# Weak references. A WeakSet would forget them in Python, and swallow a Ctrl-C that came meanwhile.
cdef set engines = set()
cdef object forking = threading.local()  # two threads may fork at once


def _before_fork():
    forking.ordinals = {}
    for reference in list(engines):
        if (engine := reference()) is not None:
            forking.ordinals[reference] = engine.count_child()


def _in_child():
    for reference in list(engines):
        if (engine := reference()) is not None:
            engine._become_child(forking.ordinals.get(reference, 0))


rm_guard_forks()
os.register_at_fork(before=_before_fork, after_in_child=_in_child)


cdef int64_t _copy_header(Ring* ring, void* header) noexcept nogil:
    (<Header*>header)[0] = ring.header[0]
    return 0


cdef int64_t _copy_stream(Ring* ring, void* to_and_from) noexcept nogil:
    (<Stream**>to_and_from)[0][0] = (<Stream**>to_and_from)[1][0]
    return 0


cdef int64_t _count_slots(Ring* ring, void* counts) noexcept nogil:
    cdef int pool
    for pool in range(ring.pool_count):
        (<uint32_t*>counts)[pool] = slots_in_use(ring.keys + pool)
    return row_count(ring)


cdef int64_t _step(Ring* ring, void* counter) noexcept nogil:
    (<int64_t*>counter)[0] += 1
    return (<int64_t*>counter)[0]


cdef int64_t _rebuild(Ring* ring, void* unused) noexcept nogil:
    return rebuild(ring)


@cython.final
@cython.auto_pickle(False)
cdef class Engine:
    """A ring of `capacity` rows, with states for `keys` and plain values for `columns`.

    `eager` slots are used before any freed one is. With `masked`, each row keeps whether it
    terminated as a float32 mask that users may write to. With a `file`, the ring lies in that,
    and other processes may share it.
    """

    def __cinit__(self, uint32_t capacity, keys, columns, seed, uint32_t lanes=0, alpha=None,
                  size_t eager=0, bint masked=False, bint compress=False, file=None):
        cdef Column key
        self.keys, self.columns, self.alpha = tuple(keys), tuple(columns), alpha
        self.file, self.compressed, self.repairs = file, compress, True
        if not 1 <= capacity <= MAX_CAPACITY:
            raise ValueError(f"the capacity must be from 1 to {MAX_CAPACITY:,}, got {capacity:,}")
        self.ring.capacity, self.ring.lane_count = capacity, lanes
        self.region = lay_out(&self.ring, self.keys, self.columns, alpha is not None, eager,
                              masked, lz4_functions() if compress else None, file)
        self.step_bytes = self.ring.stride + sum([key.size for key in self.keys])
        self._new_gate()
        self._seed, self.stream.words = seed, seed.generate_state(4, np.uint64).tolist()
        if file is None or not file.in_use:
            self._take_over(file is None or file.is_new)
        if not (file is None or file.is_new):  # two numbers, where a forked child has one
            self.branch(0, self.inspect(_step, &self.ring.header.attachments, False))
        engines.add(weakref.ref(self, engines.discard))

    def __dealloc__(self):
        free_layout(&self.ring)

    def _take_over(self, bint is_new):
        """Set up a ring that no process is using."""
        cdef Header* header = self.ring.header
        commit_rows(&self.ring, self.region)
        rm_lock_init(&header.lock, self.file is not None, False)
        rm_lock_init(&header.gate, self.file is not None, True)
        header.pauses = 0
        if is_new:
            header.max_priority = header.max_mass = 1
        else:
            self.rebuild()

    def _new_gate(self):
        self._gate = (threading.RLock() if self.file is None
                      else SharedGate.create(self.region, self.ring.header))

    def rebuild(self):
        """Recompute the free lists, the lanes and the tree from the live rows."""
        if not self.inspect(_rebuild, NULL, True):
            raise ValueError("its rows do not fit together")

    def start_stream(self, seed):
        """Start this process's random stream from a SeedSequence."""
        cdef Stream stream
        cdef (Stream*)[2] copy = [&self.stream, &stream]
        stream.words = seed.generate_state(4, np.uint64).tolist()
        self.inspect(_copy_stream, copy, False)  # another thread may be drawing
        self._seed, self._forks = seed, 0

    def count_child(self):
        """A number for a process that gets this engine, which no other such process has."""
        self._forks += 1
        return self._forks

    def branch(self, *path):
        """Move to a stream that the seed and `path` decide. No other thread may be drawing."""
        seed = np.random.SeedSequence(self._seed.entropy, spawn_key=(*self._seed.spawn_key, *path))
        self._seed, self._forks = seed, 0
        self.stream.words = seed.generate_state(4, np.uint64).tolist()

    def _become_child(self, ordinal):
        self._new_gate()
        if self.file is None:
            self.ring.header.pauses, self.original = 0, True
        self.branch(ordinal)

    cdef bint _took(self, int outcome) noexcept nogil:
        if outcome == RM_INHERITED:
            if self.repairs and not rebuild(&self.ring):
                clear_ring(&self.ring)  # something else wrote over it; no row can be trusted
            rm_lock_repaired(&self.ring.header.lock)
        return outcome != RM_BUSY

    cdef bint _wait(self) noexcept nogil:
        """Take the lock, or give up soon. Its holder may be a process that has been stopped."""
        return self._took(rm_lock_wait(&self.ring.header.lock))

    cdef int64_t _locked(self, Operation operation, void* request, bint writes,
                         bint slow) except? PAUSED:
        cdef Header* header = self.ring.header
        cdef int64_t result = 0
        cdef bint held
        if not slow and self._took(rm_lock_try(&header.lock)):
            result = PAUSED if writes and header.pauses else operation(&self.ring, request)
            rm_lock_release(&header.lock)
            return result
        while True:
            rm_detached_begin()
            with nogil:
                held = self._wait()
                if held:
                    result = PAUSED if writes and header.pauses else operation(&self.ring, request)
                    rm_lock_release(&header.lock)
                rm_detached_end()
            if held:
                return result
            PyErr_CheckSignals()

    cdef int64_t inspect(self, Operation operation, void* request, bint slow) except? PAUSED:
        """Run an operation that changes no row. A `slow` one releases the GIL."""
        return self._locked(operation, request, False, slow)

    cdef int64_t write(self, Operation operation, void* request, bint slow) except? PAUSED:
        """Run an operation that changes rows, once no other thread has writes paused."""
        cdef int64_t result = self._locked(operation, request, True, slow)
        if result == PAUSED:
            gate = self._gate
            gate.acquire()
            try:
                result = self._locked(operation, request, True, slow)
            finally:
                gate.release()
        if result == PAUSED:
            raise RuntimeError("cannot change a buffer from inside the call that is saving it")
        if result == NO_MEMORY:
            raise self.region.shortage("nothing was added")
        return result

    cdef int64_t read(self, Operation select, void* request, Gather gather,
                      bint slow) except? PAUSED:
        """Fill a batch. `select` writes the gather's indexes, and returns the oldest id used.

        A large batch is copied outside the lock. If a writer evicted one of its rows meanwhile
        it is selected again and copied inside, so no row is torn and no reader starves.
        """
        cdef Lock* lock = &self.ring.header.lock
        cdef int64_t oldest = 0
        cdef bint held, copied = False, on_disk = self.ring.backing.on_disk
        if not (slow or on_disk) and gather.nbytes < DETACH_BYTES and self._took(rm_lock_try(lock)):
            oldest = select(&self.ring, request)
            if oldest >= 0:
                gather.run()
            rm_lock_release(lock)
            return oldest
        while True:
            rm_detached_begin()
            with nogil:
                held = self._wait()
                if held and not copied:
                    oldest = select(&self.ring, request)
                    if oldest >= 0:
                        rm_lock_release(lock)
                        if on_disk:
                            self._gather_from_disk(gather)
                        else:
                            gather.run()
                        copied, held = True, self._wait()
                if held:
                    if copied and oldest < self.ring.header.tail:
                        oldest = select(&self.ring, request)
                        if oldest >= 0:
                            gather.run()
                    rm_lock_release(lock)
                rm_detached_end()
            if held:
                return oldest
            PyErr_CheckSignals()

    cdef void _gather_from_disk(self, Gather gather) noexcept nogil:
        """Requests are system calls, so they are made only while batches meet the disk."""
        cdef long before = disk_reads()
        cdef int cold = self._cold_reads
        if cold:
            gather.request_sources()
        gather.run()
        self._cold_reads = COLD_READS if disk_reads() != before else max(cold - 1, 0)

    def paused(self):
        """For a `with` block that holds others' writes back, to read the ring at leisure."""
        gate = self._gate
        resume = partial(self._resume, gate)
        gate.acquire()
        try:
            self.inspect(_step, &self.ring.header.pauses, False)
        except BaseException:
            gate.release()
            raise
        return Cleanup(resume)

    def _resume(self, gate):
        if gate is self._gate:  # a forked child starts with no pause
            self.ring.header.pauses -= 1
        gate.release()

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
        memset(&header, 0, sizeof(header))
        self.inspect(_copy_header, &header, False)
        return {"head": header.head, "tail": header.tail, "stale_updates": header.stale_updates,
                "silent_resets": header.silent_resets,
                "max_priority": header.max_priority, "max_mass": header.max_mass}

    def usage(self):
        """The live rows, and the frames that each key has in use, as of one moment."""
        cdef uint32_t[2 * MAX_FIELDS] frames
        rows = self.inspect(_count_slots, frames, False)
        return rows, [frames[key] for key in range(self.ring.key_count)]

    @property
    def packed(self):
        """Whether each key's frames are compressed."""
        return [self.ring.keys[key].chunks != NULL for key in range(self.ring.key_count)]

    @property
    def nbytes(self):
        cdef uint32_t[2 * MAX_FIELDS] used
        total = self.bytes_for(self.inspect(_count_slots, used, False), [])
        for pool in range(self.ring.pool_count):
            total += used[pool] * (self.ring.keys[pool].slot_bytes + sizeof(uint32_t))
        return total

    def bytes_for(self, rows, frames):
        """The memory that so many rows, and so many whole frames of each key, take."""
        total = rows * self.ring.stride + sum(
            [count * (key.frame_bytes + sizeof(uint32_t)) for count, key in zip(frames, self.keys)])
        return total if self.alpha is None else total + rows * sizeof(double) * 8 // 7

    @property
    def random_state(self):
        """The seed and the place in the stream, as plain integers."""
        cdef Stream stream = Stream([0, 0, 0, 0])
        cdef (Stream*)[2] copy = [&stream, &self.stream]
        self.inspect(_copy_stream, copy, False)
        return {"entropy": self._seed.entropy, "spawn_key": list(self._seed.spawn_key),
                "forks": self._forks, "words": list(stream.words)}
