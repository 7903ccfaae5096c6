# What the two ends of a link ask of their rings, besides adding.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from ..store.ledger cimport find_receipt, open_receipt, receipt_count
from ..store.ring cimport REFUSED, Receipt, Ring

cdef struct Closing:
    size_t count
    const int64_t* envs
    const int64_t* ids


cdef inline int64_t look_up_receipt(Ring* ring, void* request) noexcept nogil:
    """Fills in that of the request's writer, or refuses."""
    cdef const Receipt* found = find_receipt(ring, (<Receipt*>request).writer)
    if found == NULL:
        return REFUSED
    (<Receipt*>request)[0] = found[0]
    return 0


cdef inline int64_t open_spare_receipt(Ring* ring, void* writer) noexcept nogil:
    if receipt_count(ring) < ring.ledger_size:
        open_receipt(ring, (<int64_t*>writer)[0])
    return 0


cdef inline int64_t hold_rows(Ring* ring, void* request) noexcept nogil:
    """An outbox keeps its own receipt. Returns the oldest id that it can still hold."""
    cdef Receipt* receipt = open_receipt(ring, (<Receipt*>request).writer)
    if ring.header.head == 0:
        ring.header.tail = ring.header.head = (<Receipt*>request).next
    receipt.next = max((<Receipt*>request).next, ring.header.tail)
    ring.unsent = &receipt.next
    ring.header.max_priority = INFINITY  # which marks the rows that were given none
    return receipt.next


cdef inline int64_t list_open_ids(Ring* ring, void* ids) noexcept nogil:
    """For each environment, the newest id of its open episode, or -1."""
    cdef size_t env
    cdef int64_t last
    for env in range(ring.env_count):
        last = ring.index.tracks[env + 1].open - 1
        (<int64_t*>ids)[env] = last if last >= ring.header.tail else -1
    return 0


cdef inline int64_t close_at(Ring* ring, void* request) noexcept nogil:
    """End each environment's episode, unless it has gone on from that id."""
    cdef const Closing* closing = <Closing*>request
    cdef size_t index, env
    for index in range(closing.count):
        env = closing.envs[index]
        if env < ring.env_count and ring.index.tracks[env + 1].open == closing.ids[index] + 1:
            ring.index.tracks[env + 1].open = 0
    return 0
