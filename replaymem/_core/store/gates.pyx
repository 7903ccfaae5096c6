"""A ring's two gates. A pause holds one, and writers wait at it. A save holds the other.

The gates of a private ring are plain locks, and those of a shared one locks on its file, which
end with their process. Unlike a mutex, either may be released by another thread than took it, as
when a worker finishes a generator. No Python runs here, so no signal's handler interrupts it.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EINTR

from .journal cimport mark_read
from .limit cimport LONGEST_SLEEP, SAVES, rm_sleep_on
from .lock cimport rm_lock_byte
from .ring cimport Ring

import os
import threading

from ..._os.processes import link_to

cdef object this_thread = threading.local()
cdef set all_holds = set()  # of every thread, for a forked child to let go of


cdef dict holds_of_this_thread():
    """By gate."""
    return this_thread.__dict__.setdefault("holds", {})


cdef int forget_holds() except -1:
    """In a forked child, which starts with no pause and no save."""
    holds_of_this_thread().clear()
    for hold in list(all_holds):
        (<Hold>hold)._forget()
    return 0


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
@cython.no_gc
@cython.auto_pickle(False)
cdef class Hold:
    """A thread's possession of a gate, which it may take again."""

    cdef int release(self) except -1:
        if self.depth != 1:
            self.depth -= self.depth != 0
            return 0
        del self._home[self._gate]
        if self._descriptor is None:
            self._gate.release()
        else:  # closing would not be enough: a child that is starting has the descriptor too
            rm_lock_byte(self._descriptor, self._which, False, False)
        return self._forget()

    cdef int _forget(self) except -1:
        descriptor, self._descriptor, self.depth = self._descriptor, None, 0
        all_holds.discard(self)
        if descriptor is not None:
            os.close(descriptor)
        return 0


@cython.final
@cython.auto_pickle(False)
cdef class Gates:
    """They must not outlive their ring."""

    @staticmethod
    cdef Gates create(Ring* ring, file):
        """A file is named by its inode, since a process may have several engines for it."""
        cdef Gates gates = Gates.__new__(Gates)
        gates._ring, gates._file = ring, file
        if file is None:
            gates._gates = threading.Lock(), threading.Lock()
        else:
            status = os.fstat(file.descriptor)
            inode = status.st_dev, status.st_ino
            gates._gates = (inode, PAUSE_GATE), (inode, SAVE_GATE)
        return gates

    cdef Hold held(self, int which):
        """This thread's hold on it, or None."""
        return holds_of_this_thread().get(self._gates[which])

    cdef Hold take(self, int which, bint waits):
        """None if it would have had to wait."""
        cdef Hold hold = self.held(which)
        if hold is not None:
            hold.depth += 1
            return hold
        hold = Hold.__new__(Hold)
        if not self.acquire(hold, which, waits):
            return None
        if which == PAUSE_GATE:
            self._ring.header.pauses = 0  # any that is left is of a process that died
        return hold

    cdef bint acquire(self, Hold hold, int which, bint waits) except -1:
        """For a hold that is new, or that was lifted."""
        hold._gate, hold._which, hold._home = self._gates[which], which, holds_of_this_thread()
        all_holds.add(hold)
        try:
            if self._file is None:
                hold.depth = hold._gate.acquire(waits)
            else:  # opened anew, since every copy of a descriptor shares its locks
                hold._descriptor = os.open(link_to(self._file.descriptor), os.O_RDWR)
                hold.depth = _lock_file(hold._descriptor, which, waits)
        finally:
            if hold.depth:
                hold._home[hold._gate] = hold
            else:
                hold._forget()
        return hold.depth

    cdef int let_go(self, Hold hold) except -1:
        """It takes no lock, so that nothing can hold it up. Either change is one store."""
        if hold.depth and hold._which == PAUSE_GATE:
            self._ring.header.pauses -= 1
        elif hold.depth == 1:
            mark_read(self._ring, self._ring.header.saving.stop)
        return hold.release()

    cdef Hold pause(self):
        """This thread's, or None."""
        return self.held(PAUSE_GATE) if self._ring.header.pauses else None

    cdef int note_use_of_pause(self, int use) except -1:
        cdef Hold pause = self.pause()
        if pause is not None:
            pause.use = max(pause.use, use)
        return 0

    cdef size_t lift_pause(self, Hold pause) except 0:
        """Let writers in. Returns the depth to resume at."""
        cdef size_t depth = pause.depth
        self._ring.header.pauses, pause.depth = 0, 1
        pause.release()
        return depth

    cdef int wait_for_saver(self) except -1:
        """Sleep once. If nobody then holds its gate, the process that was saving has died."""
        if self.held(SAVE_GATE) is not None:
            raise RuntimeError("cannot change a buffer from inside the call that is saving it")
        with nogil:
            rm_sleep_on(self._ring.header.sleepers + SAVES, LONGEST_SLEEP)
        if self._ring.header.sleepers[SAVES]:  # nothing has woken it
            hold = self.take(SAVE_GATE, False)
            if hold is not None:
                self.let_go(hold)
        return PyErr_CheckSignals()
