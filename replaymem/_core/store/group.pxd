from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "steps.h" nogil:
    const int RM_BROKEN, RM_GROUP_ROWS, RM_LINK_SHIFT
    ctypedef uint64_t rm_place
    ctypedef struct rm_track:
        int64_t open
    ctypedef struct rm_end:
        uint32_t index, episode, final
    ctypedef struct rm_beginning:
        uint16_t index, is_break
    ctypedef struct Group "rm_group":
        int64_t count, head, position, live, capacity
        char* records
        char* frames
        rm_place* places
        rm_track* tracks
        int64_t stride, ahead, frame_bytes, column_offset, column_bytes
        const int64_t* envs
        const char* states
        const char* next_states
        const char* values
        const float* rewards
        const uint8_t* flags
        int64_t end_count, beginning_count
        rm_end* ends
        rm_beginning* beginnings
        int32_t* last_rows
    int64_t rm_link_to(const Group* group, const rm_track* track, int64_t index) noexcept
    int64_t rm_rows_back(const Group* group, int64_t link, int64_t index) noexcept
    void rm_write_group(Group* group) noexcept
