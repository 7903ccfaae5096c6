cimport cython
from libc.stdint cimport uint32_t

from ..store.slots cimport Slots
from ..values.format cimport Format
from .fetch_jpegs cimport JpegFetch


cdef struct Copy:
    Format format
    const char* source
    size_t stride
    const uint32_t* index  # `frames` entries for each sample
    size_t frames
    char* out
    const Slots* packed  # if not NULL, the source is these compressed frames
    Copy* next_states  # another copy of them, made together with this one
    bint follows  # whether this is such another


@cython.final
cdef class Gather:
    cdef size_t samples, nbytes  # of the batch
    cdef size_t run_length  # if samples are consecutive steps, how many in a row
    cdef list text_arrays  # by column, if it has texts, which `read_with_texts` fills
    cdef const uint32_t* positions  # of their rows
    cdef list jpeg_arrays  # each with its codec, in the order of `_jpegs`
    cdef JpegFetch* _jpegs  # a linked list
    cdef Copy* _copies
    cdef size_t _copy_count
    cdef size_t _block  # how many samples a thread takes at a time
    cdef void** _scratch  # a linked list of what it has allocated
    cdef char* _unpackers  # where each thread decompresses, in `_unpacker_bytes` of its own
    cdef size_t _unpacker_bytes

    @staticmethod
    cdef Gather create(size_t samples, size_t copies)
    cdef void* scratch(self, size_t per_sample) except NULL
    cdef void* allocate(self, size_t size) except NULL
    cdef void add(self, const Format* format, const char* source, size_t stride,
                  const uint32_t* index, size_t values, char* out) noexcept
    cdef int unpack_last(self, const Slots* slots) except -1
    cdef int add_jpegs(self, const Slots* slots, const uint32_t* index, size_t values, codec,
                       array) except -1
    cdef int decode_jpegs(self) except -1
    cdef void run(self) noexcept nogil


cdef void run_gather(void* gather, bint requests_pages) noexcept nogil  # the engine's `Copier`
