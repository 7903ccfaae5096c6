from .engine cimport Engine


cdef int update_priorities(Engine engine, object ids, object priorities) except -1
