from ..store.engine cimport Engine

cpdef int update_priorities(Engine engine, ids, priorities, bint rehearses) except -1
