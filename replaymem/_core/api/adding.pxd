from ..store.engine cimport Engine

cdef int add(Engine engine, obs, action, reward, next_obs, terminated, truncated, env, extras,
             priority) except -1
cdef int add_vector(Engine engine, obs, action, reward, next_obs, terminated, truncated, envs,
                    extras, priority) except -1
