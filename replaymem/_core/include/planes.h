/* Moves a colour image between pixels of three bytes and three planes. */
#pragma once

#include <stddef.h>

#include "cpu.h"

#define RM_DEFINE_PLANES(name)                                                            \
    static void name(char *restrict out, const char *restrict in, size_t pixels, int splits) { \
        if (splits)                                                                       \
            _Pragma("GCC ivdep") for (size_t i = 0; i < pixels; i++) {                    \
                out[i] = in[3 * i], out[pixels + i] = in[3 * i + 1];                      \
                out[2 * pixels + i] = in[3 * i + 2];                                      \
            }                                                                             \
        else                                                                              \
            for (size_t i = 0; i < pixels; i++) {                                         \
                out[3 * i] = in[i], out[3 * i + 1] = in[pixels + i];                      \
                out[3 * i + 2] = in[2 * pixels + i];                                      \
            }                                                                             \
    }

RM_DEFINE_PLANES(rm_move_planes_baseline)
RM_AVX2 RM_DEFINE_PLANES(rm_move_planes_avx2)
#define rm_move_planes (rm_cpu_has(RM_CPU_AVX2) ? rm_move_planes_avx2 : rm_move_planes_baseline)
