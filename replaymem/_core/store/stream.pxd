from libc.stdint cimport uint32_t, uint64_t


# xoshiro256++. Any state but all zeros will do.
cdef struct Stream:
    uint64_t[4] words


cdef inline uint64_t _rotate(uint64_t value, int bits) noexcept nogil:
    return value << bits | value >> (64 - bits)


cdef inline uint64_t next_bits(Stream* stream) noexcept nogil:
    cdef uint64_t* words = stream.words
    cdef uint64_t result = _rotate(words[0] + words[3], 23) + words[0]
    cdef uint64_t shifted = words[1] << 17
    words[2] ^= words[0]
    words[3] ^= words[1]
    words[1] ^= words[2]
    words[0] ^= words[3]
    words[2] ^= shifted
    words[3] = _rotate(words[3], 45)
    return result


cdef inline uint32_t next_below(Stream* stream, uint32_t bound) noexcept nogil:
    """Exactly uniform on [0, bound), by multiplication and a rare rejection."""
    cdef uint64_t product = (next_bits(stream) >> 32) * bound
    if <uint32_t>product < bound:
        while <uint32_t>product < (<uint64_t>1 << 32) % bound:
            product = (next_bits(stream) >> 32) * bound
    return product >> 32


cdef inline double next_fraction(Stream* stream) noexcept nogil:
    """Uniform on [0, 1)."""
    return (next_bits(stream) >> 11) * (1.0 / 9007199254740992.0)
