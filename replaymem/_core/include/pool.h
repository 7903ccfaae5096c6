/* A few helper threads for large copies.
 *
 * They start on first use, sleep between jobs, and are stopped before a fork.
 * The caller works too and tasks are claimed one by one, so a helper that wakes
 * late costs nothing. One job runs at a time; a second caller works alone.
 */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

#define RM_MAX_HELPERS 15

/* `worker` is below `count`, and differs between the threads of one job. */
typedef void (*rm_task)(void *context, size_t index, int worker);

typedef struct {
    rm_task task;
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_int helping, workers;
} rm_job;

static struct {
    pthread_mutex_t owner; /* held for a whole job; guards the last three members */
    pthread_mutex_t mutex; /* guards the next four */
    pthread_cond_t posted;
    rm_job *job;
    unsigned long serial;
    int stopping;
    int wanted, started;
    pthread_t helpers[RM_MAX_HELPERS];
} rm_pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void rm_work(rm_job *job) {
    int worker = -1;
    for (size_t i; (i = atomic_fetch_add(&job->next, 1)) < job->count;) {
        if (worker < 0) worker = atomic_fetch_add(&job->workers, 1);
        job->task(job->context, i, worker);
    }
}

static void *rm_help(void *unused) {
    unsigned long seen = 0;
    pthread_mutex_lock(&rm_pool.mutex);
    while (!rm_pool.stopping) {
        rm_job *job = rm_pool.job;
        if (!job || rm_pool.serial == seen) {
            pthread_cond_wait(&rm_pool.posted, &rm_pool.mutex);
            continue;
        }
        seen = rm_pool.serial;
        atomic_fetch_add(&job->helping, 1);
        pthread_mutex_unlock(&rm_pool.mutex);
        rm_work(job);
        atomic_fetch_sub(&job->helping, 1); /* the job may vanish from here on */
        pthread_mutex_lock(&rm_pool.mutex);
    }
    pthread_mutex_unlock(&rm_pool.mutex);
    return NULL;
}

static void rm_post(rm_job *job, int stopping) {
    pthread_mutex_lock(&rm_pool.mutex);
    rm_pool.job = job;
    rm_pool.stopping = stopping;
    rm_pool.serial++;
    pthread_mutex_unlock(&rm_pool.mutex);
    if (job || stopping) pthread_cond_broadcast(&rm_pool.posted);
}

static void rm_start_helpers(void) {
#ifndef _WIN32
    sigset_t all, previous; /* signals belong to the interpreter's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
#endif
    while (rm_pool.started < rm_pool.wanted &&
           !pthread_create(&rm_pool.helpers[rm_pool.started], NULL, rm_help, NULL))
        rm_pool.started++;
    rm_pool.wanted = rm_pool.started;
#ifndef _WIN32
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
#endif
}

static void rm_pool_halt(void) {
    pthread_mutex_lock(&rm_pool.owner);
    rm_post(NULL, 1);
    while (rm_pool.started) pthread_join(rm_pool.helpers[--rm_pool.started], NULL);
    rm_post(NULL, 0);
}

static void rm_pool_resume(void) { pthread_mutex_unlock(&rm_pool.owner); }

static void rm_pool_init(void) {
#ifndef _WIN32
    pthread_atfork(rm_pool_halt, rm_pool_resume, rm_pool_resume);
#endif
}

/* Returns the number of helpers that were wanted before. */
static int rm_pool_resize(int helpers) {
    rm_pool_halt();
    int previous = rm_pool.wanted;
    rm_pool.wanted = helpers;
    rm_pool_resume();
    return previous;
}

/* Runs task(context, i, worker) for every i below count, and returns when all are done. */
static void rm_pool_run(rm_task task, void *context, size_t count) {
    rm_job job = {task, context, count, 0, 0, 0};
    if (pthread_mutex_trylock(&rm_pool.owner)) {
        rm_work(&job);
        return;
    }
    if (rm_pool.started < rm_pool.wanted) rm_start_helpers();
    rm_post(&job, 0);
    rm_work(&job);
    rm_post(NULL, 0);
    while (atomic_load(&job.helping)) sched_yield();
    pthread_mutex_unlock(&rm_pool.owner);
}
