cimport cython

from .ring cimport Ring

cdef enum:
    PAUSE_GATE, SAVE_GATE

cdef enum:  # what a pause has been used for so far, which matters only under a rate limit
    UNUSED, READ, DRAWN


@cython.final
cdef class Hold:
    cdef size_t depth  # 0 once it has ended
    cdef int use
    cdef object _gate, _descriptor
    cdef int _which
    cdef dict _home

    cdef int release(self) except -1
    cdef int _forget(self) except -1


@cython.final
cdef class Gates:
    cdef Ring* _ring
    cdef object _file
    cdef tuple _gates

    @staticmethod
    cdef Gates create(Ring* ring, file)
    cdef Hold held(self, int which)
    cdef Hold take(self, int which, bint waits)
    cdef bint acquire(self, Hold hold, int which, bint waits) except -1
    cdef int let_go(self, Hold hold) except -1
    cdef Hold pause(self)
    cdef int note_use_of_pause(self, int use) except -1
    cdef size_t lift_pause(self, Hold pause) except 0
    cdef int wait_for_saver(self) except -1


cdef dict holds_of_this_thread()
cdef int forget_holds() except -1
