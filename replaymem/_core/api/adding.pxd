from ..store.engine cimport Engine

cdef int add(Engine engine, obs, action, reward, next_obs, terminated, truncated, env, extras,
             priority) except -1
cdef int add_vector(Engine engine, obs, action, reward, next_obs, terminated, truncated, envs,
                    extras, priority) except -1
cdef object extend(Engine engine, obs, action, reward, next_obs, terminated, truncated, env, extras,
                   priority, goes_on)
cdef int add_episode(Engine engine, obs, action, reward, terminated, extras, priority) except -1
cdef int end_episode(Engine engine, env) except -1
cdef int clear(Engine engine) except -1
