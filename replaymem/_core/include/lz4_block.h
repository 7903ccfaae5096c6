/* LZ4's block format, for frames that stand alone.
 *
 * A block is a series of sequences: a token, literal bytes, and then the distance of earlier
 * bytes to repeat. The token's halves are the two lengths, and where one is 15, bytes follow that
 * are added to it, up to the first below 255. The last sequence has only literals.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    RM_HASH_BITS = 12,
    RM_TABLE_BYTES = sizeof(uint32_t) << RM_HASH_BITS,
    RM_SHORTEST_MATCH = 4,
    RM_FARTHEST_MATCH = 65535,
    RM_LAST_LITERALS = 5, /* the format's two rules for the end of a block */
    RM_LAST_MATCH_START = 12,
    RM_CODEC_SLACK = 64, /* how far past its stored bytes a codec may read or write */
};

#define rm_little_endian(word) \
    (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? (word) : __builtin_bswap64(word))

static inline uint64_t rm_word_at(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return rm_little_endian(word);
}

static inline void rm_put_word(uint8_t *bytes, uint64_t word) {
    word = rm_little_endian(word);
    memcpy(bytes, &word, sizeof word);
}

/* How many bytes from `at` on, short of `stop`, repeat those `distance` before them. */
static inline size_t rm_match_length(const uint8_t *at, size_t distance, const uint8_t *stop) {
    const uint8_t *next = at;
    for (; stop - next >= 8; next += 8) {
        uint64_t differences = rm_word_at(next) ^ rm_word_at(next - distance);
        if (differences) return next - at + __builtin_ctzll(differences) / 8;
    }
    while (next < stop && *next == *(next - distance)) next++;
    return next - at;
}

static inline uint8_t *rm_put_length(uint8_t *out, size_t length) {
    if (length < 15) return out;
    for (length -= 15; length >= 255; length -= 255) *out++ = 255;
    *out = (uint8_t)length;
    return out + 1;
}

/* Returns where it ends, or NULL if that might be past `stop`. The last has a `distance` of 0. */
static inline uint8_t *rm_put_sequence(uint8_t *out, const uint8_t *stop, const uint8_t *literals,
                                       size_t count, size_t distance, size_t length) {
    if (count + count / 255 + length / 255 + 5 > (size_t)(stop - out)) return NULL;
    length -= distance ? RM_SHORTEST_MATCH : 0;
    *out++ = (uint8_t)((count < 15 ? count : 15) << 4 | (length < 15 ? length : 15));
    out = rm_put_length(out, count);
    if (distance && count <= 8) memcpy(out, literals, 8); /* a match has as many after its start */
    else memcpy(out, literals, count);
    out += count;
    if (!distance) return out;
    out[0] = (uint8_t)distance, out[1] = (uint8_t)(distance >> 8);
    return rm_put_length(out + 2, length);
}

/* Returns the block's size, which is below `room`, or else 0. `size` is at least 16. */
static size_t rm_lz4_encode(char *block, size_t room, const char *frame, size_t size, void *table) {
    const uint8_t *first = (const uint8_t *)frame, *pending = first, *at = first + 1;
    const uint8_t *last_start = first + size - RM_LAST_MATCH_START;
    const uint8_t *last_end = first + size - RM_LAST_LITERALS;
    uint8_t *out = (uint8_t *)block, *stop = out + room - 1;
    uint32_t *seen = memset(table, 0, RM_TABLE_BYTES);
    size_t misses = 0;
    while (at <= last_start) {
        uint32_t *entry = seen + ((uint32_t)rm_word_at(at) * 0x9e3779b1u >> (32 - RM_HASH_BITS));
        size_t distance = at - first - *entry;
        *entry = (uint32_t)(at - first);
        if (distance > RM_FARTHEST_MATCH || memcmp(at, at - distance, RM_SHORTEST_MATCH)) {
            size_t step = 1 + misses++ / 32; /* hurries through noise */
            at += step < (size_t)(last_end - at) ? step : (size_t)(last_end - at);
            continue;
        }
        const uint8_t *end = at + RM_SHORTEST_MATCH;
        end += rm_match_length(end, distance, last_end);
        while (at > pending && (size_t)(at - first) > distance && at[-1] == *(at - 1 - distance))
            at--;
        out = rm_put_sequence(out, stop, pending, at - pending, distance, end - at);
        if (!out) return 0;
        pending = at = end, misses = 0;
    }
    out = rm_put_sequence(out, stop, pending, first + size - pending, 0, 0);
    return out ? (size_t)(out - (uint8_t *)block) : 0;
}

