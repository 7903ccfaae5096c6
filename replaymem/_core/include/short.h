/* Compares and copies the values of one step. For a few cache lines, a call of the C library costs
 * as much as the work. A value is covered by whole words, of which the last may overlap. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "cpu.h"

#define RM_INLINE __attribute__((always_inline)) static inline
#define RM_LOAD(address) __builtin_prefetch(address, 0, 3)

enum { RM_SHORT_BYTES = 2048, RM_LOADED_BYTES = 256 /* the processor foresees the rest */ };
enum { RM_LINES = 64, RM_LIBRARY = 0 }; /* covers; any other is two words of so many bytes */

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

/* The compiler does not find the one instruction that tests a whole word. */
#if defined(__x86_64__)
typedef long long rm_lanes16 __attribute__((vector_size(16)));
typedef long long rm_lanes32 __attribute__((vector_size(32)));
RM_AVX2 static inline int rm_any16(const rm_word16 *bits) {
    return !__builtin_ia32_ptestz128((rm_lanes16)*bits, (rm_lanes16)*bits);
}
RM_AVX2 static inline int rm_any32(const rm_word32 *bits) {
    return !__builtin_ia32_ptestz256((rm_lanes32)*bits, (rm_lanes32)*bits);
}
#else
#define rm_any16(bits) 0
#define rm_any32(bits) 0
#endif

/* It never calls the library, which would cost the loop around it its registers. */
RM_INLINE void rm_copy_value(char *restrict out, const char *restrict in, size_t size) {
    if (__builtin_expect(size >= 32 && size <= 64, 1)) RM_COPY_ENDS(32);
    else if (size >= 16 && size < 32) RM_COPY_ENDS(16);
    else if (size >= 8 && size < 16) RM_COPY_ENDS(8);
    else if (size >= 4 && size < 8) RM_COPY_ENDS(4);
    else if (size > 64) {
        for (size_t at = 0; at + 32 < size; at += 32) {
            RM_COPY(32, at);
            __asm__(""); /* or the compiler would make a call of it */
        }
        RM_COPY(32, size - 32);
    } else if (size) out[0] = in[0], out[size / 2] = in[size / 2], out[size - 1] = in[size - 1];
}

/* What a step does with frames, in one pass: it says whether `one` differs from `other`, and copies
 * `in` to `out`. Meanwhile it loads what a later step will have as `out`. */
RM_INLINE int rm_step_frame(const char *one, const char *other, char *restrict out, const char *in,
                            const char *later, size_t size, int cover, int has_avx) {
    RM_LOAD(later);
    if (cover == RM_LIBRARY) {
        for (size_t at = 64; at < size && at < RM_LOADED_BYTES; at += 64) RM_LOAD(later + at);
        return memcpy(out, in, size), memcmp(one, other, size) != 0;
    }
    if (cover == 4) return RM_COPY_ENDS(4), RM_XOR_ENDS(4) != 0;
    if (cover == 8) return RM_COPY_ENDS(8), RM_XOR_ENDS(8) != 0;
    if (cover == 16) {
        rm_word16 changes = RM_XOR_ENDS(16);
        RM_COPY_ENDS(16);
        return has_avx ? rm_any16(&changes) : (changes[0] | changes[1]) != 0;
    }
    size_t last_line = cover == 32 ? 0 : size - 64;
    rm_word32 changes = {0};
    for (size_t at = 0; at < last_line; at += 64) {
        RM_LOAD(later + at + 64);
        changes |= RM_XOR(32, at) | RM_XOR(32, at + 32);
        RM_COPY(32, at), RM_COPY(32, at + 32);
    }
    RM_LOAD(later + size - 1);
    changes |= RM_XOR(32, last_line) | RM_XOR(32, size - 32);
    RM_COPY(32, last_line), RM_COPY(32, size - 32);
    if (has_avx) return rm_any32(&changes);
    return (changes[0] | changes[1] | changes[2] | changes[3]) != 0;
}
