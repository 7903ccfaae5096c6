# Raw pointers into a mapping are beyond Cython's checks and AddressSanitizer's. A checked
# build aborts on an index that is out of range; any other compiles these away.

cdef extern from * nogil:
    """
    #ifdef RM_CHECKED
    #include <stdio.h>
    #include <stdlib.h>
    static inline size_t rm_bounded(size_t index, size_t limit) {
        if (index >= limit) fprintf(stderr, "index %zu is not below %zu\\n", index, limit), abort();
        return index;
    }
    #else
    #define rm_bounded(index, limit) ((size_t)(index))
    #endif
    """
    size_t bounded "rm_bounded"(size_t index, size_t limit)
