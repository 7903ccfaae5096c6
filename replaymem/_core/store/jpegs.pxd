# Frames that are stored as JPEG. They are encoded before a write and decoded after a read, so the
# ring keeps their bytes as key frames and never looks inside.
#
# The bytes begin with a digest of the pixels that were added, by which frames are compared.

from libc.string cimport memcpy

cdef enum:
    DIGEST_BYTES = 16

# What a write is given in place of a frame. Within one call, equal frames have equal addresses.
cdef struct Jpeg:
    const char* bytes
    size_t size


cdef inline Jpeg jpeg_at(const char* frame) noexcept nogil:
    """It need not be aligned."""
    cdef Jpeg jpeg = Jpeg(NULL, 0)
    memcpy(&jpeg, frame, sizeof(Jpeg))
    return jpeg
