/* A frame as its difference from the one before: the XOR of the two, without its zeros.
 *
 * One step of thinning turns bytes into a bitmap with a bit for each word of 8 that is not zero, a
 * mask for each such word with a bit for each byte that is not, and those bytes. A word that is one
 * of the last 256 has a mask of 0 instead, and for its one byte that word's number modulo 256.
 *
 * A delta is the bitmap, itself thinned, and then the masks and the bytes. An unchanged frame takes
 * a 4096th of its size. Words are little-endian.
 */
#pragma once

#include "cpu.h"
#include "lz4_block.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

static inline size_t rm_bitmap_bytes(size_t size) { return (size + 63) / 64; }

/* What either direction needs as scratch. */
static inline size_t rm_delta_scratch_bytes(size_t size) {
    return 4 * rm_bitmap_bytes(size) + size / 8 + 4 * RM_CODEC_SLACK;
}

typedef struct {
    uint8_t *masks, *bytes; /* where the next of each goes */
} rm_thinned;

typedef struct {
    uint64_t words[256];
    uint8_t by_hash[1024];
} rm_recent;

static inline void rm_thin_word(rm_thinned *out, rm_recent *recent, uint8_t number, uint64_t word) {
    uint8_t *seen = recent->by_hash + (word * 0x9e3779b97f4a7c15u >> 54);
    unsigned mask = 0;
    if (recent->words[*seen] == word) {
        *out->bytes++ = *seen;
    } else {
        for (int i = 0; i < 8; i++) {
            unsigned is_set = (*out->bytes = (uint8_t)(word >> 8 * i)) != 0;
            out->bytes += is_set, mask |= is_set << i;
        }
    }
    *out->masks++ = (uint8_t)mask;
    recent->words[*seen = number] = word;
}

/* Thins the XOR of two arrays. It gives up, and returns 0, once its bytes pass `stop`. */
static inline int rm_thin(uint8_t *bitmap, rm_thinned *result, const uint8_t *stop,
                          const uint8_t *one, const uint8_t *other, size_t size) {
    rm_thinned out = *result;
    rm_recent recent = {{0}, {0}};
    uint8_t number = 0, ends[2][64] = {{0}};
    for (size_t start = 0; start < size; start += 64) {
        if (out.bytes > stop) return 0;
        const uint8_t *a = one + start, *b = other + start;
        if (size - start < 64)
            a = memcpy(ends[0], a, size - start), b = memcpy(ends[1], b, size - start);
        uint64_t words[8], any = 0;
        unsigned changed = 0;
        for (int i = 0; i < 8; i++) any |= words[i] = rm_word_at(a + 8 * i) ^ rm_word_at(b + 8 * i);
        for (int i = 0; any && i < 8; i++) changed |= (words[i] != 0) << i;
        for (unsigned left = changed; left; left &= left - 1)
            rm_thin_word(&out, &recent, number++, words[__builtin_ctz(left)]);
        *bitmap++ = (uint8_t)changed;
    }
    *result = out;
    return 1;
}

/* Returns the delta's size, which is below `room`, or else 0. */
static size_t rm_delta_encode(char *delta, size_t room, const char *frame, const char *base,
                              size_t size, char *scratch) {
    size_t lines = rm_bitmap_bytes(size), top = rm_bitmap_bytes(lines);
    uint8_t *bitmap = (uint8_t *)scratch, *zeros = bitmap + lines, *out = (uint8_t *)delta;
    uint8_t *head = zeros + lines, *masks = head + lines + top + lines / 8 + 2 * RM_CODEC_SLACK;
    rm_thinned body = {masks, out};
    const uint8_t *after = (const uint8_t *)frame, *before = (const uint8_t *)base;
    if (!rm_thin(bitmap, &body, out + room - 1, after, before, size)) return 0;

    uint8_t *head_bytes = head + top + lines / 8 + 1;
    rm_thinned thinned = {head + top, head_bytes};
    rm_thin(head, &thinned, masks, bitmap, memset(zeros, 0, lines), lines);
    memmove(thinned.masks, head_bytes, thinned.bytes - head_bytes);
    size_t head_size = (thinned.masks - head) + (thinned.bytes - head_bytes);
    size_t mask_count = body.masks - masks, total = head_size + mask_count + (body.bytes - out);
    if (total >= room) return 0;
    memmove(out + head_size + mask_count, out, body.bytes - out);
    memcpy(out + head_size, masks, mask_count);
    memcpy(out, head, head_size);
    return total;
}

/* For each mask, which of the packed bytes goes to each place of a word. 0x80 gives a zero. */
#define RM_BITS(m) ((((m) * 0x08040201u >> 3 & 0x11111111u) * 0x11111111u) >> 28)
#define RM_PLACE(m, i) ((m) >> (i) & 1 ? RM_BITS((m) & ((1u << (i)) - 1)) : 0x80)
#define RM_SPREAD_1(m)                                                                    \
    {RM_PLACE(m, 0), RM_PLACE(m, 1), RM_PLACE(m, 2), RM_PLACE(m, 3),                      \
     RM_PLACE(m, 4), RM_PLACE(m, 5), RM_PLACE(m, 6), RM_PLACE(m, 7)}
