# Converts `count` values; returns nonzero if a finite one became infinite.
ctypedef int (*Kernel)(char* out, const char* source, size_t count) noexcept nogil

# How one value is stored: as `depth` frames.
cdef struct Format:
    size_t depth
    size_t items, size, wide_size  # a frame's values, and its bytes stored and gathered
    size_t unit  # a frame's bytes in each run of a last-axis stack; 0 if frames lie whole
    Kernel widen  # NULL to copy
    const size_t* terms  # if not NULL, the runs differ: these are their units, and then comes a 0
