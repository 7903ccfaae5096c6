"""Copies indexed frames into batches. It knows only addresses, so it serves any array."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport SIZE_MAX, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ..store.packed cimport Packed, packed_at, warm_chunks
from ..store.prefetch cimport CACHED_SAMPLES, prefetch_span
from ..store.region cimport request_pages
from ..store.slots cimport NO_SLOT, Slots
from ..store.states cimport MAX_DEPTH
from ..values.format cimport Format
from .fetch_jpegs cimport JpegFetch, fetch_jpegs, list_jpegs
from .unpack cimport (
    Unpacker,
    free_stage,
    open_unpacker,
    request_chunks,
    unpack_state,
    unpacker_bytes,
)


cdef extern from "copy.h" nogil:
    void rm_copy_prefetching(char* out, const char* source, size_t size, const char* upcoming)

cdef extern from "interleave.h" nogil:
    void rm_interleave(char* stack, const char* frames, const uint32_t* slots,
                       const uint32_t* upcoming, size_t depth, size_t unit, size_t groups)

cdef extern from "terms.h" nogil:
    void rm_join_terms(char* history, const char* frames, const uint32_t* slots,
                       const uint32_t* upcoming, size_t depth, size_t size, const size_t* terms)

cdef extern from "pool.h" nogil:
    int RM_MAX_HELPERS
    void rm_pool_init()
    int rm_pool_resize(int helpers)
    void rm_pool_run(void (*task)(void*, size_t, int) noexcept nogil, void* context, size_t count)

cdef enum:
    SHORT_FRAME = 256  # up to here a call to memcpy costs more than the copy
    BLOCK_BYTES = 1 << 16  # samples are copied in blocks, so that shared frames stay in cache
    PARALLEL_BYTES = 1 << 19  # below this, waking a helper takes as long as the copy
    UNPACKING_COST = 4  # a byte that is decompressed, in bytes that are copied
    LONGEST_RUN = 32  # of compressed states that one thread keeps together
    AHEAD_BYTES = 2048  # how far ahead of the copy its sources are prefetched

rm_pool_init()
MAX_THREADS = RM_MAX_HELPERS + 1


def resize_pool(int threads):
    """Use this many threads for large copies, the caller included. Returns the old number."""
    cdef int previous, helpers = min(max(threads - 1, 0), RM_MAX_HELPERS)
    with nogil:
        previous = rm_pool_resize(helpers)
    return previous + 1


@cython.final
@cython.internal
@cython.auto_pickle(False)
cdef class Pair:
    """The bytes of two contiguous arrays of one size, which is a multiple of `unit`."""

    cdef Py_buffer out, source

    def __cinit__(self, out, source, Py_ssize_t unit):
        PyObject_GetBuffer(out, &self.out, PyBUF_WRITABLE)
        PyObject_GetBuffer(source, &self.source, PyBUF_SIMPLE)
        if self.out.len != self.source.len or unit < 1 or self.out.len % unit:
            raise ValueError("the arrays do not fit each other")

    def __dealloc__(self):
        PyBuffer_Release(&self.out)
        PyBuffer_Release(&self.source)


def join_stacks(out, frames, size_t depth, size_t unit, size_t size):
    """Turn whole frames of `size` bytes into stacks on the last axis."""
    cdef Pair pair = Pair(out, frames, depth * size if depth <= MAX_DEPTH and unit else 0)
    cdef uint32_t[MAX_DEPTH] in_order
    cdef size_t index, stack = depth * size
    for index in range(depth):
        in_order[index] = index
    with nogil:
        for index in range(<size_t>pair.out.len // stack):
            rm_interleave(<char*>pair.out.buf + index * stack,
                          <char*>pair.source.buf + index * stack, in_order, in_order, depth, unit,
                          size // unit)


cdef inline void _copy_words(char* out, const char* source, size_t size,
                             size_t word) noexcept nogil:
    """Copy at least a word, by constant-sized words of which the last may overlap."""
    cdef size_t offset = 0, last = size - word
    while offset < last:
        memcpy(out + offset, source + offset, word)
        offset += word
    memcpy(out + last, source + last, word)


cdef inline void _copy_short(const Copy* copy, size_t start, size_t stop,
                             size_t word) noexcept nogil:
    cdef const char* base = copy.source
    cdef const uint32_t* index = copy.index
    cdef size_t frame, size = copy.format.size, stride = copy.stride
    cdef char* out = copy.out + start * size
    for frame in range(start, stop):
        _copy_words(out, base + index[frame] * stride, size, word)
        out += size


cdef void _copy_cold(const Copy* copy, size_t start, size_t stop, size_t end) noexcept nogil:
    """Short frames of a batch that is too large to have been loaded ahead."""
    cdef const char* base = copy.source
    cdef const uint32_t* index = copy.index
    cdef size_t frame, size = copy.format.size, stride = copy.stride
    cdef size_t ahead = AHEAD_BYTES // max(size, <size_t>64)
    cdef char* out = copy.out + start * size
    for frame in range(start, stop):
        if frame + ahead < end:
            prefetch_span(base + index[frame + ahead] * stride, size)
        _copy_words(out, base + index[frame] * stride, size, 32)
        out += size


cdef inline void _copy_long(const Copy* copy, size_t start, size_t stop,
                            size_t end) noexcept nogil:
    cdef const Format* format = &copy.format
    cdef size_t frame, ahead = 1 + AHEAD_BYTES // format.size
    cdef const char* source
    cdef const char* upcoming
    cdef char* out
    for frame in range(start, stop):
        out = copy.out + frame * format.wide_size
        source = upcoming = copy.source + copy.index[frame] * copy.stride
        if frame + ahead < end:
            upcoming = copy.source + copy.index[frame + ahead] * copy.stride
        if format.widen != NULL:
            prefetch_span(upcoming, min(format.size, <size_t>AHEAD_BYTES))
            format.widen(out, source, format.items)
        else:
            rm_copy_prefetching(out, source, format.size, upcoming)


cdef inline void _copy_interleaved(const Copy* copy, size_t start, size_t stop,
                                   size_t end) noexcept nogil:
    cdef const Format* format = &copy.format
    cdef size_t ahead, frame = start
    cdef char* out
    cdef char* narrow
    while frame < stop:
        out = copy.out + frame * format.wide_size
        # Joined at the far end of its output, a stack can be widened in place.
        narrow = out + format.depth * (format.wide_size - format.size)
        ahead = frame + format.depth if frame + format.depth < end else frame
        if format.terms == NULL:
            rm_interleave(narrow, copy.source, copy.index + frame, copy.index + ahead, format.depth,
                          format.unit, format.size // format.unit)
        else:
            rm_join_terms(narrow, copy.source, copy.index + frame, copy.index + ahead, format.depth,
                          format.size, format.terms)
        if format.widen != NULL:
            format.widen(out, narrow, format.depth * format.items)
        frame += format.depth


cdef void _copy_frames(const Copy* copy, size_t start, size_t stop, size_t end) noexcept nogil:
    cdef size_t size = copy.format.size
    if copy.format.unit:
        _copy_interleaved(copy, start, stop, end)
    elif size > SHORT_FRAME or copy.format.widen != NULL:
        _copy_long(copy, start, stop, end)
    elif size >= 32 and end > CACHED_SAMPLES:
        _copy_cold(copy, start, stop, end)
    elif size >= 32:
        _copy_short(copy, start, stop, 32)
    elif size >= 16:
        _copy_short(copy, start, stop, 16)
    elif size >= 8:
        _copy_short(copy, start, stop, 8)
    elif size >= 4:
        _copy_short(copy, start, stop, 4)
    else:
        _copy_short(copy, start, stop, 1)


cdef inline void _warm_sample(const Copy* copy, size_t sample) noexcept nogil:
    cdef size_t frame
    for frame in range(sample * copy.frames, (sample + 1) * copy.frames):
        warm_chunks(copy.packed, packed_at(copy.packed, copy.index[frame])[0])


cdef inline void _copy_packed_state(const Copy* copy, size_t state,
                                    Unpacker* unpacker) noexcept nogil:
    """Straight into the batch if it can be, and else into a stage that is copied as any source."""
    cdef size_t depth = copy.format.depth
    cdef Copy staged = copy[0]
    staged.index += state * depth
    staged.out += state * depth * copy.format.wide_size
    if copy.format.widen == NULL and copy.format.unit == 0 and copy.format.size % 8 == 0:
        unpack_state(unpacker, staged.index, staged.out)
        return
    unpack_state(unpacker, staged.index, free_stage(unpacker))
    staged.source, staged.index = unpacker.last_frames, unpacker.in_order
    _copy_frames(&staged, 0, depth, depth)


cdef void _copy_packed(const Copy* first, size_t start, size_t stop, size_t end,
                       char* memory) noexcept nogil:
    cdef size_t sample, state, depth = first.format.depth
    cdef const Copy* copy
    cdef Unpacker unpacker
    open_unpacker(&unpacker, first.packed, memory)
    for sample in range(start, stop):
        copy = first
        while copy != NULL:
            if sample + 1 < end and copy.frames == depth:
                _warm_sample(copy, sample + 1)
            for state in range(sample * copy.frames // depth, (sample + 1) * copy.frames // depth):
                _copy_packed_state(copy, state, &unpacker)
            copy = copy.next_states


cdef void _request_frames(const Copy* copy, size_t count) noexcept nogil:
    """Ask for each run of neighbouring frames at once."""
    cdef const uint32_t* index = copy.index
    cdef size_t frame, run = 0
    for frame in range(count):
        run += 1
        if copy.packed != NULL:
            request_chunks(copy.packed, index[frame], index[frame - 1] if frame else NO_SLOT)
        elif frame + 1 == count or index[frame + 1] != index[frame] + 1:
            request_pages(copy.source + (index[frame] + 1 - run) * copy.stride,
                          (run - 1) * copy.stride + copy.format.size)
            run = 0


cdef void _copy_block(void* gather, size_t block, int worker) noexcept nogil:
    cdef size_t samples = (<Gather>gather).samples
    cdef size_t start = block * (<Gather>gather)._block
    cdef size_t index, stop = min(start + (<Gather>gather)._block, samples)
    cdef const Copy* copy
    for index in range((<Gather>gather)._copy_count):
        copy = (<Gather>gather)._copies + index
        if copy.packed == NULL:
            _copy_frames(copy, start * copy.frames, stop * copy.frames, samples * copy.frames)
        elif not copy.follows:
            _copy_packed(copy, start, stop, samples,
                         (<Gather>gather)._unpackers + worker * (<Gather>gather)._unpacker_bytes)


@cython.final
@cython.freelist(4)
@cython.no_gc
@cython.auto_pickle(False)
cdef class Gather:
    """The copies that fill one batch, and the scratch memory that holds their indexes."""

    @staticmethod
    cdef Gather create(size_t samples, size_t copies):
        cdef Gather gather = Gather.__new__(Gather)
        gather.samples = samples
        gather._copies = <Copy*>gather.allocate(copies * sizeof(Copy))
        return gather

    def __dealloc__(self):
        cdef void** block
        while self._jpegs != NULL:
            free(self._jpegs.bytes)
            self._jpegs = self._jpegs.next
        while self._scratch != NULL:
            block = self._scratch
            self._scratch = <void**>block[0]
            free(block)

    cdef void* scratch(self, size_t per_sample) except NULL:
        """Memory for each sample."""
        cdef bint fits = <double>per_sample * self.samples < SIZE_MAX // 2
        return self.allocate(per_sample * self.samples if fits else SIZE_MAX // 2)

    cdef void* allocate(self, size_t size) except NULL:
        """Memory that lives as long as the gather."""
        cdef void** block = NULL
        if size < SIZE_MAX // 2:
            block = <void**>malloc(2 * sizeof(void*) + size)
        if block == NULL:
            raise MemoryError(f"cannot allocate the memory for a batch of {self.samples:,}")
        block[0] = self._scratch
        self._scratch = block
        return block + 2

    cdef void add(self, const Format* format, const char* source, size_t stride,
                  const uint32_t* index, size_t values, char* out) noexcept:
        """Plan to fill `out` with `values` values a sample. `index` is read only by `run`."""
        if format.size:
            self._copies[self._copy_count] = Copy(
                format[0], source, stride, index, values * format.depth, out, NULL, NULL, False)
            self._copy_count += 1
            self.nbytes += self.samples * values * format.depth * format.wide_size

    cdef int unpack_last(self, const Slots* slots) except -1:
        """Declare that the source of the copy just added is compressed."""
        cdef Copy* last = self._copies + self._copy_count - 1
        cdef size_t index, samples = max(self.samples, <size_t>1)
        for index in range(self._copy_count - 1):
            if self._copies[index].packed == slots and self._copies[index].next_states == NULL:
                self._copies[index].next_states, last.follows = last, True
        last.packed = slots
        if unpacker_bytes(slots) > self._unpacker_bytes:  # one for each thread that may take part
            self._unpacker_bytes = unpacker_bytes(slots)
            self._unpackers = <char*>self.scratch(
                self._unpacker_bytes * min(samples, <size_t>RM_MAX_HELPERS + 1) // samples + 1)
        return 0

    cdef int add_jpegs(self, const Slots* slots, const uint32_t* index, size_t values, codec,
                       array) except -1:
        """As `add`, for an array that `decode_jpegs` fills once the read is over."""
        cdef JpegFetch* fetch = <JpegFetch*>self.allocate(sizeof(JpegFetch))
        cdef Packed* found = <Packed*>self.scratch(values * slots.depth * sizeof(Packed))
        fetch[0] = JpegFetch(slots, index, self.samples * values * slots.depth, found, NULL,
                             self._jpegs)
        self.jpeg_arrays, self._jpegs = [(codec, array), *(self.jpeg_arrays or ())], fetch
        return 0

    cdef int decode_jpegs(self) except -1:
        cdef const JpegFetch* fetch = self._jpegs
        cdef dict work = {}
        for codec, array in self.jpeg_arrays:
            by_slot, arrays = work.setdefault(codec, ({}, []))
            arrays.append((array, list_jpegs(fetch, by_slot)))
            fetch = fetch.next
        for codec, (_, arrays) in work.items():
            codec.fill(arrays)
        return 0

    cdef void run(self) noexcept nogil:
        if self.nbytes == 0:
            return
        self._block = 1 + BLOCK_BYTES // (self.nbytes // self.samples)
        if self._unpacker_bytes:  # each block decompresses its first state whole
            self._block = max(self._block, min(self.run_length, <size_t>LONGEST_RUN))
        cdef size_t block, blocks = (self.samples + self._block - 1) // self._block
        if self.nbytes * (UNPACKING_COST if self._unpacker_bytes else 1) >= PARALLEL_BYTES:
            rm_pool_run(_copy_block, <void*>self, blocks)
        else:
            for block in range(blocks):
                _copy_block(<void*>self, block, 0)


cdef void run_gather(void* gather, bint requests_pages) noexcept nogil:
    """Requests start every read from the disk at once. Page faults would make them one by one."""
    cdef const Copy* copy = (<Gather>gather)._copies
    for _ in range((<Gather>gather)._copy_count if requests_pages else 0):
        _request_frames(copy, (<Gather>gather).samples * copy.frames)
        copy += 1
    if (<Gather>gather)._jpegs != NULL:
        fetch_jpegs((<Gather>gather)._jpegs, requests_pages)
    (<Gather>gather).run()
