cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_Check


cdef extern from "numpy/arrayscalars.h":
    """
    #define rm_is_float32(value) PyArray_IsScalar(value, Float32)
    #define rm_is_int64(value) PyArray_IsScalar(value, Int64)
    #define rm_is_true(value) ((value) == Py_True || (value) == PyArrayScalar_True)
    #define rm_is_false(value) ((value) == Py_False || (value) == PyArrayScalar_False)
    """
    bint _is_float32 "rm_is_float32"(object value)
    bint _is_int64 "rm_is_int64"(object value)
    bint is_true "rm_is_true"(object value)
    bint is_false "rm_is_false"(object value)


cdef inline bint read_number(object value, double* out) noexcept:
    """Read one of the usual Python or NumPy scalars. False leaves it to the slow path."""
    cdef int overflow
    cdef float single
    cdef cnp.npy_int64 integer
    if PyFloat_Check(value):
        out[0] = PyFloat_AS_DOUBLE(value)
    elif PyLong_Check(value):
        out[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow
    elif _is_float32(value):
        cnp.PyArray_ScalarAsCtype(value, &single)
        out[0] = single
    elif _is_int64(value):
        cnp.PyArray_ScalarAsCtype(value, &integer)
        out[0] = integer
    else:
        return False
    return True