/* Past `stop` it reads one byte at most, and leaves `in` there. */
static inline size_t rm_get_length(const uint8_t **in, const uint8_t *stop, size_t length) {
    for (unsigned more = length == 15 ? 255 : 0; more == 255 && *in <= stop; length += more)
        more = *(*in)++;
    return length;
}

/* Writes up to 31 bytes too many. */
static inline void rm_repeat(uint8_t *out, size_t distance, size_t length) {
    size_t done = 0;
    if (length > 256 && distance > 1) { /* what is written lengthens what can be copied at once */
        for (size_t piece; done < length; done += piece) {
            piece = done + distance < length - done ? done + distance : length - done;
            memcpy(out + done, out - distance, piece);
        }
    } else if (distance >= 16) {
        do {
            memcpy(out + done, out + done - distance, 16);
            memcpy(out + done + 16, out + done + 16 - distance, 16);
        } while ((done += 32) < length);
    } else if (distance == 1) {
        uint8_t value = out[-1];
        do memset(out + done, value, 32);
        while ((done += 32) < length);
    } else if (distance >= 8) {
        do {
            memcpy(out + done, out + done - distance, 8);
            memcpy(out + done + 8, out + done + 8 - distance, 8);
        } while ((done += 16) < length);
    } else {
        static const uint8_t steps[8] = {0, 8, 8, 6, 8, 5, 6, 7}; /* whole periods in a word */
        uint64_t word = rm_word_at(out - distance) & UINT64_MAX >> (64 - 8 * distance);
        word |= word << 8 * distance;
        word |= word << 8 * distance << 8 * distance;
        do rm_put_word(out + done, word);
        while ((done += steps[distance]) < length);
    }
}

/* Whether the block is one of exactly `size` bytes. Whatever it holds, no more are written. */
static int rm_lz4_decode(char *frame, size_t size, const char *block, size_t count) {
    const uint8_t *in = (const uint8_t *)block, *stop = in + count;
    uint8_t *out = (uint8_t *)frame, *end = out + size;
    while (in < stop) {
        unsigned token = *in++;
        size_t length = token >> 4;
        if (length < 15 && length < (size_t)(stop - in) && end - out >= 16) {
            memcpy(out, in, 16);
            in += length, out += length;
        } else {
            length = rm_get_length(&in, stop, length);
            if (in > stop || length > (size_t)(stop - in) || length > (size_t)(end - out)) return 0;
            memcpy(out, in, length);
            in += length, out += length;
            if (in == stop) return out == end;
        }
        size_t distance = in[0] | in[1] << 8;
        in += 2;
        if (distance - 1 >= (size_t)(out - (uint8_t *)frame)) return 0;
        length = rm_get_length(&in, stop, token & 15) + RM_SHORTEST_MATCH;
        size_t left = end - out;
        if (length + 32 <= left) {
            rm_repeat(out, distance, length);
        } else {
            if (length > left) return 0;
            size_t quick = left > 32 ? left - 32 : 0;
            if (quick) rm_repeat(out, distance, quick);
            for (size_t i = quick; i < length; i++) out[i] = *(out + i - distance);
        }
        out += length;
    }
    return 0;
}
