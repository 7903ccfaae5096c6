/* The loop of store/plain_steps.pxd, which explains it. It does all of a row at once, so that this
 * work fills the wait for the memory of later rows. It only lists the episodes that end and begin,
 * since a call would push its values out of the registers. Each cover has a copy of it. */
#pragma once

#include "short.h"

#define RM_RARELY(condition) __builtin_expect(!!(condition), 0)
#define RM_KEEP(value) __asm__("" : "+r"(value)) /* or the compiler derives many more counters */

enum { RM_BROKEN = -1 }; /* a track's `open`, once another field has shown a silent reset */

/* As store/ has them. */
enum { RM_GROUP_ROWS = 1024, RM_LINK_SHIFT = 2 };
typedef struct { uint32_t bits; float reward; uint32_t state, next_state; } rm_record;
typedef struct { int64_t open, others[3]; } rm_track;
typedef uint32_t rm_place __attribute__((vector_size(8))); /* the episode and the step */

typedef struct { uint32_t index, episode, final; } rm_end;
typedef struct { uint16_t index, is_break; } rm_beginning;

/* The arrays of steps and of rows begin at the group's first. */
typedef struct {
    int64_t count, head, position; /* how many steps, and the id and position of the first */
    int64_t live, capacity;        /* of the ring, before any was evicted for them */
    char *records, *frames;
    rm_place *places;
    rm_track *tracks; /* indexed by `envs`, or without those by the steps */
    int64_t stride, frame_bytes, column_offset, column_bytes;
    int64_t ahead; /* the frame that is evicted so many rows on is loaded now */
    const int64_t *envs;
    const char *states, *next_states, *values;
    const float *rewards;
    const uint8_t *flags;
    /* The loop writes the rest. A step mostly links as the one before it did. */
    int64_t usual_link;
    uint32_t link_bits;
    const rm_place *earlier;
    int64_t end_count, beginning_count;
    rm_end ends[RM_GROUP_ROWS];
    rm_beginning beginnings[RM_GROUP_ROWS];
    int32_t last_rows[RM_GROUP_ROWS]; /* for the other fields */
} rm_group;

/* How many rows before that of step `index` its track's last lies, or 0 if no episode is open. */
RM_INLINE int64_t rm_link_to(const rm_group *group, const rm_track *track, int64_t index) {
    int64_t link = group->head + index + 1 - track->open;
    return link <= group->live + index && link <= group->capacity ? link : 0;
}

/* The same, as a difference of positions. */
RM_INLINE int64_t rm_rows_back(const rm_group *group, int64_t link, int64_t index) {
    return link > group->position + index ? link - group->capacity : link;
}

RM_INLINE void rm_write_rows(rm_group *group, int has_envs, int has_avx, size_t size, int cover) {
    const int64_t stride = group->stride, ahead = group->ahead * stride, no_link = -1;
    char *const frames = group->frames, *record = group->records;
    const char *state = group->states, *value = group->values;
    const uintptr_t to_next_state = (uintptr_t)group->next_states - (uintptr_t)state;
    rm_track *track = group->tracks;
    int64_t index = 0, back = 0, head = group->head;
    group->usual_link = no_link, group->end_count = group->beginning_count = 0;
    do {
        rm_record *row = (rm_record *)record;
        uint32_t slot = 0, next_slot = row->state; /* a beginning gets its slot and place later */
        rm_place place = {0};
        char *out = frames + next_slot * size;
        const char *next_state = (const char *)((uintptr_t)state + to_next_state);
        const char *later = frames + ((rm_record *)(record + ahead))->state * size;
        RM_LOAD(record + 4 * ahead);
        if (has_envs) track = group->tracks + group->envs[index];
        if (RM_RARELY(++head - track->open != group->usual_link)) {
            int64_t link = rm_link_to(group, track, index), rows = rm_rows_back(group, link, index);
            if (!link) {
                rm_step_frame(state, state, out, next_state, later, size, cover, has_avx);
                group->beginnings[group->beginning_count++] =
                    (rm_beginning){index, track->open == RM_BROKEN};
                goto replace_row;
            }
            group->usual_link = rows == link ? link : no_link;
            group->link_bits = link << RM_LINK_SHIFT;
            back = rows * stride, group->earlier = group->places - rows;
        }
        rm_record *before = (rm_record *)(record - back);
        slot = before->next_state;
        if (RM_RARELY(rm_step_frame(frames + slot * size, state, out, next_state, later, size,
                                    cover, has_avx))) {
            group->beginnings[group->beginning_count++] = (rm_beginning){index, 1};
        } else {
            before->bits |= group->link_bits;
            place = group->earlier[index] + (rm_place){0, 1};
        }
    replace_row: /* only now, since it may be `before` */
        if (RM_RARELY(row->bits < 1 << RM_LINK_SHIFT))
            group->ends[group->end_count++] =
                (rm_end){index, group->places[index][0], row->next_state};
        row->state = slot, group->places[index] = place;
        uint32_t flags = row->bits = group->flags[index];
        row->reward = group->rewards[index], row->next_state = next_slot;
        track->open = head & -(int64_t)(flags == 0); /* a branch would often be mispredicted */
        rm_copy_value(record + group->column_offset, value, group->column_bytes);
        index++, track++, record += stride, state += size, value += group->column_bytes;
        RM_KEEP(index); RM_KEEP(head); RM_KEEP(track); RM_KEEP(record); RM_KEEP(state);
    } while (index < group->count);
}

RM_INLINE void rm_write_by_size(rm_group *group, int has_envs, int has_avx) {
    size_t size = group->frame_bytes;
#define RM_WRITE(size, cover) rm_write_rows(group, has_envs, has_avx, size, cover)
    if (size < 4 || size > RM_SHORT_BYTES) RM_WRITE(size, RM_LIBRARY);
    else if (size < 8) RM_WRITE(size, 4);
    else if (size < 16) RM_WRITE(size, 8);
    else if (size == 16) RM_WRITE(16, 16);
    else if (size <= 32) RM_WRITE(size, 16);
    else if (size <= 64) RM_WRITE(size, 32);
    else RM_WRITE(size, RM_LINES);
}

static inline void rm_write_baseline(rm_group *group) { rm_write_by_size(group, !!group->envs, 0); }

RM_AVX2 static inline void rm_write_avx2(rm_group *group) {
    group->envs ? rm_write_by_size(group, 1, 1) : rm_write_by_size(group, 0, 1);
}

RM_INLINE void rm_write_group(rm_group *group) {
    rm_cpu_has(RM_CPU_AVX2) ? rm_write_avx2(group) : rm_write_baseline(group);
}
