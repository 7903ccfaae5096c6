/* float16 conversion, rounded to nearest even exactly as NumPy rounds.
 *
 * Every kernel takes unaligned arrays and works front to back, so a widening
 * one may read from the far end of its own output. A narrowing one returns
 * nonzero if a finite value became infinite. Thread-safe.
 */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define RM_HALF_INFINITY 0x7c00u
#define RM_HALF_OVERFLOW 65520.0 /* the least magnitude that rounds to infinity */

/* Each converts a prefix of the values and returns its length. A narrowing one
 * sets `suspect` if it wrote an infinity or a NaN. */
#if defined(__x86_64__) && defined(__GNUC__)
#include "half_x86.h"
#elif defined(__aarch64__)
#include "half_arm.h"
#else
#define rm_vector_available() 0
#define rm_vector_f32_to_f16(out, in, count, suspect) 0
#define rm_vector_f64_to_f16(out, in, count, suspect) 0
#define rm_vector_f16_to_f32(out, in, count) 0
#define rm_vector_f16_to_f64(out, in, count) 0
#endif

static int rm_use_vector;

static inline uint16_t rm_round_to_half(double value) {
    uint64_t bits;
    memcpy(&bits, &value, 8);
    uint16_t sign = (uint16_t)(bits >> 48) & 0x8000;
    int exponent = (int)(bits >> 52 & 0x7ff) - 1023;
    uint64_t fraction = bits & ((1ull << 52) - 1);
    if (exponent > 15)
        return sign | RM_HALF_INFINITY | (exponent == 1024 && fraction ? 0x200 : 0);
    if (exponent < -25) return sign;

    int subnormal = exponent < -14;
    int dropped = subnormal ? 28 - exponent : 42;
    uint64_t significand = fraction | 1ull << 52;
    uint64_t odd = significand >> dropped & 1;
    uint64_t kept = (significand + (1ull << (dropped - 1)) - 1 + odd) >> dropped;
    /* The leading bit, and any carry out of it, add into the exponent. */
    return sign | (uint16_t)((subnormal ? 0 : (exponent + 14) << 10) + kept);
}

static inline float rm_half_value(uint16_t half) {
    uint32_t magnitude = half & 0x7fff, bits;
    float value;
    if (magnitude < 0x400) {
        value = (float)magnitude / 16777216.0f;
        memcpy(&bits, &value, 4);
    } else {
        bits = (magnitude << 13) + ((magnitude < RM_HALF_INFINITY ? 112u : 224u) << 23);
    }
    bits |= (uint32_t)(half & 0x8000) << 16;
    memcpy(&value, &bits, 4);
    return value;
}

#define RM_HALF_KERNELS(name, type)                                                       \
    static int rm_##name##_to_f16(char *out, const char *in, size_t count) {              \
        int suspect = 0;                                                                  \
        type value;                                                                       \
        size_t i = rm_use_vector ? rm_vector_##name##_to_f16(out, in, count, &suspect) : 0; \
        for (; i < count; i++) {                                                          \
            memcpy(&value, in + i * sizeof value, sizeof value);                          \
            uint16_t half = rm_round_to_half(value);                                      \
            suspect |= (half & 0x7fff) == RM_HALF_INFINITY;                               \
            memcpy(out + 2 * i, &half, 2);                                                \
        }                                                                                 \
        for (i = 0; suspect && i < count; i++) {                                          \
            memcpy(&value, in + i * sizeof value, sizeof value);                          \
            if (isfinite(value) && fabs(value) >= RM_HALF_OVERFLOW) return 1;             \
        }                                                                                 \
        return 0;                                                                         \
    }                                                                                     \
    static int rm_f16_to_##name(char *out, const char *in, size_t count) {                \
        size_t i = rm_use_vector ? rm_vector_f16_to_##name(out, in, count) : 0;           \
        for (; i < count; i++) {                                                          \
            uint16_t half;                                                                \
            memcpy(&half, in + 2 * i, 2);                                                 \
            type value = rm_half_value(half);                                             \
            memcpy(out + i * sizeof value, &value, sizeof value);                         \
        }                                                                                 \
        return 0;                                                                         \
    }

RM_HALF_KERNELS(f32, float)
RM_HALF_KERNELS(f64, double)
