"""Gives a ring the addresses of its parts, as a `Layout` plans them, and commits their memory."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ..values.columns cimport Column
from ..values.format cimport MAX_TEXT_BYTES
from .codec cimport OLDEST_AGE, encoding_bytes, padded
from .episodes cimport Episode, Place
from .group cimport RM_GROUP_ROWS, RM_LINK_SHIFT, Group, rm_place, rm_track
from .jpegs cimport DIGEST_BYTES, Jpeg
from .packed cimport Packed
from .region cimport (
    GROWING,
    HUGE_PAGE,
    PAGE,
    Section,
    commit,
    map_section,
    rm_region_map,
    survey,
    whole_pages,
)
from .ring cimport GROUP_ROWS, LINK_SHIFT, MAX_FIELDS, Header, Receipt, Ring, Row, Span
from .room cimport commit_slots
from .slots cimport FreeList, Slots
from .texts cimport Text
from .tracks cimport NODE_ENTRIES, Track, most_nodes
from .tree cimport lay_out_tree

from ..._os import address_space, limits
from . import layout as _layout

cnp.import_array()


cdef extern from "region.h" nogil:
    int rm_create_memory_file(const char* name)
    char* rm_region_reserve(size_t size)
    void rm_region_release(char* base, size_t size)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*,
                                void*, int, PyObject*)

cdef enum:  # the region's sections; each pool then has two, its links and its contents
    HEADER, FREE_LISTS, EXTENTS, TRACKS, ROWS, PLACES, TREE, MASS_LOG, REWRITE_LOG, UNDO, LEDGER
    FIRST_POOL

cdef tuple FIXED_SECTIONS = ("header", "free_lists", "extents", "tracks", "rows", "places", "tree",
                             "mass_log", "rewrite_log", "undo", "ledger")

assert _layout.MAX_FIELDS == MAX_FIELDS and _layout.HEADER_BYTES >= <object>sizeof(Header)
assert _layout.OLDEST_AGE == OLDEST_AGE and _layout.MAX_TEXT_BYTES == MAX_TEXT_BYTES
assert _layout.DIGEST_BYTES == DIGEST_BYTES
assert RM_GROUP_ROWS == <object>GROUP_ROWS and RM_LINK_SHIFT == <object>LINK_SHIFT
assert sizeof(rm_place) == sizeof(Place) and sizeof(rm_track) == sizeof(Track)
assert _layout.nodes_for(1000, 7) == <object>most_nodes(1000, 7)
assert _layout.SIZES == {
    "FreeList": sizeof(FreeList), "Track": sizeof(Track),
    "Place": sizeof(Place), "Episode": sizeof(Episode), "Node": NODE_ENTRIES * sizeof(uint32_t),
    "Row": sizeof(Row), "Packed": sizeof(Packed), "Text": sizeof(Text), "Receipt": sizeof(Receipt)}


def create_memory_file(bytes name not None):
    """The descriptor of a new file that lies in memory, and in no file system."""
    cdef int descriptor = rm_create_memory_file(name)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


@cython.final
@cython.auto_pickle(False)
cdef class Region:
    """Address space for sections, given as `(size, offset, number)`, none of it committed.

    It is private and zero-filled, or else it maps `file`, a `MappedFile`. It stays mapped while any
    view of it is alive.
    """

    def __cinit__(self, list sections not None, file=None):
        self._path = None if file is None else file.path
        self.backing.file = -1 if file is None else file.descriptor
        self.backing.on_disk, self._file = self._path is not None, file
        self.sections = <Section*>PyMem_Calloc(len(sections), sizeof(Section))
        if self.sections == NULL:
            raise MemoryError()
        starts, size = [], 0
        for limit, _, _ in sections:
            unit = HUGE_PAGE if limit >= 2 * HUGE_PAGE else PAGE
            starts.append((size + unit - 1) // unit * unit)
            size = starts[-1] + (limit + unit - 1) // unit * unit
        if size >= 1 << 62 or not self._find_addresses(size + 2 * HUGE_PAGE):
            raise MemoryError(f"cannot reserve {size:,} bytes of address space for the buffer"
                              f"{limits.naming_ulimits('-v')}")
        cdef char* base = self._mapping + (HUGE_PAGE - <size_t>self._mapping % HUGE_PAGE)
        for index, (limit, offset, number) in enumerate(sections):
            self.sections[index] = Section(base + <size_t>starts[index], whole_pages(limit), 0,
                                           offset, number)
        self._section_count = len(sections)

    cdef bint _find_addresses(self, size_t size) except -1:
        """Reserve them. Where that would count against a limit, only mark both their ends."""
        cdef char* first = <char*><size_t>address_space.unreserved_range(size)
        self._size, self.backing.reserved = size, first == NULL
        if self.backing.reserved:
            self._mapping = rm_region_reserve(size)
        elif not rm_region_map(first, PAGE, -1, 0, False):
            if rm_region_map(first + size - PAGE, PAGE, -1, 0, False):
                rm_region_release(first, PAGE)
            else:
                self._mapping = first
        return self._mapping != NULL

    def __dealloc__(self):
        cdef size_t index
        if self._mapping != NULL and self.backing.reserved:
            rm_region_release(self._mapping, self._size)
        elif self._mapping != NULL:  # what lies between the pieces may be another's
            rm_region_release(self._mapping, PAGE)
            rm_region_release(self._mapping + self._size - PAGE, PAGE)
            for index in range(self._section_count):
                if self.sections[index].mapped:
                    rm_region_release(self.sections[index].start, self.sections[index].mapped)
        PyMem_Free(self.sections)

    cdef object shortage(self, str outcome):
        """The exception for a commit that failed."""
        return limits.shortage(self.backing.error, self._path, outcome)

    cdef cnp.ndarray view(self, char* start, tuple shape, size_t stride, cnp.dtype dtype,
                          bint writable):
        """An array of contiguous items that lie `stride` bytes apart.

        The region exports no buffer, so NumPy cannot make a read-only view writable.
        """
        cdef cnp.npy_intp[32] dims, strides
        cdef cnp.npy_intp step = dtype.itemsize
        cdef int axis, ndim = len(shape)
        for axis in reversed(range(ndim)):
            dims[axis] = shape[axis]
            strides[axis] = step
            step *= dims[axis]
        strides[0] = stride
        Py_INCREF(dtype)
        cdef cnp.ndarray array = PyArray_NewFromDescr(
            <PyTypeObject*>cnp.ndarray, dtype, ndim, dims, strides, start,
            cnp.NPY_ARRAY_WRITEABLE if writable else 0, NULL)
        cnp.set_array_base(array, self)
        return array


cdef Region _region_for(layout, file):
    start, sections = 0 if file is None else file.offset, []
    for name in FIXED_SECTIONS:
        offset, size = layout.placement.sections[name]
        sections.append((size, start + offset, 0))
    for pool in layout.pools:
        number = 2 * layout.placement.pools[pool.name]
        sections.append((pool.reserved * _layout.LINK_BYTES, GROWING, number))
        sections.append((pool.reserved * pool.slot_bytes, GROWING, number + 1))
    cdef Region region = Region(sections, file)
    region.backing.extents = <uint64_t*>region.sections[EXTENTS].start
    region.backing.extent_room = layout.placement.sections["extents"][1] // sizeof(uint64_t)
    region.backing.first_extent = start + layout.placement.first_extent
    return region


cdef int _place_pools(Ring* ring, Region region, layout) except -1:
    cdef Slots* slots
    cdef size_t index, number
    for index, pool in enumerate(layout.pools):
        slots, number = ring.pools + index, layout.placement.pools[pool.name]
        slots.sections = region.sections + FIRST_POOL + 2 * index
        slots.free = <FreeList*>region.sections[FREE_LISTS].start + number
        slots.links, slots.contents = <uint32_t*>slots.sections[0].start, slots.sections[1].start
        slots.slot_bytes, slots.reserved = pool.slot_bytes, pool.reserved
        slots.capped = pool.most > pool.reserved
    ring.index.episodes, ring.index.nodes = ring.pools, ring.pools + 1
    ring.journal = ring.pools + ring.pool_count - 1
    return 0


cdef int _place_frames(Ring* ring, layout) except -1:
    cdef Slots* chunks = ring.frames + ring.obs_count
    cdef Slots* slots = ring.frames
    cdef Column column
    for column, chunk_bytes in zip(layout.obs_columns, layout.packing.chunk_bytes):
        slots.frame_bytes, slots.depth = column.format.size, column.format.depth
        slots.most_bytes = slots.frame_bytes
        if column.codec is not None:
            slots.is_jpeg = ring.has_jpeg = True
            slots.frame_bytes, slots.most_bytes = sizeof(Jpeg), DIGEST_BYTES + column.format.size
        elif chunk_bytes:
            slots.scratch = <char*>PyMem_Malloc(
                padded(slots.frame_bytes) + encoding_bytes(slots.frame_bytes))
            if slots.scratch == NULL:
                raise MemoryError()
        if chunk_bytes:
            slots.chunks = chunks
            chunks += 1
        slots += 1
    return 0


cdef int _place_texts(Ring* ring, layout) except -1:
    ring.is_text = <bint*>PyMem_Calloc(ring.column_count, sizeof(bint))
    if ring.is_text == NULL:
        raise MemoryError()
    for index in layout.text_columns:
        ring.is_text[index] = True
    ring.texts = ring.journal - 2
    ring.texts.chunks = ring.journal - 1
    ring.texts.capped = ring.texts.chunks.capped = True  # one call may bring any number
    return 0


cdef Region place_ring(Ring* ring, layout, file):
    """Fill in a zeroed ring. Nothing is committed."""
    cdef Region region = _region_for(layout, file)
    cdef Column column
    cdef size_t index
    ring.pools = <Slots*>PyMem_Calloc(len(layout.pools), sizeof(Slots))
    ring.columns = <Span*>PyMem_Calloc(len(layout.row_columns), sizeof(Span))
    if ring.pools == NULL or ring.columns == NULL:
        raise MemoryError()
    ring.frames, ring.pool_count = ring.pools + 2, len(layout.pools)
    ring.obs_count, ring.column_count = len(layout.obs_columns), len(layout.row_columns)
    ring.capacity, ring.env_count = layout.capacity, layout.env_count
    ring.stride = layout.packing.record_bytes
    for index, column in enumerate(layout.row_columns):
        ring.columns[index] = Span(layout.packing.column_offsets[index], column.size)
    ring.backing = &region.backing
    ring.header, ring.rows = <Header*>region.sections[HEADER].start, region.sections[ROWS].start
    ring.index.places = <Place*>region.sections[PLACES].start
    ring.index.tracks = <Track*>region.sections[TRACKS].start
    ring.index.track_count = layout.track_count
    if layout.has_plain_states and (file is None or file.index_may_lag):
        ring.group = PyMem_Malloc(sizeof(Group))
        if ring.group == NULL:
            raise MemoryError()
    if layout.prioritized:
        lay_out_tree(&ring.tree, <double*>region.sections[TREE].start, ring.capacity)
        ring.priority_offset = layout.priority_offset
        ring.mass_log = <uint32_t*>region.sections[MASS_LOG].start
        ring.mass_log_size = layout.mass_log_size
    ring.rewrite_log = <uint32_t*>region.sections[REWRITE_LOG].start
    ring.rewrite_log_size = layout.rewrite_log_size
    ring.ledger, ring.ledger_size = <Receipt*>region.sections[LEDGER].start, layout.ledger_size
    if file is not None:
        ring.undo_bytes = region.sections[UNDO].start
    _place_pools(ring, region, layout)
    _place_frames(ring, layout)
    if layout.text_columns:
        _place_texts(ring, layout)
    return region


cdef int open_fixed_sections(Region region, bint commits) except -1:
    """Commit them, or else only map them, because another process has."""
    cdef Section* section
    cdef int index
    for index in range(FIRST_POOL):
        section = region.sections + index
        if not (commit(&region.backing, section, 0, section.limit) if commits
                else map_section(&region.backing, section, section.limit)):
            raise region.shortage(
                f"the buffer needs {section.limit:,} bytes for its {FIXED_SECTIONS[index]}")
    return 0


cdef int check_pools(Ring* ring, int64_t file_size) except -1:
    """A file's tables say what to map, and a read past the file's end would raise SIGBUS."""
    cdef const Slots* slots
    cdef size_t committed
    cdef int pool
    for pool in range(ring.pool_count):
        slots = ring.pools + pool
        committed = slots.free.committed
        if not slots.free.high_water <= committed <= slots.reserved:
            raise ValueError("it claims more slots than it has room for")
        links = survey(ring.backing, slots.sections, 0)
        contents = survey(ring.backing, slots.sections + 1, 0)
        if (links.claimed < whole_pages(committed * sizeof(uint32_t))
                or contents.claimed < whole_pages(committed * slots.slot_bytes)):
            raise ValueError("its table of extents is damaged")
        if file_size < links.end:
            raise ValueError(f"it should be {links.end:,} bytes long")
    return 0


cdef int commit_pools(Ring* ring, Region region) except -1:
    """As far as they were, since a copy of a file may have holes. Adds commit the rest."""
    cdef Slots* slots
    cdef int pool
    for pool in range(ring.pool_count):
        slots = ring.pools + pool
        if not commit_slots(ring, slots, slots.free.committed):
            raise region.shortage("there is no room for the buffer's states")
    return 0


cdef void free_ring(Ring* ring) noexcept:
    cdef int pool
    for pool in range(ring.pool_count):
        PyMem_Free(ring.pools[pool].scratch)
    PyMem_Free(ring.pools)
    PyMem_Free(ring.columns)
    PyMem_Free(ring.is_text)
    PyMem_Free(ring.group)
