# Searches the sum tree. A batch moves through it a level at a time. Needs the ring's lock.

from libc.stdint cimport uint32_t

from .prefetch cimport drops_prefetches, prefetch, touch
from .tree cimport FAN, Tree


cdef extern from "descend.h" nogil:
    size_t rm_descend(const double*, const double* below, double* targets, uint32_t* out, size_t)

cdef enum:
    COLD_LEVELS = 3  # those above stay in cache


cdef inline uint32_t _turn(double* target, double left, double right) noexcept nogil:
    """1 to go right. Never into a side with no mass, even if rounding put the target past it."""
    cdef uint32_t side = (target[0] >= left) & (right > 0)  # no branch: it could not be predicted
    cdef double[2] passed = [0, left]
    target[0] -= passed[side]
    return side


cdef inline void _descend(const double* level, const double* below, double* targets, uint32_t* out,
                          size_t count) noexcept nogil:
    cdef const double* node
    cdef size_t index
    for index in range(count):
        node = level + <size_t>out[index] * FAN
        out[index] = out[index] * FAN + 4 * _turn(
            targets + index, (node[0] + node[1]) + (node[2] + node[3]),
            (node[4] + node[5]) + (node[6] + node[7]))
    for index in range(count):
        node = level + out[index]
        out[index] += 2 * _turn(targets + index, node[0] + node[1], node[2] + node[3])
    for index in range(count):
        node = level + out[index]
        out[index] += _turn(targets + index, node[0], node[1])
        if below != NULL:
            prefetch(below + <size_t>out[index] * FAN)


cdef inline void find_leaves(const Tree* tree, double* targets, uint32_t* out,
                             size_t count) noexcept nogil:
    """Find the leaf at each cumulative mass. The tree must have mass. Overwrites `targets`.

    Short passes over the whole batch let the processor overlap the searches.
    """
    cdef int level
    cdef size_t index, done
    cdef const double* below
    for index in range(count):
        out[index] = 0
    for level in reversed(range(tree.height - 1)):
        for index in range(count if level < COLD_LEVELS and drops_prefetches() else 0):
            touch(tree.levels[level] + <size_t>out[index] * FAN)
        below = tree.levels[level - 1] if 0 < level <= COLD_LEVELS else NULL
        done = rm_descend(tree.levels[level], below, targets, out, count)
        _descend(tree.levels[level], below, targets + done, out + done, count - done)
