from libc.stdint cimport int64_t

from ..store.engine cimport Engine

cdef int update_priorities(Engine engine, ids, priorities, bint rehearses) except -1
cdef object check_rewards(rewards, Py_ssize_t count)
cdef object update(Engine engine, ids, reward, extras, bint rehearses)
cdef int set_rewards(Engine engine, int64_t first_id, rewards) except -1
