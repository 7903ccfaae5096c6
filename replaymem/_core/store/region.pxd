# A region is address space in sections, each made usable from its start as it is needed.
# Addresses never move. A private page is resident only once it is touched. A file's pages are
# allocated as they are committed, since touching one that has no room would raise SIGBUS.
#
# In a file, a section that grows lies in extents, which follow one another in the order that they
# were claimed. So the file is about as long as its contents. Needs the ring's lock.

from libc.errno cimport EIO, ENOMEM
from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef extern from "region.h" nogil:
    int rm_commit_private(char* start, size_t size)
    int rm_commit_file(char* start, size_t size, int file, int64_t offset, bint on_disk)
    int rm_region_map(char* start, size_t size, int file, int64_t offset, bint reserved)
    int rm_resize_file(int file, int64_t size)
    int64_t rm_file_size_limit()
    void rm_advise_huge_pages(char* start, size_t size)
    void request_pages "rm_request_pages"(const char* start, size_t size)
    long disk_reads "rm_disk_reads"()

cdef enum:
    PAGE = 1 << 16  # a multiple of every platform's page size
    HUGE_PAGE = 1 << 21
    GROWING = -1  # the offset of a section that lies in extents

cdef struct Section:
    char* start
    size_t limit  # the address space that is set aside for it
    size_t mapped  # how much of that this process can use
    int64_t offset  # in the file, or GROWING
    uint32_t number  # names a growing section in the table of extents

cdef struct Backing:
    int file  # -1 for private memory
    bint on_disk
    bint reserved  # whether the system keeps other mappings out of the unused addresses
    int error  # why the last commit failed
    # The table of extents. An entry is a size in huge pages above a section's number, so that
    # one store adds it. The first entry that is 0 ends the table.
    uint64_t* extents
    size_t extent_room
    int64_t first_extent  # its offset in the file

# What one pass over the table finds.
cdef struct Survey:
    size_t count  # of all extents
    int64_t end  # of the last one, in the file
    size_t claimed  # by the section
    int64_t offset  # of the section's byte that was asked for
    size_t run  # how many bytes follow that in the same extent, or 0 if it is in none


cdef inline size_t whole_pages(size_t size) noexcept nogil:
    cdef size_t unit = HUGE_PAGE if size >= 2 * HUGE_PAGE else PAGE
    return (size + unit - 1) // unit * unit


cdef inline bint is_metered(const Backing* backing) noexcept nogil:
    """Whether memory that is committed, and never touched, still counts against some limit."""
    return backing.file >= 0 or not backing.reserved


cdef inline Survey survey(const Backing* backing, const Section* section,
                          size_t byte) noexcept nogil:
    if section.offset != GROWING:
        return Survey(0, 0, section.limit, section.offset + byte, section.limit - byte)
    cdef Survey found = Survey(0, backing.first_extent, 0, 0, 0)
    cdef size_t size
    while (found.count < backing.extent_room and backing.extents[found.count]
           and found.end < <int64_t>1 << 62):
        size = (backing.extents[found.count] >> 32) * HUGE_PAGE
        if <uint32_t>backing.extents[found.count] == section.number:
            if found.claimed <= byte < found.claimed + size:
                found.offset = found.end + (byte - found.claimed)
                found.run = found.claimed + size - byte
            found.claimed += size
        found.count += 1
        found.end += size
    return found


cdef inline int _claim(Backing* backing, const Section* section, size_t size) noexcept nogil:
    """Lengthen the file until it holds so much of the section."""
    cdef Survey found = survey(backing, section, 0)
    if size <= found.claimed:
        return 0
    if found.count == backing.extent_room:
        return ENOMEM
    # Growing by an eighth keeps the table short. Near a limit, the rest is left to other sections.
    cdef size_t left = max(rm_file_size_limit() - found.end, 0)
    cdef size_t wanted = max(size - found.claimed, min(found.claimed, left) // 8)
    cdef uint64_t pages = (wanted + HUGE_PAGE - 1) // HUGE_PAGE
    cdef int error = rm_resize_file(backing.file, found.end + pages * HUGE_PAGE)
    if not error:
        backing.extents[found.count] = pages << 32 | section.number
    return error


cdef inline bint map_section(Backing* backing, Section* section, size_t size) noexcept nogil:
    """Let this process address the first `size` bytes. In a file, they must have been claimed."""
    cdef Survey found
    cdef char* start
    cdef size_t piece, small
    size = whole_pages(size)
    while section.mapped < size:
        start, piece, found.offset = section.start + section.mapped, size - section.mapped, 0
        if backing.file >= 0:
            found = survey(backing, section, section.mapped)
            piece = min(piece, found.run)
        if piece == 0 or size > section.limit:
            backing.error = EIO
        elif is_metered(backing):
            backing.error = rm_region_map(start, piece, backing.file, found.offset,
                                          backing.reserved)
        else:
            backing.error = rm_commit_private(start, piece)
        if backing.error:
            return False
        # A pool may stay far below its limit, and its first huge page would then be mostly waste.
        small = HUGE_PAGE - section.mapped if (
            section.offset == GROWING and backing.file < 0 and section.mapped < HUGE_PAGE) else 0
        if section.limit >= 2 * HUGE_PAGE and not backing.on_disk and piece > small:
            rm_advise_huge_pages(start + small, piece - small)
        section.mapped += piece
    return True


cdef inline bint commit(Backing* backing, Section* section, size_t held,
                        size_t size) noexcept nogil:
    """Make the first `size` bytes of a section usable, where `held` already are."""
    cdef Survey found
    if backing.file < 0:
        return map_section(backing, section, size)
    held, size = whole_pages(held), whole_pages(size)
    if size >= 2 * HUGE_PAGE:
        held -= held % HUGE_PAGE
    backing.error = _claim(backing, section, size)
    if backing.error or not map_section(backing, section, size):
        return False
    while held < size and not backing.error:
        found = survey(backing, section, held)
        backing.error = rm_commit_file(section.start + held, min(found.run, size - held),
                                       backing.file, found.offset, backing.on_disk)
        held += found.run
    return not backing.error
