from ..store.engine cimport Engine

cdef int add(Engine engine, obs, action, reward, next_obs, terminated, truncated, env, extras,
             priority) except -1
cdef int add_vector(Engine engine, obs, action, reward, next_obs, terminated, truncated, envs,
                    extras, priority) except -1
cdef object extend(Engine engine, obs, action, reward, next_obs, terminated, truncated, env,
                   extras, priority, goes_on)
cdef object add_episode(Engine engine, obs, action, reward, terminated, extras, priority)
cdef object end_episode(Engine engine, env)
cdef object clear(Engine engine)
