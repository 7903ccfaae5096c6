# A ring's two gates. A pause holds one, and writers wait at it. A save holds the other.
#
# The gates of a private ring are plain locks, and those of a shared one locks on its file, which
# end with their process. Unlike a mutex, either may be released by another thread than took it, as
# when a worker finishes a generator. No Python runs here, so no signal's handler interrupts it.

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EINTR
from libc.stdint cimport int64_t

from .journal cimport mark_read
from .lock cimport rm_lock_byte
from .ring cimport Ring

import os
import threading

from ..._os.processes import link_to

cdef enum:
    PAUSE_GATE, SAVE_GATE

cdef enum:  # what a pause has been used for so far, which matters only under a rate limit
    UNUSED, READ, DRAWN

cdef object this_thread = threading.local()
cdef set all_holds = set()  # of every thread, for a forked child to let go of


cdef int64_t _count_pauses(Ring* ring, void* depth) noexcept nogil:
    """Only the gate's holder has any, so those that a dead process left are forgotten."""
    ring.header.pauses = (<size_t*>depth)[0]
    return 0


cdef tuple new_gates(file):
    """A file is named by its inode, since a process may have several engines for it."""
    if file is None:
        return threading.Lock(), threading.Lock()
    status = os.fstat(file.descriptor)
    return (status.st_dev, status.st_ino, PAUSE_GATE), (status.st_dev, status.st_ino, SAVE_GATE)


cdef dict holds_of_this_thread():
    """By gate."""
    return this_thread.__dict__.setdefault("holds", {})


cdef bint is_held_here(Engine engine, int which) except -1:
    return engine._gates[which] in holds_of_this_thread()


cdef bint _lock_file(int descriptor, int byte, bint waits) except -1:
    cdef int error = EINTR
    while error == EINTR:
        PyErr_CheckSignals()
        with nogil:
            error = rm_lock_byte(descriptor, byte, True, waits)
    if error and (waits or error != EAGAIN):
        raise OSError(error, f"{os.strerror(error)}: cannot lock the buffer's file")
    return not error


@cython.final
@cython.internal
@cython.no_gc
@cython.auto_pickle(False)
cdef class Hold:
    """A thread's possession of a gate, which it may take again."""

    cdef object _gate, _descriptor
    cdef int _which
    cdef dict _home
    cdef size_t depth  # 0 once it has ended
    cdef int use

    cdef bint _take(self, Engine engine, int which, bint waits) except -1:
        self._gate, self._which, self._home = engine._gates[which], which, holds_of_this_thread()
        all_holds.add(self)
        try:
            if engine.file is None:
                self.depth = self._gate.acquire(waits)
            else:  # opened anew, since every copy of a descriptor shares its locks
                self._descriptor = os.open(link_to(engine.file.descriptor), os.O_RDWR)
                self.depth = _lock_file(self._descriptor, which, waits)
        finally:
            if self.depth:
                self._home[self._gate] = self
            else:
                self.forget()
        return self.depth

    cdef int release(self) except -1:
        if self.depth != 1:
            self.depth -= self.depth != 0
            return 0
        del self._home[self._gate]
        if self._descriptor is None:
            self._gate.release()
        else:  # closing would not be enough: a child that is starting has the descriptor too
            rm_lock_byte(self._descriptor, self._which, False, False)
        return self.forget()

    cdef int forget(self) except -1:
        descriptor, self._descriptor, self.depth = self._descriptor, None, 0
        all_holds.discard(self)
        if descriptor is not None:
            os.close(descriptor)
        return 0


cdef Hold take_gate(Engine engine, int which, bint waits):
    """None if it would have had to wait."""
    cdef Hold hold = holds_of_this_thread().get(engine._gates[which])
    if hold is not None:
        hold.depth += 1
        return hold
    hold = Hold.__new__(Hold)
    if not hold._take(engine, which, waits):
        return None
    if which == PAUSE_GATE:
        engine.ring.header.pauses = 0  # any that is left is of a process that died
    return hold


cdef Hold pause_of_this_thread(Engine engine):
    if not engine.ring.header.pauses:
        return None
    return holds_of_this_thread().get(engine._gates[PAUSE_GATE])


cdef int note_use_of_pause(Engine engine, int use) except -1:
    cdef Hold pause = pause_of_this_thread(engine)
    if pause is not None:
        pause.use = max(pause.use, use)
    return 0


cdef size_t lift_pause(Engine engine, Hold pause) except 0:
    """Let writers in. Returns the depth to `resume_pause` at."""
    cdef size_t depth = pause.depth
    engine.ring.header.pauses, pause.depth = 0, 1
    pause.release()
    return depth


cdef int resume_pause(Engine engine, Hold pause, size_t depth) except -1:
    pause._take(engine, PAUSE_GATE, True)
    pause.depth = depth
    try:
        engine.peek(_count_pauses, &depth)
    except BaseException:
        lift_pause(engine, pause)
        raise
    return 0


cdef int end_abandoned_save(Engine engine) except -1:
    """If nobody holds the save's gate, the process that was saving has died."""
    cdef Hold hold = take_gate(engine, SAVE_GATE, False)
    return 0 if hold is None else _let_go(engine, hold)


cdef int forget_holds() except -1:
    """In a forked child, which starts with no pause and no save."""
    holds_of_this_thread().clear()
    for hold in list(all_holds):
        (<Hold>hold).forget()
    return 0


@cython.final
@cython.internal
@cython.no_gc  # or the collector could take it apart before it lets go
@cython.auto_pickle(False)
cdef class Holding:
    """Holds a gate during a `with` block.

    It also lets go when it is dropped, since Python 3.14 may raise `KeyboardInterrupt` after
    `__enter__` and then never call `__exit__`.
    """

    cdef Engine _engine
    cdef int _which
    cdef list _holds  # one for each block that is under way

    def __cinit__(self, Engine engine not None, int which):
        self._engine, self._which, self._holds = engine, which, []

    def __enter__(self):
        cdef Hold hold = take_gate(self._engine, self._which, True)
        try:
            if self._which == PAUSE_GATE:
                self._engine.peek(_count_pauses, &hold.depth)
        except BaseException:
            hold.release()
            raise
        self._holds.append(hold)

    def __exit__(self, *exception):
        if self._holds:
            _let_go(self._engine, self._holds.pop())

    def __dealloc__(self):
        while self._holds:
            _let_go(self._engine, self._holds.pop())


cdef int _let_go(Engine engine, Hold hold) except -1:
    """It takes no lock, so that nothing can hold it up. Either change is one store."""
    if hold.depth and hold._which == PAUSE_GATE:
        engine.ring.header.pauses -= 1
    elif hold.depth == 1:
        mark_read(&engine.ring, engine.ring.header.saving.stop)
    return hold.release()
