/* Compares and copies values that lie end to end with those that lie apart.
 * For a few cache lines, a call of the C library costs as much as the work, so it is done in place. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "cpu.h"

enum { RM_SHORT_BYTES = 512 };

#define RM_EACH_VALUE(slot, ...)                                     \
    for (size_t index = 0; index < count; index++, values += size) { \
        char *place = base + (slot) * stride;                        \
        __VA_ARGS__;                                                 \
    }

/* These set `at` to each word of a value. Its last piece may overlap the one before. */
#define RM_PIECE(start, piece, width, statement)         \
    for (size_t word = 0; word < piece; word += width) { \
        size_t at = start + word;                        \
        statement;                                       \
    }
#define RM_TWO_PIECES(piece, width, statement) \
    RM_PIECE(0, piece, width, statement) RM_PIECE(size - piece, piece, width, statement)
#define RM_LINES(width, statement)                              \
    for (size_t line = 0; line < size - 64; line += 64) {       \
        RM_PIECE(line, 64, width, statement)                    \
        __asm__ volatile(""); /* or GCC turns it into a call */ \
    }                                                           \
    RM_PIECE(size - 64, 64, width, statement)

#define RM_COPY(bytes) memcpy(place + at, values + at, bytes)
#define RM_COPY_WIDE *(wide *)(place + at) = *(const wide *)(values + at)
#define RM_COPY_ALL(slot, width)                                                               \
    typedef char wide __attribute__((vector_size(width), aligned(1), may_alias));              \
    if (size < 4 || size > RM_SHORT_BYTES) RM_EACH_VALUE(slot, memcpy(place, values, size))    \
    else if (size <= 8) RM_EACH_VALUE(slot, RM_TWO_PIECES(4, 4, RM_COPY(4)))                   \
    else if (size <= 16) RM_EACH_VALUE(slot, RM_TWO_PIECES(8, 8, RM_COPY(8)))                  \
    else if (size <= 32) RM_EACH_VALUE(slot, RM_TWO_PIECES(16, 16, RM_COPY(16)))               \
    else if (size <= 64) RM_EACH_VALUE(slot, RM_TWO_PIECES(32, width, RM_COPY_WIDE))           \
    else RM_EACH_VALUE(slot, RM_LINES(width, RM_COPY_WIDE))

/* Copies value i to slots[i], or to slot i if `slots` is NULL. */
#define RM_DEFINE_SCATTER(name, width)                                                     \
    static void name(char *base, size_t stride, const uint32_t *slots, const char *values, \
                     size_t size, size_t count) {                                          \
        if (slots) {                                                                       \
            RM_COPY_ALL(slots[index], width)                                               \
        } else {                                                                           \
            RM_COPY_ALL(index, width)                                                      \
        }                                                                                  \
    }

#define RM_XOR(type) changes |= *(const type *)(place + at) ^ *(const type *)(values + at)
#define RM_FIND(type, compare, changed) \
    RM_EACH_VALUE(slots[index], type changes = {0}; compare; if (changed) found |= 1u << index)

/* Bit i is set if value i differs from what is in slots[i]. There are at most 32. */
#define RM_DEFINE_DIFFER(name, width)                                                         \
    static uint32_t name(char *base, const uint32_t *slots, const char *values, size_t size,  \
                         size_t count) {                                                      \
        typedef uint32_t four __attribute__((aligned(1), may_alias));                         \
        typedef uint64_t eight __attribute__((aligned(1), may_alias));                        \
        typedef uint64_t wide __attribute__((vector_size(width), aligned(1), may_alias));     \
        size_t stride = size, last = width / 8 - 1;                                           \
        uint32_t found = 0;                                                                   \
        if (size < 4 || size > RM_SHORT_BYTES)                                                \
            RM_FIND(int, changes = memcmp(place, values, size), changes)                      \
        else if (size <= 8) RM_FIND(four, RM_TWO_PIECES(4, 4, RM_XOR(four)), changes)         \
        else if (size <= 16) RM_FIND(eight, RM_TWO_PIECES(8, 8, RM_XOR(eight)), changes)      \
        else if (size <= 32) RM_FIND(eight, RM_TWO_PIECES(16, 8, RM_XOR(eight)), changes)     \
        else if (size <= 64) RM_FIND(eight, RM_TWO_PIECES(32, 8, RM_XOR(eight)), changes)     \
        else RM_FIND(wide, RM_LINES(width, RM_XOR(wide)),                                     \
                     changes[0] | changes[1] | changes[last - 1] | changes[last])             \
        return found;                                                                         \
    }

RM_DEFINE_SCATTER(rm_scatter_baseline, 16)
RM_DEFINE_DIFFER(rm_differ_baseline, 16)
RM_AVX2 RM_DEFINE_SCATTER(rm_scatter_avx2, 32)
RM_AVX2 RM_DEFINE_DIFFER(rm_differ_avx2, 32)
#define rm_scatter (rm_cpu_has(RM_CPU_AVX2) ? rm_scatter_avx2 : rm_scatter_baseline)
#define rm_differ (rm_cpu_has(RM_CPU_AVX2) ? rm_differ_avx2 : rm_differ_baseline)
