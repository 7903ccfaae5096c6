cimport numpy as cnp

# Converts `count` values; returns nonzero if a finite one became infinite.
ctypedef int (*Kernel)(char* out, const char* source, size_t count) noexcept nogil

cdef Kernel narrowing(int source_type, int stored_type) noexcept nogil
cdef Kernel widening(cnp.dtype stored, cnp.dtype wide) noexcept
cdef bint vector_kernels_chosen() noexcept nogil
