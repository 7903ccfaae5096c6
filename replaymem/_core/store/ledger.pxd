# Notes how far each remote writer's rows have been stored, so that none is stored twice.
#
# A receipt moves with the ring's head, so it is right wherever a writer is killed, and a save has
# both as of one instant. Needs the ring's lock.

from libc.stdint cimport int64_t

from .lock cimport rm_order_stores
from .ring cimport Receipt, Ring


cdef inline size_t receipt_count(const Ring* ring) noexcept nogil:
    return min(<size_t>ring.header.receipts, ring.ledger_size)


cdef inline Receipt* find_receipt(const Ring* ring, int64_t writer) noexcept nogil:
    cdef size_t index
    for index in range(receipt_count(ring)):
        if ring.ledger[index].writer == writer:
            return ring.ledger + index
    return NULL


cdef inline Receipt* open_receipt(Ring* ring, int64_t writer) noexcept nogil:
    """A full ledger forgets the writer that has been silent longest."""
    cdef Receipt* receipt = find_receipt(ring, writer)
    cdef size_t index, count = receipt_count(ring)
    if receipt != NULL:
        return receipt
    receipt = ring.ledger + count % ring.ledger_size
    for index in range(count if count == ring.ledger_size else 0):
        if ring.ledger[index].head < receipt.head:
            receipt = ring.ledger + index
    receipt.writer = 0
    rm_order_stores()
    receipt.next = receipt.head = 0
    rm_order_stores()
    receipt.writer = writer
    rm_order_stores()
    ring.header.receipts = min(count + 1, ring.ledger_size)
    return receipt


cdef inline void begin_receiving(Ring* ring, Receipt* receipt, int64_t first) noexcept nogil:
    """The rows that are appended from now on are the writer's, from its id `first`."""
    ring.header.writer_lead = first - ring.header.head
    rm_order_stores()
    ring.header.receiving = receipt - ring.ledger + 1
    rm_order_stores()


cdef inline void settle_receipt(Ring* ring) noexcept nogil:
    """After the last of those rows, or after their writer's death."""
    cdef size_t index = ring.header.receiving - 1
    if index < receipt_count(ring):
        ring.ledger[index].next = ring.header.head + ring.header.writer_lead
        ring.ledger[index].head = ring.header.head
    rm_order_stores()
    ring.header.receiving = 0
    rm_order_stores()
