/* Compares and copies the values of one step. For a few cache lines, a call of the C library costs
 * as much as the work. A value is covered by whole words, of which the last may overlap. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "cpu.h"

#define RM_INLINE __attribute__((always_inline)) static inline

enum { RM_SHORT_BYTES = 2048, RM_LOADED_BYTES = 256 /* the processor foresees the rest */ };

typedef uint32_t rm_word4 __attribute__((aligned(1), may_alias));
typedef uint64_t rm_word8 __attribute__((aligned(1), may_alias));
typedef uint64_t rm_word16 __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint64_t rm_word32 __attribute__((vector_size(32), aligned(1), may_alias));

#define RM_COPY(bytes, at) \
    *(rm_word##bytes *)(out + (at)) = *(const rm_word##bytes *)(in + (at))
#define RM_XOR(bytes, at) \
    (*(const rm_word##bytes *)(one + (at)) ^ *(const rm_word##bytes *)(other + (at)))
#define RM_COPY_ENDS(bytes) RM_COPY(bytes, 0), RM_COPY(bytes, size - bytes)
#define RM_XOR_ENDS(bytes) (RM_XOR(bytes, 0) | RM_XOR(bytes, size - bytes))

RM_INLINE void rm_copy_value(char *out, const char *in, size_t size) {
    if (size > 32 && size <= 64) RM_COPY_ENDS(16), RM_COPY(16, 16), RM_COPY(16, size - 32);
    else if (size > 16 && size <= 32) RM_COPY_ENDS(16);
    else if (size >= 8 && size <= 16) RM_COPY_ENDS(8);
    else if (size >= 4 && size < 8) RM_COPY_ENDS(4);
    else memcpy(out, in, size);
}

/* What a step does with frames, in one pass: it says whether `one` differs from `other`, and copies
 * `in` to `out`. Meanwhile it loads what later steps will have as `out` and as `one`. */
#define RM_FRAMES                                                              \
    const char *one, const char *other, char *out, const char *in, size_t size, \
        const char *later_out, const char *later_one
#define RM_PASS_FRAMES one, other, out, in, size, later_out, later_one
#define RM_LOAD(at) \
    __builtin_prefetch(later_out + (at), 0, 2), __builtin_prefetch(later_one + (at), 0, 3)

typedef int (*rm_stepper)(RM_FRAMES);

static int rm_step_any(RM_FRAMES) {
    for (size_t at = 0; at < size && at < RM_LOADED_BYTES; at += 64) RM_LOAD(at);
    int differs = memcmp(one, other, size) != 0;
    memcpy(out, in, size);
    return differs;
}

RM_INLINE int rm_step_lines(RM_FRAMES) {
    size_t at = 0, last = size - 32;
    rm_word32 changes = RM_XOR(32, last);
    for (; at + 32 < last; at += 64) {
        RM_LOAD(at);
        changes |= RM_XOR(32, at) | RM_XOR(32, at + 32);
        RM_COPY(32, at), RM_COPY(32, at + 32);
    }
    RM_LOAD(at), RM_LOAD(size - 1);
    if (at < last) changes |= RM_XOR(32, at), RM_COPY(32, at);
    RM_COPY(32, last);
    rm_word16 both = (rm_word16){changes[0], changes[1]} | (rm_word16){changes[2], changes[3]};
    return (both[0] | both[1]) != 0;
}

static int rm_step_lines_baseline(RM_FRAMES) { return rm_step_lines(RM_PASS_FRAMES); }
RM_AVX2 static int rm_step_lines_avx2(RM_FRAMES) { return rm_step_lines(RM_PASS_FRAMES); }

RM_INLINE rm_stepper rm_stepper_for(size_t size) {
    if (size < 32 || size > RM_SHORT_BYTES) return rm_step_any;
    return rm_cpu_has(RM_CPU_AVX2) ? rm_step_lines_avx2 : rm_step_lines_baseline;
}

/* `stepper` is the one for this size. */
RM_INLINE int rm_step_frames(rm_stepper stepper, RM_FRAMES) {
    uint64_t changes;
    if (size < 4 || size > 32) return stepper(RM_PASS_FRAMES);
    RM_LOAD(0);
    if (size > 16) {
        rm_word16 both = RM_XOR_ENDS(16);
        changes = both[0] | both[1], RM_COPY_ENDS(16);
    } else if (size >= 8) changes = RM_XOR_ENDS(8), RM_COPY_ENDS(8);
    else changes = RM_XOR_ENDS(4), RM_COPY_ENDS(4);
    return changes != 0;
}
