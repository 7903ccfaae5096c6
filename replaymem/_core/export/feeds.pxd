# Takes a block's frames of one field in turn, and stores or decodes each. It trusts nothing.

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy

from ..store.codec cimport DELTA_SIZE_BITS, OLDEST_AGE, Coded, decode, padded
from ..store.jpegs cimport DIGEST_BYTES, Jpeg
from ..store.packed cimport store_packed
from ..store.slots cimport Slots, slot_at, take_slot


cdef struct Feed:
    const char* bytes
    size_t bytes_left, frames_left, frame_bytes, most_bytes
    bint is_jpeg  # then a frame is passed on undecoded, and a read finds out if it is damaged
    const uint32_t* sizes  # NULL unless they are compressed, like the next
    const uint8_t* ages
    const uint8_t* shifts  # for each row, or NULL
    const uint8_t* bases  # for each episode, or NULL
    char* scratch  # a frame, and what decoding takes
    int age  # of the frame that the next may be a delta from, or -1


cdef inline int next_frame(Feed* feed, Coded* frame) except -1:
    frame[0] = Coded(feed.bytes, 0, 0)
    cdef size_t size = feed.frame_bytes
    if feed.sizes != NULL:
        if feed.frames_left == 0:
            raise ValueError("the rows need more frames than there are")
        size, frame.size, frame.age = feed.sizes[0], feed.sizes[0], feed.ages[0]
        feed.sizes, feed.ages = feed.sizes + 1, feed.ages + 1
        feed.frames_left -= 1
        if not 0 < size <= feed.most_bytes or frame.age > OLDEST_AGE or (
                frame.age and size >= 1 << DELTA_SIZE_BITS) or (
                feed.is_jpeg and (frame.age or size <= DIGEST_BYTES)):
            raise ValueError("a compressed frame has an impossible size or age")
        if frame.age and <int>frame.age != feed.age + 1:
            raise ValueError("its compressed frames do not follow from one another")
    if size > feed.bytes_left:
        raise ValueError("the rows need more frames than there are")
    feed.bytes, feed.bytes_left, feed.age = feed.bytes + size, feed.bytes_left - size, frame.age
    return 0


cdef inline int decode_in_scratch(Feed* feed, Coded frame) except -1:
    """A delta applies to the frame that is there, and is sound or not whatever that holds."""
    cdef char* stored = feed.scratch + padded(feed.frame_bytes)
    memcpy(stored, frame.bytes, frame.size)
    if not decode(feed.scratch, feed.frame_bytes, stored, frame.size, frame.age):
        raise ValueError("a frame does not decompress")
    return 0


cdef inline int store_next(Feed* feed, Slots* slots, uint32_t* newest, size_t count) except -1:
    """As they came, each after the one before, starting after `newest`. There must be room."""
    cdef Coded frame
    cdef uint32_t slot
    for _ in range(count):
        next_frame(feed, &frame)
        slot = take_slot(slots)
        slots.links[slot], newest[0] = newest[0], slot
        if feed.sizes == NULL:
            memcpy(slot_at(slots, slot), frame.bytes, feed.frame_bytes)
        else:
            if not feed.is_jpeg:
                decode_in_scratch(feed, frame)
            store_packed(slots, slot, frame)
    return 0


cdef inline int decode_next(Feed* feed, char* out, const char* before, size_t count) except -1:
    """Whole and side by side. `before` is the frame that the first follows."""
    cdef Coded frame
    cdef Jpeg jpeg
    for _ in range(count):
        next_frame(feed, &frame)
        if feed.is_jpeg:
            jpeg = Jpeg(frame.bytes, frame.size)
            memcpy(out, &jpeg, sizeof(Jpeg))
            out += sizeof(Jpeg)
            continue
        if frame.age:
            memcpy(feed.scratch, before, feed.frame_bytes)
        if feed.sizes != NULL:
            decode_in_scratch(feed, frame)
        memcpy(out, frame.bytes if feed.sizes == NULL else feed.scratch, feed.frame_bytes)
        before, out = out, out + feed.frame_bytes
    return 0
