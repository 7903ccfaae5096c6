/* Copies a frame of at least 64 bytes while loading a later one, line for line.
 * The hardware's own prefetcher cannot foresee the jump between frames. */
#pragma once

#include <stddef.h>

#include "cpu.h"

#define RM_DEFINE_COPY(name, width)                                                       \
    static void name(char *out, const char *in, size_t size, const char *upcoming) {      \
        typedef char word __attribute__((vector_size(width), aligned(1), may_alias));     \
        size_t last = size - 64; /* the last line overlaps the one before it */           \
        for (size_t line = 0; line < last; line += 64) {                                  \
            __builtin_prefetch(upcoming + line, 0, 2);                                    \
            for (size_t i = 0; i < 64; i += width)                                        \
                *(word *)(out + line + i) = *(const word *)(in + line + i);               \
        }                                                                                 \
        __builtin_prefetch(upcoming + size - 1, 0, 2);                                    \
        for (size_t i = 0; i < 64; i += width)                                            \
            *(word *)(out + last + i) = *(const word *)(in + last + i);                   \
    }

RM_DEFINE_COPY(rm_copy_baseline, 16)
RM_AVX2 RM_DEFINE_COPY(rm_copy_avx2, 32)
#define rm_copy_prefetching (rm_cpu_has(RM_CPU_AVX2) ? rm_copy_avx2 : rm_copy_baseline)
