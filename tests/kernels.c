/* Runs the platform headers with no Python, so that they can be cross-compiled and emulated.
 * The portable kernels, which the Python tests compare with NumPy, are the reference. */
#include <stdio.h>
#include <stdlib.h>

#include "casts.h"
#include "copy.h"
#include "delta.h"
#include "descend.h"
#include "half.h"
#include "interleave.h"
#include "lock.h"
#include "moments.h"
#include "pool.h"
#include "region.h"
#include "steps.h"

#define CHECK(condition) \
    if (!(condition)) printf("line %d failed: %s\n", __LINE__, #condition), exit(1)

enum { FINITE = 0x7c00, COUNT = 6 * FINITE + 3 };
static char expected[8 * COUNT], got[8 * COUNT];

static void compare(rm_kernel kernel, const void *in, size_t count, size_t width) {
    rm_use_vector = 0;
    int overflow = kernel(expected, in, count);
    rm_use_vector = rm_vector_available();
    CHECK(kernel(got + 1, in, count) == overflow);
    CHECK(!memcmp(got + 1, expected, count * width));
}

/* Every half, every midpoint between two, and the nearest values on either side of that. */
static void check_halves(void) {
    static uint16_t halves[2 * FINITE + 2];
    static float floats[COUNT];
    static double doubles[COUNT];
    for (int i = 0; i < 2 * FINITE + 2; i++) halves[i] = (uint16_t)(i / 2 | (i % 2) << 15);
    compare(rm_f16_to_f32, halves, 2 * FINITE + 2, 4);
    compare(rm_f16_to_f64, halves, 2 * FINITE + 2, 8);
    for (int i = 0; i < 6 * FINITE; i++) {
        uint16_t half = (uint16_t)(i / 6);
        double above = half + 1 == FINITE ? 65536 : rm_half_value(half + 1);
        double middle = (rm_half_value(half) + above) / (i % 2 ? -2 : 2);
        double toward = i % 3 == 0 ? middle : i % 3 == 1 ? 0 : 2 * middle;
        floats[i] = nextafterf((float)middle, (float)toward);
        doubles[i] = nextafter(middle, toward);
    }
    for (size_t count = COUNT - 9; count <= COUNT; count += 9) { /* the longer overflows */
        compare(rm_f32_to_f16, floats, count, 2);
        compare(rm_f64_to_f16, doubles, count, 2);
    }
}

static void check_copies(void) {
    static char stack[4 * 600], frames[sizeof stack];
    const uint32_t order[] = {0, 1, 2, 3};
    for (size_t i = 0; i < sizeof stack; i++) stack[i] = (char)(i * 31 / 7);
    for (size_t unit = 1; unit <= 5; unit++) {
        rm_deinterleave(frames, stack, 4, unit, 600 / unit);
        CHECK(frames[600] == stack[unit]);
        rm_interleave(got, frames, order, order, 4, unit, 600 / unit);
        CHECK(!memcmp(got, stack, sizeof stack));
    }
    for (size_t size = 64; size < 300; size++) {
        memset(got, 0, size + 1);
        rm_copy_prefetching(got, stack + 1, size, frames);
        CHECK(!memcmp(got, stack + 1, size) && !got[size]);
    }
}

static uint64_t random_bits(void) {
    static uint64_t state = 1;
    return (state = state * 6364136223846793005u + 1442695040888963407u) >> 24;
}

/* Two steps of one environment, of which the second differs from the first's end in one byte. */
static void check_steps(size_t size, size_t byte, void (*write)(rm_group *)) {
    static rm_group group;
    size_t stride = sizeof(rm_record) + (size + 3) / 4 * 4;
    char *records = calloc(2, stride), *frames = calloc(2 * size + 64, 1);
    char *in = malloc(2 * size + 1);
    rm_record *first = (rm_record *)records, *second = (rm_record *)(records + stride);
    rm_place places[2] = {{7, 3}};
    rm_track track = {1};
    float reward = 2;
    uint8_t flags = 0;
    for (size_t i = 0; i < size; i++) frames[i] = in[i] = (char)random_bits(), in[size + i] = ~in[i];
    in[byte < size ? byte : 2 * size] ^= 1;
    memset(got, 0, size + 64), memset(expected, 0, size + 64), memcpy(expected + 1, in, size);
    rm_copy_value(got + 1, in, size);
    CHECK(!memcmp(got, expected, size + 64));
    memset(expected, 0, 2 * size + 64);
    memcpy(expected, frames, size), memcpy(expected + size, in + size, size);
    second->bits = 4, second->state = 1;
    group = (rm_group){.count = 1, .head = 1, .position = 1, .live = 1, .capacity = 2,
                       .records = (char *)second, .frames = frames, .places = places + 1,
                       .tracks = &track, .stride = stride, .frame_bytes = size,
                       .column_offset = sizeof(rm_record), .column_bytes = size, .states = in,
                       .next_states = in + size, .values = in, .rewards = &reward, .flags = &flags};
    write(&group);
    CHECK(group.beginning_count == (byte < size) && first->bits == (byte < size ? 0 : 4));
    CHECK(byte < size || (places[1][0] == 7 && places[1][1] == 4));
    CHECK(second->next_state == 1 && second->reward == 2 && track.open == 2 && !group.end_count);
    CHECK(!memcmp(frames, expected, 2 * size + 64));
    CHECK(!memcmp(second + 1, in, size));
    free(records), free(frames), free(in);
}

static void write_as_chosen(rm_group *group) { rm_write_group(group); }

/* Noise, runs and repeats, over some of what is there. */
static void scribble(char *frame, size_t size) {
    for (int stroke = random_bits() % 40; stroke; stroke--) {
        size_t at = random_bits() % size;
        size_t length = random_bits() % ((size_t)2 << random_bits() % 10);
        size_t distance = random_bits() % ((size_t)2 << random_bits() % 8);
        for (; length-- && at < size; at++)
            frame[at] = distance && distance <= at ? frame[at - distance] : (char)random_bits();
    }
}

/* Each array has just the room that the codec asks for, so that a sanitizer sees any excess. */
static void check_codec(size_t size) {
    char *base = calloc(size, 1), *frame = malloc(size), *table = malloc(RM_TABLE_BYTES);
    char *key_out = malloc(size), *delta_out = malloc(size + 7);
    char *stored = calloc(size + RM_CODEC_SLACK, 1);
    char *scratch = malloc(rm_delta_scratch_bytes(size));
    scribble(base, size);
    scribble(memcpy(frame, base, size), size);
    for (int is_delta = 0; is_delta < 2; is_delta++) {
        size_t count = is_delta ? rm_delta_encode(stored, size, frame, base, size, scratch)
                                : rm_lz4_encode(stored, size, frame, size, table);
        char *out = is_delta ? delta_out : key_out;
        for (int damage = 0; count && damage < 30; damage++) {
            memcpy(out, base, size);
            int is_sound = is_delta ? rm_delta_apply(out, size, stored, count, scratch)
                                    : rm_lz4_decode(out, size, stored, count);
            CHECK(damage || (is_sound && !memcmp(out, frame, size)));
            stored[random_bits() % count] = random_bits() % 3 ? (char)random_bits() : (char)255;
            if (damage > 20) count = random_bits() % size + 1;
        }
    }
    uint8_t thinned[80], plain[64] = {0}, vector[64] = {0}, bitmap[8] = {(uint8_t)random_bits()};
    for (int i = 0; i < 80; i++) thinned[i] = (uint8_t)random_bits();
    CHECK(rm_thicken_plain(plain, 64, bitmap, thinned, thinned + 72) ==
          rm_thicken(vector, 64, bitmap, thinned, thinned + 72));
    CHECK(!memcmp(plain, vector, 64));
    free(base), free(frame), free(table), free(key_out), free(delta_out);
    free(stored), free(scratch);
}

static void check_sums(void) {
    const float block[] = {1, 2, 3, 4, 5, 6};
    double shift, sum, squares;
    rm_find_summer('f', 4, rm_vector_available())((const char *)block, 6, 1, 1, &shift, &sum, &squares);
    CHECK(shift == 1 && sum == 15 && squares == 55);
}

static void check_searches(void) {
    const double level[] = {1, 0, 2, 0, 0, 3, 1, 0};
    const uint32_t found[] = {0, 2, 5, 6};
    double targets[] = {0, 1, 5.5, 99};
    uint32_t out[4] = {0};
    size_t done = rm_descend(level, level, targets, out, 4);
    for (size_t i = 0; i < done; i++) CHECK(out[i] == found[i]);
}

typedef struct {
    rm_lock lock;
    size_t total;
} tally;

static void count_under_lock(void *context, size_t index, int worker) {
    tally *shared = context;
    while (rm_lock_wait(&shared->lock) == RM_BUSY) {}
    shared->total += index;
    rm_lock_release(&shared->lock);
}

static void check_threads_and_memory(void) {
    char *base = rm_region_reserve(RM_HUGE_PAGE);
    CHECK(base && rm_commit_private(base, 1 << 16) == 0);
    tally *shared = (tally *)base;
    rm_lock_init(&shared->lock, 0);
    rm_guard_forks();
    rm_pool_init();
    rm_pool_resize(3);
    rm_pool_run(count_under_lock, shared, 50001);
    CHECK(shared->total == (size_t)50001 * 25000);
    rm_pool_resize(0);
    rm_region_release(base, RM_HUGE_PAGE);
    void *block = rm_aligned_allocate(64, 100);
    CHECK(block && (size_t)block % 64 == 0);
    rm_aligned_free(block);
}

int main(void) {
    check_halves();
    check_copies();
    for (size_t size = 0; size <= RM_SHORT_BYTES + 2; size += size < 600 || size >= 2048 ? 1 : 8)
        for (size_t byte = 0; byte <= size; byte++)
            check_steps(size, byte, write_as_chosen), check_steps(size, byte, rm_write_baseline);
    for (int turn = 0; turn < 20000; turn++)
        check_codec(256 + random_bits() % (16 << turn % 11));
    check_sums();
    check_searches();
    check_threads_and_memory();
    printf("the kernels agree (vector conversion: %s)\n", rm_vector_available() ? "on" : "off");
    return 0;
}
