# A sum tree over ring positions, eight children to a cache line.
#
# Parents are always recomputed from their children, so sums never drift and the tree
# is a function of its leaves alone. Needs the ring's lock.

from libc.stdint cimport uint32_t

cdef extern from *:
    const double MAX_MASS "1e290"  # a full ring of them still has a finite sum

cdef enum:
    MAX_LEVELS = 12

cdef struct Tree:
    int height  # 0 when there is no tree
    (double*)[MAX_LEVELS] levels  # the leaves first, the root last

cdef size_t lay_out_tree(Tree* tree, double* nodes, size_t leaves) noexcept nogil
cdef void refresh_leaves(Tree* tree, uint32_t* leaves, size_t count) noexcept nogil
cdef void refresh_range(Tree* tree, size_t start, size_t stop) noexcept nogil
cdef void find_leaves(const Tree* tree, double* targets, uint32_t* out,
                      size_t count) noexcept nogil


cdef inline double total_mass(const Tree* tree) noexcept nogil:
    return tree.levels[tree.height - 1][0]


cdef inline void set_mass(Tree* tree, uint32_t leaf, double mass) noexcept nogil:
    tree.levels[0][leaf] = mass
    refresh_leaves(tree, &leaf, 1)
