# Finds the kernel that converts between two dtypes.
#
# Only columns.pyx may cimport it: each extension would have its own `rm_use_vector`, set by no one.

cimport numpy as cnp

from .format cimport Kernel


cdef extern from "half.h" nogil:
    int rm_use_vector
    int rm_vector_available()
    int rm_f32_to_f16(char*, const char*, size_t) noexcept
    int rm_f64_to_f16(char*, const char*, size_t) noexcept
    int rm_f16_to_f32(char*, const char*, size_t) noexcept
    int rm_f16_to_f64(char*, const char*, size_t) noexcept

cdef extern from "casts.h" nogil:
    int rm_f64_to_f32(char*, const char*, size_t) noexcept
    Kernel rm_find_widening(char, size_t, char, size_t)


cdef inline Kernel narrowing(int source_type, int stored_type) noexcept nogil:
    """The kernel from one float type to a narrower one, or NULL."""
    if stored_type == cnp.NPY_FLOAT16 and source_type == cnp.NPY_FLOAT32:
        return rm_f32_to_f16
    if stored_type == cnp.NPY_FLOAT16 and source_type == cnp.NPY_FLOAT64:
        return rm_f64_to_f16
    if stored_type == cnp.NPY_FLOAT32 and source_type == cnp.NPY_FLOAT64:
        return rm_f64_to_f32
    return NULL


cdef inline Kernel widening(cnp.dtype stored, cnp.dtype wide) noexcept:
    """The kernel from a type to a wider one that holds all its values, or NULL."""
    if stored.type_num == cnp.NPY_FLOAT16 and wide.type_num == cnp.NPY_FLOAT32:
        return rm_f16_to_f32
    if stored.type_num == cnp.NPY_FLOAT16 and wide.type_num == cnp.NPY_FLOAT64:
        return rm_f16_to_f64
    cdef char kind = b"u" if stored.kind == b"b" else stored.kind
    return rm_find_widening(kind, stored.itemsize, wide.kind, wide.itemsize)


cdef inline bint choose_kernels(bint vector) noexcept nogil:
    """True if the vector ones were wanted, and this processor has them."""
    global rm_use_vector
    rm_use_vector = vector and rm_vector_available()
    return rm_use_vector
