cdef extern from "short.h" nogil:
    const size_t RM_LOADED_BYTES
    void rm_copy_value(char* out, const char* source, size_t size) noexcept
