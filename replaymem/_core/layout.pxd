from .region cimport Region
from .ring cimport Ring


cdef Region lay_out(Ring* ring, tuple keys, tuple columns, bint prioritized, size_t eager,
                    bint masked, codec, file)
cdef int commit_rows(Ring* ring, Region region) except -1
cdef void free_layout(Ring* ring) noexcept
