/* Address space that is reserved whole and made usable a piece at a time.
 *
 * Reserving costs no memory and counts against no commit limit, so addresses
 * never move as the region grows. A private page is resident only once it is
 * touched. A file's pages are allocated as they are committed, since touching
 * one that has no room would raise SIGBUS.
 */
#ifndef RM_REGION_H
#define RM_REGION_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#define RM_HUGE_PAGE ((size_t)1 << 21)

typedef struct {
    char *base;
    int file; /* -1 for private memory */
    int on_disk;
    int64_t offset; /* of `base` in the file */
    int error;      /* why the last commit failed */
} rm_backing;

#ifdef _WIN32
#include <malloc.h>
#include <windows.h>

#define rm_aligned_allocate(alignment, size) _aligned_malloc(size, alignment)
#define rm_aligned_free _aligned_free

static inline char *rm_region_reserve(size_t size) {
    return (char *)VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_NOACCESS);
}
static inline void rm_region_release(char *base, size_t size) { VirtualFree(base, 0, MEM_RELEASE); }
static inline int rm_commit_private(char *start, size_t size) {
    return VirtualAlloc(start, size, MEM_COMMIT, PAGE_READWRITE) ? 0 : ENOMEM;
}
#else
#include <stdlib.h>
#include <sys/mman.h>

static inline void *rm_aligned_allocate(size_t alignment, size_t size) {
    void *block;
    return posix_memalign(&block, alignment, size) ? NULL : block;
}
#define rm_aligned_free free

static inline char *rm_region_reserve(size_t size) {
    void *base = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    return base == MAP_FAILED ? NULL : (char *)base;
}
static inline void rm_region_release(char *base, size_t size) { munmap(base, size); }
static inline int rm_commit_private(char *start, size_t size) {
    return mprotect(start, size, PROT_READ | PROT_WRITE) ? errno : 0;
}
#endif

#ifdef __linux__
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RM_MADV_COLLAPSE 25 /* Linux 6.1; older kernels refuse it */

/* By its number: a Python built against an old C library, as conda's is, has no memfd_create. */
static inline int rm_create_memory_file(const char *name) {
    return (int)syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */);
}

/* Random reads of a large array mostly wait for the TLB without huge pages. */
static inline void rm_advise_huge_pages(char *start, size_t size) {
    madvise(start, size, MADV_HUGEPAGE);
}

static inline int rm_region_map(const rm_backing *backing, size_t size) {
    void *mapped = mmap(backing->base, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                        backing->file, backing->offset);
    return mapped == MAP_FAILED ? errno : 0;
}

static inline int rm_allocate(const rm_backing *backing, char *start, size_t size) {
    int error;
    do error = posix_fallocate(backing->file, backing->offset + (start - backing->base), size);
    while (error == EINTR);
    return error;
}

static inline int rm_commit_file(const rm_backing *backing, char *start, size_t size) {
    /* Most systems give shared memory huge pages only when asked for each. */
    for (; !backing->on_disk && size >= RM_HUGE_PAGE && (size_t)start % RM_HUGE_PAGE == 0;
         start += RM_HUGE_PAGE, size -= RM_HUGE_PAGE) {
        int error = rm_allocate(backing, start, 1);
        if (error) return error;
        (void)*(volatile char *)start;
        madvise(start, RM_HUGE_PAGE, RM_MADV_COLLAPSE);
        if ((error = rm_allocate(backing, start, RM_HUGE_PAGE))) return error;
    }
    return size ? rm_allocate(backing, start, size) : 0;
}

/* Starts reading from the disk, and does not wait. */
static inline void rm_request_pages(const char *start, size_t size) {
    size_t into_page = (size_t)start % (size_t)getpagesize();
    madvise((char *)start - into_page, size + into_page, MADV_WILLNEED);
}

/* Grows whenever this process reads from a disk. */
static inline long rm_disk_reads(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) ? 0 : usage.ru_inblock + usage.ru_majflt;
}
#else
static inline int rm_create_memory_file(const char *name) { return errno = ENOSYS, -1; }
static inline void rm_advise_huge_pages(char *start, size_t size) {}
static inline int rm_region_map(const rm_backing *backing, size_t size) { return ENOSYS; }
static inline int rm_commit_file(const rm_backing *backing, char *start, size_t size) { return ENOSYS; }
static inline void rm_request_pages(const char *start, size_t size) {}
static inline long rm_disk_reads(void) { return 0; }
#endif

/* `start` lies on a page boundary. Returns zero if the system refuses. */
static inline int rm_region_commit(rm_backing *backing, char *start, size_t size) {
    backing->error =
        backing->file < 0 ? rm_commit_private(start, size) : rm_commit_file(backing, start, size);
    return !backing->error;
}

#endif
