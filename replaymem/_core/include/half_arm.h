/* The float16 kernels of half.h on baseline AArch64, four values at a time. */
#include <arm_neon.h>

#define rm_vector_available() 1

static inline float32x4_t rm_load_f32(const char *in) {
    return vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)in));
}

/* Rounding to odd on the way to float32 keeps the second rounding exact. */
static inline float32x4_t rm_load_f64(const char *in) {
    float64x2_t low = vreinterpretq_f64_u8(vld1q_u8((const uint8_t *)in));
    float64x2_t high = vreinterpretq_f64_u8(vld1q_u8((const uint8_t *)in + 16));
    return vcvtx_high_f32_f64(vcvtx_f32_f64(low), high);
}

static inline float32x4_t rm_load_f16(const char *in) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)in)));
}

#define RM_NARROW(name, width)                                                            \
    static size_t rm_vector_##name##_to_f16(char *out, const char *in, size_t count,      \
                                            int *suspect) {                               \
        uint16x4_t largest = vdup_n_u16(0);                                               \
        size_t i = 0;                                                                     \
        for (; i + 4 <= count; i += 4) {                                                  \
            uint16x4_t halves = vreinterpret_u16_f16(vcvt_f16_f32(rm_load_##name(in + width * i))); \
            vst1_u8((uint8_t *)out + 2 * i, vreinterpret_u8_u16(halves));                 \
            largest = vmax_u16(largest, vand_u16(halves, vdup_n_u16(0x7fff)));            \
        }                                                                                 \
        *suspect = vmaxv_u16(largest) >= RM_HALF_INFINITY;                                \
        return i;                                                                         \
    }

RM_NARROW(f32, 4)
RM_NARROW(f64, 8)

static size_t rm_vector_f16_to_f32(char *out, const char *in, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4)
        vst1q_u8((uint8_t *)out + 4 * i, vreinterpretq_u8_f32(rm_load_f16(in + 2 * i)));
    return i;
}

static size_t rm_vector_f16_to_f64(char *out, const char *in, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        float32x4_t values = rm_load_f16(in + 2 * i);
        uint8_t *to = (uint8_t *)out + 8 * i;
        vst1q_u8(to, vreinterpretq_u8_f64(vcvt_f64_f32(vget_low_f32(values))));
        vst1q_u8(to + 16, vreinterpretq_u8_f64(vcvt_high_f64_f32(values)));
    }
    return i;
}
