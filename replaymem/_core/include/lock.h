/* The lock of a ring, and what keeps fork() from copying it while it is held.
 *
 * A holder of the ring's lock runs only C and never waits for the GIL. It
 * either has the GIL, which rules out a fork from Python, or is counted in
 * rm_detached, which a fork waits out.
 *
 * Between processes the lock is robust: when a holder dies, the next to take
 * it gets RM_INHERITED, repairs what it guards, and calls rm_lock_repaired.
 */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

/* Of one size everywhere, since it may lie in a file. */
typedef union {
    pthread_mutex_t mutex;
    char bytes[64];
} rm_lock;

enum { RM_BUSY, RM_TAKEN, RM_INHERITED };

static inline void rm_lock_init(rm_lock *lock, int shared) {
    pthread_mutexattr_t options;
    pthread_mutexattr_init(&options);
#ifdef __linux__
    if (shared) {
        pthread_mutexattr_setpshared(&options, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&options, PTHREAD_MUTEX_ROBUST);
    }
#endif
    pthread_mutex_init(&lock->mutex, &options);
    pthread_mutexattr_destroy(&options);
}

static inline int rm_lock_outcome(int error) {
    return error == 0 ? RM_TAKEN : error == EOWNERDEAD ? RM_INHERITED : RM_BUSY;
}

static inline int rm_lock_try(rm_lock *lock) {
    return rm_lock_outcome(pthread_mutex_trylock(&lock->mutex));
}

static inline void rm_lock_release(rm_lock *lock) { pthread_mutex_unlock(&lock->mutex); }

#ifdef __linux__
/* Gives up after 20 ms. Signals and forks then get their turn, and a wake-up that died with its
 * process costs no more. */
static inline int rm_lock_sleep(rm_lock *lock) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + 20000000) / 1000000000;
    until.tv_nsec = (until.tv_nsec + 20000000) % 1000000000;
    return rm_lock_outcome(pthread_mutex_timedlock(&lock->mutex, &until));
}
static inline void rm_lock_repaired(rm_lock *lock) { pthread_mutex_consistent(&lock->mutex); }
#else
static inline int rm_lock_sleep(rm_lock *lock) {
    return rm_lock_outcome(pthread_mutex_lock(&lock->mutex));
}
static inline void rm_lock_repaired(rm_lock *lock) {}
#endif

/* Most holders are done sooner than a sleeper could be woken, so it spins first. */
static inline int rm_lock_wait(rm_lock *lock) {
    for (int attempt = 0; attempt < 100; attempt++) {
        int outcome = rm_lock_try(lock);
        if (outcome != RM_BUSY) return outcome;
        for (int spin = 0; spin < 8; spin++) {
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb");
#endif
        }
    }
    return rm_lock_sleep(lock);
}

#ifdef __linux__
#include <fcntl.h>

enum { RM_OFD_SETLK = 37, RM_OFD_SETLKW = 38 }; /* an old C library has no names for them */

/* Locks or unlocks a byte on behalf of an open file. Returns 0 or an error number. */
static inline int rm_lock_byte(int file, int byte, int locks, int waits) {
    struct flock range = {.l_type = locks ? F_WRLCK : F_UNLCK, .l_start = byte, .l_len = 1};
    if (fcntl(file, waits ? RM_OFD_SETLKW : RM_OFD_SETLK, &range) == 0) return 0;
    return errno == EACCES ? EAGAIN : errno;
}
#else
static inline int rm_lock_byte(int file, int byte, int locks, int waits) { return ENOSYS; }
#endif

static atomic_int rm_detached;

/* Call the first before releasing the GIL, and the second before taking it back. */
static inline void rm_detached_begin(void) { atomic_fetch_add(&rm_detached, 1); }
static inline void rm_detached_end(void) { atomic_fetch_sub(&rm_detached, 1); }

static inline void rm_wait_for_detached(void) {
    struct timespec pause = {0, 50000};
    while (atomic_load(&rm_detached)) nanosleep(&pause, NULL);
}

static inline void rm_guard_forks(void) {
#ifndef _WIN32
    pthread_atfork(rm_wait_for_detached, NULL, NULL);
#endif
}

/* Keeps the stores before it ahead of those after it, as a killed writer leaves them. */
static inline void rm_order_stores(void) { atomic_signal_fence(memory_order_seq_cst); }
