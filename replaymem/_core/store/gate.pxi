# Pauses, and the gate that a pause holds and writers wait at.
#
# The gate of a private ring is a plain lock, and that of a shared one a lock on its file, which
# ends with its process. Unlike a mutex, either may be released by another thread than took it, as
# when a worker finishes a generator. No Python runs here, so no signal's handler interrupts it.

cimport cython
from libc.stdint cimport int64_t

from .ring cimport Ring

import fcntl
import os
import threading

cdef object this_thread = threading.local()
cdef set all_holds = set()  # of every thread, for a forked child to let go of


cdef int64_t _count_pause(Ring* ring, void* unused) noexcept nogil:
    ring.header.pauses += 1
    return 0


cdef object new_gate(file):
    """A file is named by its inode, since a process may have several engines for it."""
    if file is None:
        return threading.Lock()
    status = os.fstat(file.descriptor)
    return status.st_dev, status.st_ino


cdef dict holds_of_this_thread():
    """By gate."""
    return this_thread.__dict__.setdefault("holds", {})


@cython.final
@cython.internal
@cython.no_gc
@cython.auto_pickle(False)
cdef class Hold:
    """A thread's possession of a gate, which it may take again."""

    cdef object _gate, _descriptor
    cdef dict _home
    cdef size_t depth  # 0 once it has ended

    cdef int _take(self, Engine engine) except -1:
        self._gate, self._home = engine._gate, holds_of_this_thread()
        all_holds.add(self)
        try:
            if engine.file is None:
                self._gate.acquire()
            else:  # opened anew, since every copy of a descriptor shares its lock
                self._descriptor = os.open(f"/proc/self/fd/{engine.file.descriptor}", os.O_RDWR)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        except BaseException:
            self.forget()
            raise
        engine.ring.header.pauses = 0  # any that is left is of a process that died
        self._home[self._gate], self.depth = self, 1
        return 0

    cdef int release(self) except -1:
        if self.depth != 1:
            self.depth -= self.depth != 0
            return 0
        descriptor, gate = self._descriptor, self._gate
        del self._home[gate]  # first, or its thread could take it again while it is released
        self.depth = 0
        if descriptor is None:
            gate.release()
        else:  # closing would not be enough: a child that is starting has the descriptor too
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        return self.forget()

    cdef int forget(self) except -1:
        descriptor, self._descriptor, self.depth = self._descriptor, None, 0
        all_holds.discard(self)
        if descriptor is not None:
            os.close(descriptor)
        return 0


cdef Hold take_gate(Engine engine):
    cdef Hold hold = holds_of_this_thread().get(engine._gate)
    if hold is None:
        hold = Hold.__new__(Hold)
        hold._take(engine)
    else:
        hold.depth += 1
    return hold


cdef int forget_holds() except -1:
    """In a forked child, which starts with no pause."""
    holds_of_this_thread().clear()
    for hold in list(all_holds):
        (<Hold>hold).forget()
    return 0


@cython.final
@cython.internal
@cython.no_gc  # or the collector could take it apart before it resumes
@cython.auto_pickle(False)
cdef class Pause:
    """Holds others' writes back during a `with` block.

    It also resumes when it is dropped, since Python 3.14 may raise `KeyboardInterrupt` after
    `__enter__` and then never call `__exit__`.
    """

    cdef Engine _engine
    cdef list _holds  # one for each block that is under way

    def __cinit__(self, Engine engine not None):
        self._engine, self._holds = engine, []

    def __enter__(self):
        cdef Hold hold = take_gate(self._engine)
        try:
            self._engine.inspect(_count_pause, NULL, False)
        except BaseException:
            hold.release()
            raise
        self._holds.append(hold)

    def __exit__(self, *exception):
        if self._holds:
            _resume(self._engine, self._holds.pop())

    def __dealloc__(self):
        while self._holds:
            _resume(self._engine, self._holds.pop())


cdef int _resume(Engine engine, Hold hold) except -1:
    if hold.depth:
        engine.ring.header.pauses -= 1
    return hold.release()
