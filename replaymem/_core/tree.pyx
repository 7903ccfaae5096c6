"""The sum tree behind prioritized sampling. Batches move through it a level at a time."""

from libc.stdint cimport uint32_t

from .prefetch cimport prefetch

cdef enum:
    FAN = 8


cdef size_t lay_out_tree(Tree* tree, double* nodes, size_t leaves) noexcept nogil:
    """Place the levels in zeroed `nodes`, if given. Returns the bytes that they need."""
    cdef size_t used = 0, width = leaves
    tree.height = 0
    while True:
        if nodes != NULL:
            tree.levels[tree.height] = nodes + used
        tree.height += 1
        used += (width + FAN - 1) // FAN * FAN
        if width == 1:
            return used * sizeof(double)
        width = (width + FAN - 1) // FAN


cdef inline double _sum(const double* node) noexcept nogil:
    return (((node[0] + node[4]) + (node[2] + node[6]))
            + ((node[1] + node[5]) + (node[3] + node[7])))


cdef void refresh_leaves(Tree* tree, uint32_t* leaves, size_t count) noexcept nogil:
    """Recompute the ancestors of the given leaves. Overwrites `leaves`."""
    cdef int level
    cdef size_t index
    cdef uint32_t parent
    for level in range(1, tree.height):
        for index in range(count):
            parent = leaves[index] // FAN
            leaves[index] = parent
            tree.levels[level][parent] = _sum(tree.levels[level - 1] + <size_t>parent * FAN)


cdef void refresh_range(Tree* tree, size_t start, size_t stop) noexcept nogil:
    """Recompute the ancestors of the leaves in [start, stop)."""
    cdef int level
    cdef size_t parent
    for level in range(1, tree.height):
        start = start // FAN
        stop = (stop + FAN - 1) // FAN
        for parent in range(start, stop):
            tree.levels[level][parent] = _sum(tree.levels[level - 1] + parent * FAN)


cdef inline uint32_t _choose_child(const double* node, double* target) noexcept nogil:
    """The child that `target` falls in, which has mass; `target` becomes an offset in it."""
    cdef double[FAN + 1] before
    cdef uint32_t index, child = 0
    before[0] = 0
    for index in range(<uint32_t>FAN):
        before[index + 1] = before[index] + node[index]
        child += before[index + 1] <= target[0]
    if child == FAN:  # rounding put the target at the very top
        child -= 1
        while child and node[child] == 0:
            child -= 1
    target[0] -= before[child]
    return child


cdef void find_leaves(const Tree* tree, double* targets, uint32_t* out,
                      size_t count) noexcept nogil:
    """Find the leaf at each cumulative mass. The tree must have mass. Overwrites `targets`."""
    cdef int level
    cdef size_t index, first
    for index in range(count):
        out[index] = 0
    for level in reversed(range(tree.height - 1)):
        for index in range(count):
            first = <size_t>out[index] * FAN
            out[index] = first + _choose_child(tree.levels[level] + first, targets + index)
            if level:
                prefetch(tree.levels[level - 1] + <size_t>out[index] * FAN)
