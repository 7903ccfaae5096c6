/* Sums of deviations, and of their squares, down the columns of a block of rows.
 *
 * Deviations are from the block's first row, so that a large mean costs no
 * precision. Both variants add in the same order, and so agree bit for bit.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "cpu.h"

typedef void (*rm_summer)(const char *block, size_t rows, size_t stride, size_t columns,
                          double *shift, double *sums, double *squares);

#define RM_SUMMER(name, type, attributes)                                                   \
    attributes static void name(const char *block, size_t rows, size_t stride,              \
                                size_t columns, double *restrict shift,                     \
                                double *restrict sums, double *restrict squares) {          \
        const type *in = (const type *)block;                                               \
        size_t row = 1;                                                                     \
        for (size_t i = 0; i < columns; i++) shift[i] = in[i], sums[i] = squares[i] = 0;    \
        for (; row + 4 <= rows; row += 4) {                                                 \
            const type *first = in + row * stride;                                          \
            for (size_t i = 0; i < columns; i++) {                                          \
                double a = first[i] - shift[i], b = first[i + stride] - shift[i];           \
                double c = first[i + 2 * stride] - shift[i];                                \
                double d = first[i + 3 * stride] - shift[i];                                \
                sums[i] += (a + b) + (c + d);                                               \
                squares[i] += (a * a + b * b) + (c * c + d * d);                            \
            }                                                                               \
        }                                                                                   \
        for (; row < rows; row++) {                                                         \
            for (size_t i = 0; i < columns; i++) {                                          \
                double a = in[row * stride + i] - shift[i];                                 \
                sums[i] += a;                                                               \
                squares[i] += a * a;                                                        \
            }                                                                               \
        }                                                                                   \
    }

#define RM_SUMMED_TYPES(each)                                                               \
    each('f', float) each('f', double) each('u', uint8_t) each('u', uint16_t)               \
    each('i', int8_t) each('i', int16_t) each('i', int32_t) each('i', int64_t)

#define RM_DEFINE_SUMMERS(kind, type)                                                       \
    RM_SUMMER(rm_sum_##type, type, ) RM_SUMMER(rm_wide_sum_##type, type, RM_AVX2)
RM_SUMMED_TYPES(RM_DEFINE_SUMMERS)

/* NULL for a type that must be converted to float64 first. */
static rm_summer rm_find_summer(char kind, size_t itemsize, int wide) {
#define RM_MATCH_SUMMER(letter, type)                                                       \
    if (kind == letter && itemsize == sizeof(type))                                         \
        return wide ? rm_wide_sum_##type : rm_sum_##type;
    RM_SUMMED_TYPES(RM_MATCH_SUMMER)
    return NULL;
}
