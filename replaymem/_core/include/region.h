/* The system calls behind a region: address space that is made usable a piece at a time.
 *
 * Each returns 0 or an error number, unless it says otherwise.
 */
#pragma once

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#define RM_HUGE_PAGE ((size_t)1 << 21)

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
#define RM_MAP_FIXED_NOREPLACE 0x100000 /* Linux 4.17; older kernels take the address as a hint */

/* By its number: a Python built against an old C library, as conda's is, has no memfd_create. */
static inline int rm_create_memory_file(const char *name) {
    return (int)syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */);
}

/* Random reads of a large array mostly wait for the TLB without huge pages. */
static inline void rm_advise_huge_pages(char *start, size_t size) {
    madvise(start, size, MADV_HUGEPAGE);
}

/* Maps a piece of a file, or private memory if that is -1. Unless the addresses are `reserved`,
 * something else may have come to lie there, and is left alone. */
static inline int rm_region_map(char *start, size_t size, int file, int64_t offset, int reserved) {
    int kind = file < 0 ? MAP_PRIVATE | MAP_ANON | MAP_NORESERVE : MAP_SHARED;
    void *mapped = mmap(start, size, PROT_READ | PROT_WRITE,
                        kind | (reserved ? MAP_FIXED : RM_MAP_FIXED_NOREPLACE), file, offset);
    if (mapped == MAP_FAILED) return errno;
    return mapped == start ? 0 : (munmap(mapped, size), EEXIST);
}

static inline int rm_resize_file(int file, int64_t size) {
    return ftruncate(file, size) ? errno : 0;
}

/* The largest size that this process may give a file. */
static inline int64_t rm_file_size_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur > INT64_MAX ? INT64_MAX
                                                                         : (int64_t)limit.rlim_cur;
}

static inline int rm_allocate(int file, int64_t offset, size_t size) {
    int error;
    do error = posix_fallocate(file, offset, size);
    while (error == EINTR);
    return error;
}

/* Gives pages to the piece of a file that is mapped at `start`. */
static inline int rm_commit_file(char *start, size_t size, int file, int64_t offset, int on_disk) {
    /* Most systems give shared memory huge pages only when asked for each. */
    for (; !on_disk && size >= RM_HUGE_PAGE && (size_t)start % RM_HUGE_PAGE == 0;
         start += RM_HUGE_PAGE, offset += RM_HUGE_PAGE, size -= RM_HUGE_PAGE) {
        int error = rm_allocate(file, offset, 1);
        if (error) return error;
        (void)*(volatile char *)start;
        madvise(start, RM_HUGE_PAGE, RM_MADV_COLLAPSE);
        if ((error = rm_allocate(file, offset, RM_HUGE_PAGE))) return error;
    }
    return size ? rm_allocate(file, offset, size) : 0;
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
static inline int rm_region_map(char *start, size_t size, int file, int64_t offset, int reserved) {
    return ENOSYS;
}
static inline int rm_resize_file(int file, int64_t size) { return ENOSYS; }
static inline int64_t rm_file_size_limit(void) { return INT64_MAX; }
static inline int rm_commit_file(char *start, size_t size, int file, int64_t offset, int on_disk) {
    return ENOSYS;
}
static inline void rm_request_pages(const char *start, size_t size) {}
static inline long rm_disk_reads(void) { return 0; }
#endif