#define RM_SPREAD_4(m) RM_SPREAD_1(m), RM_SPREAD_1(m + 1), RM_SPREAD_1(m + 2), RM_SPREAD_1(m + 3)
#define RM_SPREAD_16(m) RM_SPREAD_4(m), RM_SPREAD_4(m + 4), RM_SPREAD_4(m + 8), RM_SPREAD_4(m + 12)
#define RM_SPREAD_64(m) \
    RM_SPREAD_16(m), RM_SPREAD_16(m + 16), RM_SPREAD_16(m + 32), RM_SPREAD_16(m + 48)
static const uint8_t rm_places[256][8] = {RM_SPREAD_64(0u), RM_SPREAD_64(64u), RM_SPREAD_64(128u),
                                          RM_SPREAD_64(192u)};

static inline uint64_t rm_spread_plain(const uint8_t *bytes, unsigned mask) {
    uint64_t word = 0;
    for (; mask; mask &= mask - 1) word |= (uint64_t)*bytes++ << 8 * __builtin_ctz(mask);
    return word;
}

/* Undoes one thinning, by XOR into `out`. Returns where its bytes end, or NULL if they cannot be
 * right. It may touch 7 bytes past `size`, and `bitmap` must be padded with 7 zeros. */
#define RM_DEFINE_THICKEN(name, spread)                                                   \
    static const uint8_t *name(uint8_t *out, size_t size, const uint8_t *bitmap,          \
                               const uint8_t *masks, const uint8_t *stop) {               \
        size_t groups = (size + 511) / 512, words = 0, unused = (groups * 512 - size) / 8;\
        for (size_t group = 0; group < groups; group++)                                   \
            words += __builtin_popcountll(rm_word_at(bitmap + 8 * group));                \
        if (words > (size_t)(stop - masks) ||                                             \
            rm_word_at(bitmap + 8 * (groups - 1)) > UINT64_MAX >> unused)                 \
            return NULL;                                                                  \
        const uint8_t *bytes = masks + words;                                             \
        uint64_t recent[256];                                                             \
        size_t number = recent[0] = 0;                                                    \
        for (size_t group = 0; group < groups; group++, out += 512)                       \
            for (uint64_t left = rm_word_at(bitmap + 8 * group); left; left &= left - 1) {\
                uint8_t *at = out + 8 * __builtin_ctzll(left);                            \
                uint64_t mask = masks[number], repeats = -(uint64_t)(mask == 0);          \
                size_t source = *bytes & repeats;                                         \
                if (source + (repeats & 1) > number) return NULL;                         \
                uint64_t word = spread(bytes, mask) | (recent[source] & repeats);         \
                recent[number++ % 256] = word;                                            \
                rm_put_word(at, rm_word_at(at) ^ word);                                   \
                if ((bytes += __builtin_popcount(mask) - repeats) > stop) return NULL;    \
            }                                                                             \
        return bytes;                                                                     \
    }

RM_DEFINE_THICKEN(rm_thicken_plain, rm_spread_plain)

#if defined(__x86_64__)
#define rm_spread_vector(bytes, mask)                                                     \
    (uint64_t) _mm_cvtsi128_si64(_mm_shuffle_epi8(_mm_cvtsi64_si128(rm_word_at(bytes)),   \
                                                  _mm_cvtsi64_si128(rm_word_at(rm_places[mask]))))
__attribute__((target("sse4.2"))) RM_DEFINE_THICKEN(rm_thicken_vector, rm_spread_vector)
#define rm_thicken (rm_cpu_has(RM_CPU_SSE42) ? rm_thicken_vector : rm_thicken_plain)
#elif defined(__aarch64__)
#define rm_spread_vector(bytes, mask) \
    vget_lane_u64(vreinterpret_u64_u8(vtbl1_u8(vld1_u8(bytes), vld1_u8(rm_places[mask]))), 0)
RM_DEFINE_THICKEN(rm_thicken, rm_spread_vector)
#else
#define rm_thicken rm_thicken_plain
#endif

/* Turns the frame before into this one. Whether the delta was one for a frame of this size. */
static int rm_delta_apply(char *frame, size_t size, const char *delta, size_t count,
                          char *scratch) {
    size_t lines = rm_bitmap_bytes(size), top = rm_bitmap_bytes(lines);
    if (count < top) return 0;
    const uint8_t *in = (const uint8_t *)delta, *stop = in + count;
    uint8_t *bitmap = memset(scratch, 0, lines + top + 16), *head = bitmap + lines + 8;
    in = rm_thicken(bitmap, lines, memcpy(head, in, top), in + top, stop);
    return in && rm_thicken((uint8_t *)frame, size, bitmap, in, stop) == stop;
}
