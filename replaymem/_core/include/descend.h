/* One level of four searches of the sum tree at once, on AVX2.
 *
 * It does the arithmetic of `_descend` in descend.pxd, in the same order, so a seed
 * draws the same rows on every processor. It advances a prefix of the searches
 * and returns its length. `below` is the level to prefetch from, or NULL.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "cpu.h"

#if defined(__x86_64__)
#include <immintrin.h>

/* All ones in the lanes that go right. */
RM_AVX2 static inline __m256d rm_turn(__m256d *target, __m256d left, __m256d right) {
    __m256d side = _mm256_and_pd(_mm256_cmp_pd(*target, left, _CMP_GE_OQ),
                                 _mm256_cmp_pd(right, _mm256_setzero_pd(), _CMP_GT_OQ));
    *target = _mm256_sub_pd(*target, _mm256_and_pd(side, left));
    return side;
}

RM_AVX2 static inline __m256d rm_two_children(const double *level, size_t one, size_t other) {
    return _mm256_set_m128d(_mm_loadu_pd(level + 8 * other), _mm_loadu_pd(level + 8 * one));
}

RM_AVX2 static size_t rm_descend_avx2(const double *level, const double *below, double *targets,
                                      uint32_t *out, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        __m256d even[4], odd[4], pair[4], target = _mm256_loadu_pd(targets + i);
        for (int k = 0; k < 4; k++) {
            __m256d a = rm_two_children(level + 2 * k, out[i], out[i + 2]);
            __m256d b = rm_two_children(level + 2 * k, out[i + 1], out[i + 3]);
            even[k] = _mm256_unpacklo_pd(a, b);
            odd[k] = _mm256_unpackhi_pd(a, b);
            pair[k] = even[k] + odd[k];
        }
        __m256d four = rm_turn(&target, pair[0] + pair[1], pair[2] + pair[3]);
        for (int k = 0; k < 2; k++) {
            even[k] = _mm256_blendv_pd(even[k], even[k + 2], four);
            odd[k] = _mm256_blendv_pd(odd[k], odd[k + 2], four);
        }
        __m256d two = rm_turn(&target, even[0] + odd[0], even[1] + odd[1]);
        __m256d one = rm_turn(&target, _mm256_blendv_pd(even[0], even[1], two),
                              _mm256_blendv_pd(odd[0], odd[1], two));
        _mm256_storeu_pd(targets + i, target);

        __m256i child = ((__m256i)four & 4) | ((__m256i)two & 2) | ((__m256i)one & 1);
        child = _mm256_permutevar8x32_epi32(child, _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0));
        __m128i nodes = _mm_slli_epi32(_mm_loadu_si128((const __m128i *)(out + i)), 3);
        _mm_storeu_si128((__m128i *)(out + i), nodes | _mm256_castsi256_si128(child));
        for (int k = 0; below && k < 4; k++)
            __builtin_prefetch(below + 8 * (size_t)out[i + k], 0, 2);
    }
    return i;
}
#endif

static inline size_t rm_descend(const double *level, const double *below, double *targets,
                                uint32_t *out, size_t count) {
#if defined(__x86_64__)
    if (rm_cpu_has(RM_CPU_AVX2)) return rm_descend_avx2(level, below, targets, out, count);
#endif
    return 0;
}
