/* Moves frames into and out of a stack on the last axis.
 *
 * A stack is `groups` runs of `depth` units, one from each frame. The common
 * depths and units are spelled out so that the compiler can vectorise them.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "cpu.h"

#define RM_SPECIALISED static inline __attribute__((always_inline))

#define RM_BY_UNIT(kernel, depth, ...)                                                    \
    if (unit == 1) kernel(depth, 1, __VA_ARGS__);                                         \
    else if (unit == 2) kernel(depth, 2, __VA_ARGS__);                                    \
    else if (unit == 3) kernel(depth, 3, __VA_ARGS__);                                    \
    else if (unit == 4) kernel(depth, 4, __VA_ARGS__);                                    \
    else kernel(depth, unit, __VA_ARGS__)

#define RM_BY_DEPTH_AND_UNIT(kernel, ...)                                                 \
    if (depth == 4) { RM_BY_UNIT(kernel, 4, __VA_ARGS__); }                               \
    else if (depth == 2) { RM_BY_UNIT(kernel, 2, __VA_ARGS__); }                          \
    else { RM_BY_UNIT(kernel, depth, __VA_ARGS__); }

RM_SPECIALISED void rm_join(size_t depth, size_t unit, size_t groups, char *restrict stack,
                            const char *restrict frames, const uint32_t *restrict slots) {
    for (size_t group = 0; group < groups; group++)
        for (size_t frame = 0; frame < depth; frame++)
            memcpy(stack + (group * depth + frame) * unit,
                   frames + (slots[frame] * groups + group) * unit, unit);
}

RM_SPECIALISED void rm_split(size_t depth, size_t unit, size_t groups, char *restrict frames,
                             const char *restrict stack) {
    for (size_t group = 0; group < groups; group++)
        for (size_t frame = 0; frame < depth; frame++)
            memcpy(frames + (frame * groups + group) * unit,
                   stack + (group * depth + frame) * unit, unit);
}

/* Four frames of bytes, 64 at a time, while as much of each of the `upcoming` frames is loaded. */
#define RM_DEFINE_JOIN_FOUR(name)                                                         \
    static void name(char *restrict stack, const char *restrict frames, const uint32_t *slots, \
                     const uint32_t *upcoming, size_t size) {                             \
        const char *a = frames + slots[0] * size, *b = frames + slots[1] * size;          \
        const char *c = frames + slots[2] * size, *d = frames + slots[3] * size;          \
        for (size_t next = 0; next < size; next += 64) {                                  \
            size_t line = next + 64 <= size ? next : size - 64; /* the last may overlap */\
            char *restrict out = stack + 4 * line;                                        \
            for (int frame = 0; frame < 4; frame++)                                       \
                __builtin_prefetch(frames + upcoming[frame] * size + next, 0, 2);         \
            _Pragma("GCC unroll 1") for (size_t i = 0; i < 64; i++) {                     \
                out[4 * i] = a[line + i], out[4 * i + 1] = b[line + i];                   \
                out[4 * i + 2] = c[line + i], out[4 * i + 3] = d[line + i];               \
            }                                                                             \
        }                                                                                 \
    }

RM_DEFINE_JOIN_FOUR(rm_join_four_baseline)
RM_AVX2 RM_DEFINE_JOIN_FOUR(rm_join_four_avx2)
#define rm_join_four (rm_cpu_has(RM_CPU_AVX2) ? rm_join_four_avx2 : rm_join_four_baseline)

/* Joins the frames at `slots` of a frame array into one stack. Those at `upcoming` come next. */
static inline void rm_interleave(char *stack, const char *frames, const uint32_t *slots,
                                 const uint32_t *upcoming, size_t depth, size_t unit,
                                 size_t groups) {
    if (depth == 4 && unit == 1 && groups >= 64)
        rm_join_four(stack, frames, slots, upcoming, groups);
    else RM_BY_DEPTH_AND_UNIT(rm_join, groups, stack, frames, slots)
}

/* Splits one stack into `depth` consecutive frames. */
static inline void rm_deinterleave(char *frames, const char *stack, size_t depth, size_t unit,
                                   size_t groups) {
    RM_BY_DEPTH_AND_UNIT(rm_split, groups, frames, stack)
}
