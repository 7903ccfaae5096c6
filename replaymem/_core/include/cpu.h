/* What an x86-64 processor can do. The compilers' own checks find nothing in a Windows DLL. */
#pragma once

enum { RM_CPU_KNOWN = 1, RM_CPU_SSE42 = 2, RM_CPU_AVX2 = 4, RM_CPU_F16C = 8, RM_CPU_INTEL = 16 };
enum { RM_CPU_ZEN5 = 32 /* or later */ };

#if defined(__x86_64__)
#include <cpuid.h>

#define RM_AVX2 __attribute__((target("avx2")))

__attribute__((noinline, cold)) static int rm_ask_cpu(void) {
    unsigned leaves, a, b, c, d, saved = 0;
    __cpuid(0, leaves, b, c, d);
    int found = RM_CPU_KNOWN | (b == signature_INTEL_ebx ? RM_CPU_INTEL : 0);
    int is_amd = b == signature_AMD_ebx;
    __cpuid(1, a, b, c, d);
    found |= is_amd && (a >> 8 & 0xf) + (a >> 20 & 0xff) >= 0x1a ? RM_CPU_ZEN5 : 0;
    found |= (c & bit_SSE4_2 ? RM_CPU_SSE42 : 0) | (c & bit_F16C ? RM_CPU_F16C : 0);
    if (c & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (leaves < 7 || (saved & 6) != 6) return found; /* the system must save the wide registers */
    __cpuid_count(7, 0, a, b, c, d);
    return found | (b & bit_AVX2 ? RM_CPU_AVX2 : 0);
}

static inline int rm_cpu_has(int wanted) {
    static int known; /* asking takes microseconds in a virtual machine */
    int found = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!found) __atomic_store_n(&known, found = rm_ask_cpu(), __ATOMIC_RELAXED);
    return (found & wanted) == wanted;
}
#else /* so that code for AVX2 compiles anywhere, and is never chosen */
#define RM_AVX2
#define rm_cpu_has(wanted) 0
#endif
