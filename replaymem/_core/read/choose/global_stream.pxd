# Draws positions from NumPy's global stream, as the drop-ins must. It needs the GIL and no lock.

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset
from numpy.random cimport bitgen_t


cdef inline int draw_global(object generator, int64_t* out, Py_ssize_t count,
                            uint32_t bound) except -1:
    """The values of `np.random.randint(0, bound, count)`, leaving the stream as it would.

    Fetch `generator` for each call, since `np.random.set_bit_generator` can replace it.
    """
    if bound == 1:
        memset(out, 0, count * sizeof(int64_t))
        return 0
    cdef uint32_t value, mask = 1
    while mask < bound - 1:
        mask = 2 * mask + 1

    cdef bitgen_t* bits = <bitgen_t*>PyCapsule_GetPointer(generator.capsule, "BitGenerator")
    cdef Py_ssize_t drawn = 0
    lock = generator.lock
    lock.acquire()
    while drawn < count:
        # Rejections are too frequent to predict, so overwrite rather than branch.
        value = bits.next_uint32(bits.state) & mask
        out[drawn] = value
        drawn += value < bound
    lock.release()
    return 0
