cdef extern from "lock.h" nogil:
    ctypedef struct Lock "rm_lock":
        pass

    enum:
        RM_BUSY, RM_TAKEN, RM_INHERITED

    void rm_lock_init(Lock* lock, bint shared)
    int rm_lock_try(Lock* lock)
    int rm_lock_wait(Lock* lock)
    void rm_lock_repaired(Lock* lock)
    void rm_lock_release(Lock* lock)
    int rm_lock_byte(int file, int byte, bint locks, bint waits)
    void rm_detached_begin()
    void rm_detached_end()
    void rm_guard_forks()
    void rm_order_stores()
