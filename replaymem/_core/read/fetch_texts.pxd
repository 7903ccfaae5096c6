# Gives a batch its texts. Their bytes are copied under the lock, as the rows are chosen, since a
# text may go as soon as that is released. They are decoded afterwards.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free, realloc
from libc.string cimport memset

from ..store.engine cimport Engine
from ..store.ring cimport MAX_FIELDS, PAUSED, Operation, Ring, text_of
from ..store.texts cimport Text, join_text, text_at
from ..values.columns cimport Column
from ..values.shapes cimport data, item_count
from .gather cimport Gather, run_gather

cdef enum:
    MOST_SEEN = 1 << 16

cdef struct Found:
    uint32_t slot, size
    size_t first  # the entry whose bytes were copied; an earlier one, if that has the same text

cdef struct Fetch:
    Operation resolve
    void* request
    const uint32_t* positions
    size_t rows
    int count
    int[MAX_FIELDS] columns
    Found* found  # by column and then by row
    size_t* seen  # by the low bits of a slot, 1 + the last entry that was copied for one
    size_t mask
    char* bytes
    size_t used, room
    bint has_failed


cdef inline bint _copy_column(const Ring* ring, Fetch* fetch, int column,
                              Found* found) noexcept nogil:
    cdef const Text* text
    cdef size_t* seen
    cdef char* larger
    cdef size_t row
    cdef uint32_t slot
    memset(fetch.seen, 0, (fetch.mask + 1) * sizeof(size_t))
    for row in range(fetch.rows):
        slot = text_of(ring, fetch.positions[row], column)
        seen = fetch.seen + (slot & fetch.mask)
        if seen[0] and found[seen[0] - 1].slot == slot:
            found[row] = found[seen[0] - 1]
            continue
        text = text_at(ring.texts, slot)
        found[row], seen[0] = Found(slot, text.size, row), row + 1
        if fetch.used + text.size >= fetch.room:
            fetch.room = 2 * (fetch.used + text.size) + 512
            larger = <char*>realloc(fetch.bytes, fetch.room)
            if larger == NULL:
                fetch.room = 0
                return False
            fetch.bytes = larger
        join_text(ring.texts, text, fetch.bytes + fetch.used)
        fetch.used += text.size
    return True


cdef inline int64_t _resolve_and_copy(Ring* ring, void* pointer) noexcept nogil:
    cdef Fetch* fetch = <Fetch*>pointer
    cdef int64_t oldest = fetch.resolve(ring, fetch.request)
    cdef int index
    fetch.used, fetch.has_failed = 0, False
    for index in range(fetch.count if oldest >= 0 else 0):
        fetch.has_failed |= not _copy_column(ring, fetch, fetch.columns[index],
                                             fetch.found + index * fetch.rows)
    return oldest


cdef inline int _decode(const Fetch* fetch, list arrays) except -1:
    cdef const Found* found = fetch.found
    cdef const char* source = fetch.bytes
    cdef PyObject** out
    cdef PyObject* old
    cdef size_t row
    cdef int index
    if fetch.has_failed:
        raise MemoryError("not enough memory for the batch's texts")
    for index in range(fetch.count):
        out = <PyObject**>data(<cnp.ndarray>arrays[fetch.columns[index]])
        for row in range(fetch.rows):
            if found.first == row:
                text = PyUnicode_DecodeUTF8(source, found.size, "surrogatepass")
                source += found.size
            else:
                text = <object>out[found.first]
            Py_INCREF(text)
            old, out[row] = out[row], <PyObject*>text
            Py_XDECREF(old)
            found += 1
    return 0


cdef inline int64_t read_with_texts(Engine engine, Operation resolve, void* request, Gather gather,
                                    bint slow) except? PAUSED:
    """As `Engine.read`, for a gather that has `text_arrays`."""
    cdef Fetch fetch
    cdef int64_t oldest
    cdef int index
    fetch.resolve, fetch.request, fetch.positions = resolve, request, gather.positions
    fetch.count = 0
    for index in range(engine.ring.column_count):
        if gather.text_arrays[index] is not None and (<Column>engine.row_columns[index]).is_text:
            fetch.rows = item_count(<cnp.ndarray>gather.text_arrays[index])
            fetch.columns[fetch.count] = index
            fetch.count += 1
    fetch.mask, fetch.bytes, fetch.room = 63, NULL, 0
    while fetch.mask < min(fetch.rows, <size_t>MOST_SEEN - 1):
        fetch.mask = 2 * fetch.mask + 1
    fetch.seen = <size_t*>gather.allocate((fetch.mask + 1) * sizeof(size_t))
    fetch.found = <Found*>gather.allocate(fetch.count * fetch.rows * sizeof(Found))
    try:
        oldest = engine.read(_resolve_and_copy, &fetch, run_gather, <void*>gather, slow)
        if oldest >= 0:
            _decode(&fetch, gather.text_arrays)
        return oldest
    finally:
        free(fetch.bytes)
