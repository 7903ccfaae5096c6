/* Moves frames into and out of a history that lies term by term.
 *
 * A frame is one step's terms side by side. The history has the first term of each of its `depth`
 * frames, then the second of each, and so on. `terms` has their sizes in bytes, and ends with 0.
 */
#ifndef RM_TERMS_H
#define RM_TERMS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define RM_INLINED static inline __attribute__((always_inline))

/* Most terms are a few numbers, for which a call to memcpy costs more than the copy. */
#define RM_BY_WORD(kernel, term, ...)                                                     \
    if (term >= 32) kernel(32, term, __VA_ARGS__);                                        \
    else if (term >= 16) kernel(16, term, __VA_ARGS__);                                   \
    else if (term >= 8) kernel(8, term, __VA_ARGS__);                                     \
    else if (term >= 4) kernel(4, term, __VA_ARGS__);                                     \
    else kernel(1, term, __VA_ARGS__)

RM_INLINED void rm_copy_term(size_t word, size_t term, char *out, const char *in) {
    size_t last = term - word; /* the last word may overlap the one before it */
    for (size_t at = 0; at < last; at += word) memcpy(out + at, in + at, word);
    memcpy(out + last, in + last, word);
}

RM_INLINED void rm_join_term(size_t word, size_t term, char *out, const char *frames,
                             const uint32_t *slots, const uint32_t *upcoming, size_t depth,
                             size_t size) {
    for (size_t frame = 0; frame < depth; frame++) {
        const char *later = frames + upcoming[frame] * size;
        for (size_t at = 0; at < term; at += 64) __builtin_prefetch(later + at, 0, 2);
        if (word == 32) __builtin_prefetch(later + term - 1, 0, 2);
        rm_copy_term(word, term, out + frame * term, frames + slots[frame] * size);
    }
}

RM_INLINED void rm_split_term(size_t word, size_t term, char *frames, const char *in, size_t depth,
                              size_t size) {
    for (size_t frame = 0; frame < depth; frame++)
        rm_copy_term(word, term, frames + frame * size, in + frame * term);
}

/* Joins the frames of `size` bytes at `slots` into one history. Those at `upcoming` come next. */
static inline void rm_join_terms(char *history, const char *frames, const uint32_t *slots,
                                 const uint32_t *upcoming, size_t depth, size_t size,
                                 const size_t *terms) {
    for (size_t term; (term = *terms); terms++) {
        RM_BY_WORD(rm_join_term, term, history, frames, slots, upcoming, depth, size);
        history += depth * term, frames += term;
    }
}

/* Splits one history into `depth` consecutive frames. */
static inline void rm_split_terms(char *frames, const char *history, size_t depth, size_t size,
                                  const size_t *terms) {
    for (size_t term; (term = *terms); terms++) {
        RM_BY_WORD(rm_split_term, term, frames, history, depth, size);
        history += depth * term, frames += term;
    }
}

#endif
