/* The float16 kernels of half.h on AVX2 and F16C, eight values at a time. */
#include <immintrin.h>

#include "cpu.h"

#define RM_F16C __attribute__((target("avx2,f16c")))

static int rm_vector_available(void) { return rm_cpu_has(RM_CPU_AVX2 | RM_CPU_F16C); }

RM_F16C static inline __m256 rm_load_f32(const char *in) {
    return _mm256_loadu_ps((const float *)in);
}

/* Rounding to odd on the way to float32 keeps the second rounding exact. */
RM_F16C static inline __m128 rm_load_rounded_to_odd(const char *in) {
    __m256i low = _mm256_set1_epi64x((1 << 29) - 1);
    __m256i bits = _mm256_loadu_si256((const __m256i *)in);
    __m256i sticky = _mm256_add_epi64(_mm256_and_si256(bits, low), low);
    __m256i odd = _mm256_andnot_si256(low, _mm256_or_si256(bits, sticky));
    return _mm256_cvtpd_ps(_mm256_castsi256_pd(odd));
}

RM_F16C static inline __m256 rm_load_f64(const char *in) {
    return _mm256_set_m128(rm_load_rounded_to_odd(in + 32), rm_load_rounded_to_odd(in));
}

/* Stores eight values, and folds their magnitudes into `largest`. */
RM_F16C static inline __m128i rm_store_f16(char *out, __m256 values, __m128i largest) {
    __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128((__m128i *)out, halves);
    return _mm_max_epi16(largest, _mm_and_si128(halves, _mm_set1_epi16(0x7fff)));
}

#define RM_NARROW(name, width)                                                          \
    RM_F16C static size_t rm_vector_##name##_to_f16(char *out, const char *in,          \
                                                    size_t count, int *suspect) {       \
        if (count < 8) return 0;                                                        \
        size_t last = count - 8; /* the last vector overlaps the one before it */       \
        __m128i largest = _mm_setzero_si128();                                          \
        _Pragma("GCC unroll 4") for (size_t i = 0; i < last; i += 8)                    \
            largest = rm_store_f16(out + 2 * i, rm_load_##name(in + width * i), largest); \
        largest = rm_store_f16(out + 2 * last, rm_load_##name(in + width * last), largest); \
        *suspect = _mm_movemask_epi8(                                                   \
            _mm_cmpgt_epi16(largest, _mm_set1_epi16(RM_HALF_INFINITY - 1)));            \
        return count;                                                                   \
    }

RM_NARROW(f32, 4)
RM_NARROW(f64, 8)

RM_F16C static size_t rm_vector_f16_to_f32(char *out, const char *in, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m128i halves = _mm_loadu_si128((const __m128i *)(in + 2 * i));
        _mm256_storeu_ps((float *)(out + 4 * i), _mm256_cvtph_ps(halves));
    }
    return i;
}

RM_F16C static size_t rm_vector_f16_to_f64(char *out, const char *in, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        __m128 values = _mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)(in + 2 * i)));
        _mm256_storeu_pd((double *)(out + 8 * i), _mm256_cvtps_pd(values));
    }
    return i;
}
