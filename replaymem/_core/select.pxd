# Chooses rows, as ring positions. It knows nothing of their values. Needs the ring's lock.

from libc.stdint cimport uint32_t

from .draw cimport Stream
from .engine cimport REFUSED
from .ring cimport Ring

cdef enum:
    EMPTY = REFUSED - 1
    NO_MASS = REFUSED - 2
    NO_WINDOW = REFUSED - 3

cdef struct Windows:
    size_t count, length
    bint pad
    uint32_t* positions  # count by length, PADDING past a chain's end
    uint32_t* starts  # from here on, `count` entries each
    uint32_t* pending
    double* targets

cdef int draw_rows(const Ring* ring, Stream* stream, uint32_t* out, double* targets,
                   size_t count) noexcept nogil
cdef int draw_windows(const Ring* ring, Stream* stream, Windows* windows) noexcept nogil
cdef void weigh(const Ring* ring, const uint32_t* positions, double beta, float* out,
                size_t count) noexcept nogil
cdef int window_mass(const Ring* ring, size_t length, double* out) noexcept nogil
