# A sum tree over ring positions, eight children to a cache line.
#
# Parents are always recomputed from their children, so sums never drift and the tree
# is a function of its leaves alone. Needs the ring's lock.

from libc.float cimport DBL_MIN
from libc.math cimport pow
from libc.stdint cimport uint32_t

cdef extern from * nogil:
    """
    static inline double rm_sum_of_eight(const double *node) {
        typedef double two __attribute__((vector_size(16), aligned(8), may_alias));
        const two *pairs = (const two *)node;
        two sum = (pairs[0] + pairs[2]) + (pairs[1] + pairs[3]);
        return sum[0] + sum[1];
    }
    """
    double _sum "rm_sum_of_eight"(const double* node) noexcept
    const double MAX_MASS "1e290"  # a full ring of them still has a finite sum

cdef enum:
    FAN = 8
    MAX_LEVELS = 12

cdef struct Tree:
    int height  # 0 when there is no tree
    (double*)[MAX_LEVELS] levels  # the leaves first, the root last

# The positions whose leaves may have mass: `count` from `start`, around the ring.
cdef struct Arc:
    size_t start, count, capacity
    size_t begun  # a writer that died may have left mass in so many more


cdef inline double mass_of(double priority, double alpha) noexcept nogil:
    return max(pow(priority, alpha), DBL_MIN) if priority else 0


cdef inline double priority_of(double mass, double kept, double alpha,
                               double largest) noexcept nogil:
    """`kept`, if it gives this mass. A writer may have died between the two, or kept none."""
    if kept >= 0 and mass_of(kept, alpha) == mass:
        return kept
    return min(pow(mass, 1 / alpha), largest) if alpha else mass * largest


cdef inline bint has_leaves(const Tree* tree) noexcept nogil:
    return tree.height != 0


cdef inline double total_mass(const Tree* tree) noexcept nogil:
    return tree.levels[tree.height - 1][0]


cdef inline void lay_out_tree(Tree* tree, double* nodes, size_t width) noexcept nogil:
    """Place the levels in `nodes`, from that of `width` leaves up."""
    tree.height = 0
    while True:
        tree.levels[tree.height] = nodes
        tree.height += 1
        if width == 1:
            return
        width = (width + FAN - 1) // FAN
        nodes += width * FAN


cdef inline void refresh_leaves(Tree* tree, uint32_t* leaves, size_t count) noexcept nogil:
    """Recompute the ancestors of the given leaves. Overwrites `leaves`."""
    cdef int level
    cdef size_t index, width
    cdef uint32_t parent
    cdef double* children
    cdef double* parents
    for level in range(1, tree.height):
        children, parents = tree.levels[level - 1], tree.levels[level]
        width = (parents - children) // FAN
        if width < count:  # near the root, the whole level is less work
            for index in range(width):
                parents[index] = _sum(children + index * FAN)
            continue
        for index in range(count):
            parent = leaves[index] // FAN
            leaves[index] = parent
            parents[parent] = _sum(children + <size_t>parent * FAN)


cdef inline void refresh_range(Tree* tree, size_t start, size_t stop) noexcept nogil:
    """Recompute the ancestors of the leaves in [start, stop)."""
    cdef int level
    cdef size_t parent
    for level in range(1, tree.height):
        start = start // FAN
        stop = (stop + FAN - 1) // FAN
        for parent in range(start, stop):
            tree.levels[level][parent] = _sum(tree.levels[level - 1] + parent * FAN)


cdef inline void set_mass(Tree* tree, uint32_t leaf, double mass) noexcept nogil:
    tree.levels[0][leaf] = mass
    refresh_leaves(tree, &leaf, 1)


cdef inline bint _meets(const Arc* arc, size_t first, size_t stop, size_t more) noexcept nogil:
    """Whether the arc, made longer by `more`, has a position from `first` up to `stop`."""
    cdef size_t end = arc.start + arc.count + more
    return (first < end and arc.start < stop) or first + arc.capacity < end


cdef inline bint _mend(Tree* tree, const Arc* arc, int level, size_t node,
                       bint everywhere) noexcept nogil:
    cdef double* entry = tree.levels[level] + node
    cdef size_t child, first = node << 3 * level, stop = (node + 1) << 3 * level
    cdef double mass = 0
    if first >= arc.capacity:
        pass
    elif level == 0:
        if _meets(arc, first, stop, 0):
            mass = entry[0]
    elif everywhere or entry[0] != 0 or stop >= arc.capacity or _meets(arc, first, stop, arc.begun):
        for child in range(node * FAN, (node + 1) * FAN):
            if not _mend(tree, arc, level - 1, child, everywhere):
                return False
        mass = _sum(tree.levels[level - 1] + node * FAN)
    if entry[0] != mass:  # a store would make a file's page dirty
        entry[0] = mass
    return level != 0 or 0 <= mass <= MAX_MASS


cdef inline bint mend_tree(Tree* tree, Arc arc, bint everywhere) noexcept nogil:
    """Empty the leaves outside the arc, and recompute the sums. False if a leaf is no mass.

    A writer that dies leaves stray mass only in the `begun` leaves, or under a sum that is not 0.
    So unless it is told to look `everywhere`, the cost follows the arc and not the capacity.
    """
    return _mend(tree, &arc, tree.height - 1, 0, everywhere)
