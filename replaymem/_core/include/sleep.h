/* Sleeps on a word that may lie in shared memory. A sleeper holds nothing, so it may die. */
#pragma once

#include <stdint.h>
#include <time.h>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Until it is woken, or a signal comes, or the time is up, which must be under a second. */
static inline void rm_sleep_on(uint32_t *word, double seconds) {
    struct timespec span = {0, (long)(seconds * 1e9)};
    syscall(SYS_futex, word, FUTEX_WAIT, 1, &span, NULL, 0);
}

static inline void rm_wake_all(uint32_t *word) {
    *word = 0;
    syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX, NULL, NULL, 0);
}
#else
static inline void rm_sleep_on(uint32_t *word, double seconds) {
    struct timespec nap = {0, 100000};
    for (; seconds > 0 && *(volatile uint32_t *)word; seconds -= 1e-4) nanosleep(&nap, NULL);
}

static inline void rm_wake_all(uint32_t *word) { *word = 0; }
#endif
