/* A NumPy allocator that keeps the last few released blocks for reuse.
 *
 * malloc hands large blocks back to the system, so each fresh batch would
 * page-fault from end to end, which costs ten times the copy that fills it.
 * NumPy calls these with the GIL held.
 */
#pragma once

#include <numpy/arrayobject.h>
#include <stdlib.h>
#include <string.h>

#include "region.h"

#define RM_SPARE_BLOCKS 16
#define RM_SPARE_BYTES ((size_t)256 << 20)
#define RM_BLOCK_HEADER 64 /* holds the size, and keeps the data on a cache line */

static char *rm_spare[RM_SPARE_BLOCKS]; /* oldest first */
static size_t rm_spare_count, rm_spare_bytes;

static inline size_t rm_block_size(const char *block) { return *(const size_t *)block; }

static char *rm_take_spare(size_t index) {
    char *block = rm_spare[index];
    rm_spare_bytes -= rm_block_size(block);
    rm_spare_count--;
    memmove(rm_spare + index, rm_spare + index + 1, (rm_spare_count - index) * sizeof(char *));
    return block;
}

static void *rm_block_malloc(void *context, size_t size) {
    for (size_t i = rm_spare_count; i-- > 0;) {
        size_t spare = rm_block_size(rm_spare[i]);
        if (size <= spare && spare - size <= size / 4) return rm_take_spare(i) + RM_BLOCK_HEADER;
    }
    int huge = size >= RM_HUGE_PAGE;
    void *block = rm_aligned_allocate(huge ? RM_HUGE_PAGE : 64, size + RM_BLOCK_HEADER);
    if (!block) return NULL;
    if (huge) rm_advise_huge_pages((char *)block, size);
    *(size_t *)block = size;
    return (char *)block + RM_BLOCK_HEADER;
}

static void rm_block_free(void *context, void *data, size_t unused) {
    if (!data) return;
    char *block = (char *)data - RM_BLOCK_HEADER;
    size_t size = rm_block_size(block);
    if (size > RM_SPARE_BYTES / 2) {
        rm_aligned_free(block);
        return;
    }
    while (rm_spare_count == RM_SPARE_BLOCKS || rm_spare_bytes + size > RM_SPARE_BYTES)
        rm_aligned_free(rm_take_spare(0));
    rm_spare[rm_spare_count++] = block;
    rm_spare_bytes += size;
}

static void *rm_block_calloc(void *context, size_t count, size_t size) {
    void *data = rm_block_malloc(context, count * size);
    return data ? memset(data, 0, count * size) : NULL;
}

static void *rm_block_realloc(void *context, void *old, size_t size) {
    void *data = rm_block_malloc(context, size);
    if (data && old) {
        size_t held = rm_block_size((char *)old - RM_BLOCK_HEADER);
        memcpy(data, old, held < size ? held : size);
        rm_block_free(context, old, 0);
    }
    return data;
}

static PyDataMem_Handler rm_recycler = {
    "replaymem", 1, {NULL, rm_block_malloc, rm_block_calloc, rm_block_realloc, rm_block_free}};
