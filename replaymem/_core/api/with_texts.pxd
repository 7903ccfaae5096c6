# Runs an add or an update whose values include texts, which knows only their slots.
#
# Under the same hold of the lock, the texts are stored before it, and those that it displaced are
# released after it. So no other write has to know of texts.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from ..store.engine cimport Engine
from ..store.journal cimport is_unread, wait_for_save
from ..store.lock cimport rm_order_stores
from ..store.packed cimport chunks_for
from ..store.ring cimport MAX_FIELDS, NO_MEMORY, PAUSED, Operation, Ring, position_of, text_of
from ..store.room cimport make_room_for_texts
from ..store.slots cimport NO_SLOT
from ..store.texts cimport hold_text, release_text
from ..values.columns cimport DETACH_BYTES, Texts
from ..values.format cimport NewTexts


cdef struct Exchange:
    Operation operation
    void* request
    size_t rows
    const int64_t* ids  # of an update, and NULL for an add
    const uint8_t* wins  # whether each is the last with its id
    int count
    (NewTexts*)[MAX_FIELDS] columns
    int[MAX_FIELDS] numbers  # of those, in the ring


cdef inline bint hold_texts(Ring* ring, NewTexts** columns, int count) noexcept nogil:
    """Fill in their `slots`. False, with nothing changed, if there is no room."""
    cdef uint64_t texts = 0, chunks = 0
    cdef NewTexts* new
    cdef size_t index
    for new in columns[:count]:
        texts += new.distinct
        for index in range(new.distinct):
            chunks += chunks_for(ring.texts, new.each[index].size)
    if not make_room_for_texts(ring, texts, chunks):
        return False
    for new in columns[:count]:
        for index in range(new.distinct):
            new.each[index].slot = hold_text(ring.texts, new.each + index)
        for index in range(new.rows):
            new.slots[index] = new.each[new.which[index]].slot
    rm_order_stores()
    return True


cdef inline uint32_t _displaced(const Ring* ring, const Exchange* exchange, int column,
                                size_t index) noexcept nogil:
    """The text that will lose a use when this row is written, or NO_SLOT."""
    cdef const uint32_t* slots = exchange.columns[column].slots
    cdef int64_t id, tail = ring.header.tail, head = ring.header.head
    if exchange.ids == NULL:
        id = head + <int64_t>index - ring.capacity
        if not tail <= id < head:
            return NO_SLOT if id < tail else slots[id - head]
    else:
        id = exchange.ids[index]
        if not (tail <= id < head and exchange.wins[index]):
            return slots[index]
    return text_of(ring, position_of(ring, id), exchange.numbers[column])


cdef inline int64_t _exchange(Ring* ring, void* pointer) noexcept nogil:
    cdef Exchange* exchange = <Exchange*>pointer
    cdef NewTexts* new
    cdef size_t index, written
    cdef uint32_t slot
    cdef int column
    for index in range(0 if exchange.ids == NULL else exchange.rows):
        if is_unread(ring, exchange.ids[index]):  # a journal would keep its slot, but not its text
            return wait_for_save(ring)
    if not hold_texts(ring, exchange.columns, exchange.count):
        return NO_MEMORY
    for column in range(exchange.count):
        for index in range(exchange.rows):
            exchange.columns[column].displaced[index] = _displaced(ring, exchange, column, index)
    cdef int64_t head = ring.header.head, result = exchange.operation(ring, exchange.request)
    written = ring.header.head - head if exchange.ids == NULL else exchange.rows * (result >= 0)
    rm_order_stores()
    for new in exchange.columns[:exchange.count]:
        for index in range(exchange.rows):
            slot = new.displaced[index] if index < written else new.slots[index]
            if slot != NO_SLOT:
                release_text(ring.texts, slot)
    return result


cdef inline int64_t write_with_texts(Engine engine, Operation operation, void* request, bint slow,
                                     list columns, const int64_t* ids,
                                     const uint8_t* wins) except? PAUSED:
    """`columns` has what was accepted for the ring's last columns, with at least one `Texts`."""
    cdef Exchange exchange
    exchange.operation, exchange.request, exchange.count = operation, request, 0
    exchange.ids, exchange.wins = ids, wins
    cdef int number = engine.ring.column_count - len(columns)
    for values in columns:
        if type(values) is Texts:
            exchange.columns[exchange.count] = &(<Texts>values).new
            exchange.numbers[exchange.count], exchange.rows = number, (<Texts>values).new.rows
            exchange.count += 1
            slow |= (<Texts>values).nbytes >= DETACH_BYTES
        number += 1
    return engine.write(_exchange, &exchange, slow)
