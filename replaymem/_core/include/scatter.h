/* Compares and copies values that lie end to end with those in numbered slots.
 * For a few cache lines, a call of the C library costs as much as the work, so it is done in place. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "cpu.h"

enum { RM_SHORT_BYTES = 512 };

/* Sets `at` to each piece of a value. The last piece overlaps the one before it. */
#define RM_EACH_PIECE(piece, statement)                             \
    {                                                               \
        size_t at = 0;                                              \
        for (; at < size - piece; at += piece) {                    \
            statement;                                              \
            __asm__ volatile(""); /* or GCC turns it into a call */ \
        }                                                           \
        at = size - piece;                                          \
        statement;                                                  \
    }

#define RM_SCATTER_BY(piece, statement)                              \
    for (size_t index = 0; index < count; index++, values += size) { \
        char *slot = base + slots[index] * stride;                   \
        RM_EACH_PIECE(piece, statement)                              \
    }

#define RM_DEFINE_SCATTER(name, width)                                                         \
    static void name(char *base, size_t stride, const uint32_t *slots, const char *values,     \
                     size_t size, size_t count) {                                              \
        typedef char word __attribute__((vector_size(width), aligned(1), may_alias));          \
        if (size < 4 || size > RM_SHORT_BYTES) {                                               \
            for (size_t index = 0; index < count; index++)                                     \
                memcpy(base + slots[index] * stride, values + index * size, size);             \
        } else if (size < 16) {                                                                \
            RM_SCATTER_BY(4, memcpy(slot + at, values + at, 4))                                \
        } else if (size < 64) {                                                                \
            RM_SCATTER_BY(16, memcpy(slot + at, values + at, 16))                              \
        } else {                                                                               \
            RM_SCATTER_BY(64, for (size_t i = 0; i < 64; i += width)                           \
                                  *(word *)(slot + at + i) = *(const word *)(values + at + i)) \
        }                                                                                      \
    }

/* How many values equal their slots, before the first that does not. */
#define RM_DEFINE_COUNT_EQUAL(name, width)                                                       \
    static size_t name(const char *base, const uint32_t *slots, const char *values, size_t size, \
                       size_t count) {                                                           \
        typedef uint64_t word __attribute__((vector_size(width), aligned(1), may_alias));        \
        size_t index = 0;                                                                        \
        if (size < 64 || size > RM_SHORT_BYTES) {                                                \
            for (; index < count; index++, values += size)                                       \
                if (memcmp(base + slots[index] * size, values, size)) break;                     \
            return index;                                                                        \
        }                                                                                        \
        for (; index < count; index++, values += size) {                                         \
            const char *slot = base + slots[index] * size;                                       \
            word changes = {0};                                                                  \
            RM_EACH_PIECE(64, for (size_t i = 0; i < 64; i += width) changes |=                  \
                              *(const word *)(slot + at + i) ^ *(const word *)(values + at + i)) \
            uint64_t changed = 0;                                                                \
            for (size_t i = 0; i < width / 8; i++) changed |= changes[i];                        \
            if (changed) break;                                                                  \
        }                                                                                        \
        return index;                                                                            \
    }

RM_DEFINE_SCATTER(rm_scatter_baseline, 16)
RM_DEFINE_COUNT_EQUAL(rm_count_equal_baseline, 16)
RM_AVX2 RM_DEFINE_SCATTER(rm_scatter_avx2, 32)
RM_AVX2 RM_DEFINE_COUNT_EQUAL(rm_count_equal_avx2, 32)
#define rm_scatter (rm_cpu_has(RM_CPU_AVX2) ? rm_scatter_avx2 : rm_scatter_baseline)
#define rm_count_equal (rm_cpu_has(RM_CPU_AVX2) ? rm_count_equal_avx2 : rm_count_equal_baseline)
