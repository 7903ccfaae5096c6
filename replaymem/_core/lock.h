/* The lock of a ring, and what keeps fork() from copying one while it is held.
 *
 * A holder runs only C and never waits for the GIL. It either has the GIL,
 * which rules out a fork from Python, or is counted in rm_detached, which a
 * fork waits out.
 */
#ifndef RM_LOCK_H
#define RM_LOCK_H

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

typedef pthread_mutex_t rm_lock;

static inline void rm_lock_init(rm_lock *lock) { pthread_mutex_init(lock, NULL); }
static inline int rm_lock_try(rm_lock *lock) { return pthread_mutex_trylock(lock) == 0; }
static inline void rm_lock_acquire(rm_lock *lock) { pthread_mutex_lock(lock); }
static inline void rm_lock_release(rm_lock *lock) { pthread_mutex_unlock(lock); }

static atomic_int rm_detached;

/* Call the first before releasing the GIL, and the second before taking it back. */
static inline void rm_detached_begin(void) { atomic_fetch_add(&rm_detached, 1); }
static inline void rm_detached_end(void) { atomic_fetch_sub(&rm_detached, 1); }

static inline void rm_wait_for_detached(void) {
    struct timespec pause = {0, 50000};
    while (atomic_load(&rm_detached)) nanosleep(&pause, NULL);
}

static inline void rm_guard_forks(void) { pthread_atfork(rm_wait_for_detached, NULL, NULL); }

/* Keeps the stores before it ahead of those after it, as a killed writer leaves them. */
static inline void rm_order_stores(void) { atomic_signal_fence(memory_order_seq_cst); }

#endif
