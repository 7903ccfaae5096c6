from libc.stdint cimport uint32_t

cdef enum:
    MAX_TEXT_BYTES = 1 << 20

# Converts `count` values; returns nonzero if a finite one became infinite.
ctypedef int (*Kernel)(char* out, const char* source, size_t count) noexcept nogil

# How one value is stored: as `depth` frames.
cdef struct Format:
    size_t depth
    size_t items, size, wide_size  # a frame's values, and its bytes stored and gathered
    size_t unit  # a frame's bytes in each run of a last-axis stack; 0 if frames lie whole
    Kernel widen  # NULL to copy
    const size_t* terms  # if not NULL, the runs differ: these are their units, and then comes a 0

# A text on its way in, as UTF-8.
cdef struct Encoded:
    const char* bytes
    size_t uses  # how many rows of the call have it
    uint32_t size, hash
    uint32_t slot  # once it is stored

# The texts that one call brings for a column. The last three have an entry for each row.
cdef struct NewTexts:
    size_t rows, distinct
    Encoded* each
    uint32_t* which
    uint32_t* slots  # what the rows store, once the texts are
    uint32_t* displaced  # scratch
