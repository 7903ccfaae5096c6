from ..store.engine cimport Engine

cdef Engine allocate(capacity, tuple state_shape, action_dim, dtype, eager, seed)
cdef int add_episode(Engine engine, stats, initial_state, sequence) except -1
cdef Py_ssize_t size(Engine engine) noexcept
cdef object random_indexes(Engine engine, n)
cdef object batch(Engine engine, stats, idxs)
