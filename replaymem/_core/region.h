/* Address space that is reserved whole and made usable a piece at a time.
 *
 * Reserving costs no memory and counts against no commit limit, so addresses
 * never move as the region grows. A page is resident only once it is touched.
 */
#ifndef RM_REGION_H
#define RM_REGION_H

#include <stddef.h>
#include <sys/mman.h>

static inline char *rm_region_reserve(size_t size) {
    void *base = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    return base == MAP_FAILED ? NULL : (char *)base;
}

/* `start` lies on a page boundary. Returns zero if the system refuses. */
static inline int rm_region_commit(char *start, size_t size) {
    return mprotect(start, size, PROT_READ | PROT_WRITE) == 0;
}

static inline void rm_region_release(char *base, size_t size) { munmap(base, size); }

/* Random reads of a large array mostly wait for the TLB without huge pages. */
static inline void rm_advise_huge_pages(char *start, size_t size) {
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE);
#endif
}

#endif
