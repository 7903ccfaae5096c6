/* The conversions that need no float16, under the same contract as half.h. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef int (*rm_kernel)(char *out, const char *in, size_t count);

static int rm_f64_to_f32(char *out, const char *in, size_t count) {
    int overflow = 0;
    for (size_t i = 0; i < count; i++) {
        double wide;
        memcpy(&wide, in + 8 * i, 8);
        float narrow = (float)wide;
        overflow |= (fabsf(narrow) == INFINITY) & (fabs(wide) != INFINITY);
        memcpy(out + 4 * i, &narrow, 4);
    }
    return overflow;
}

/* X(narrow kind, narrow type, wide kind, wide type), with NumPy's kind letters.
 * Widening an unsigned integer gives the same bits for either wide sign. */
#define RM_WIDENINGS(X)                                                                   \
    X('u', uint8_t, 'i', int16_t) X('u', uint8_t, 'i', int32_t) X('u', uint8_t, 'i', int64_t) \
    X('u', uint8_t, 'f', float) X('u', uint8_t, 'f', double)                              \
    X('i', int8_t, 'i', int16_t) X('i', int8_t, 'i', int32_t) X('i', int8_t, 'i', int64_t) \
    X('i', int8_t, 'f', float) X('i', int8_t, 'f', double)                                \
    X('u', uint16_t, 'i', int32_t) X('u', uint16_t, 'i', int64_t)                         \
    X('u', uint16_t, 'f', float) X('u', uint16_t, 'f', double)                            \
    X('i', int16_t, 'i', int32_t) X('i', int16_t, 'i', int64_t)                           \
    X('i', int16_t, 'f', float) X('i', int16_t, 'f', double)                              \
    X('u', uint32_t, 'i', int64_t) X('u', uint32_t, 'f', double)                          \
    X('i', int32_t, 'i', int64_t) X('i', int32_t, 'f', double) X('f', float, 'f', double)

#define RM_DEFINE_WIDENING(narrow_kind, narrow, wide_kind, wide)                          \
    static int rm_##narrow##_to_##wide(char *out, const char *in, size_t count) {         \
        for (size_t i = 0; i < count; i++) {                                              \
            narrow from;                                                                  \
            memcpy(&from, in + i * sizeof from, sizeof from);                             \
            wide to = (wide)from;                                                         \
            memcpy(out + i * sizeof to, &to, sizeof to);                                  \
        }                                                                                 \
        return 0;                                                                         \
    }
RM_WIDENINGS(RM_DEFINE_WIDENING)

static rm_kernel rm_find_widening(char from_kind, size_t from_size, char to_kind, size_t to_size) {
    if (from_kind == 'u' && to_kind == 'u') to_kind = 'i';
#define RM_MATCH_WIDENING(narrow_kind, narrow, wide_kind, wide)                           \
    if (from_kind == narrow_kind && from_size == sizeof(narrow) && to_kind == wide_kind && \
        to_size == sizeof(wide))                                                          \
        return rm_##narrow##_to_##wide;
    RM_WIDENINGS(RM_MATCH_WIDENING)
    return NULL;
}
