/* Moves frames into and out of a stack on the last axis.
 *
 * A stack is `groups` runs of `depth` units, one from each frame. The common
 * depths and units are spelled out so that the compiler can vectorise them.
 */
#ifndef RM_INTERLEAVE_H
#define RM_INTERLEAVE_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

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

/* Joins the frames at `slots` of a frame array into one stack. */
static inline void rm_interleave(char *stack, const char *frames, const uint32_t *slots,
                                 size_t depth, size_t unit, size_t groups) {
    RM_BY_DEPTH_AND_UNIT(rm_join, groups, stack, frames, slots)
}

/* Splits one stack into `depth` consecutive frames. */
static inline void rm_deinterleave(char *frames, const char *stack, size_t depth, size_t unit,
                                   size_t groups) {
    RM_BY_DEPTH_AND_UNIT(rm_split, groups, frames, stack)
}

#endif
