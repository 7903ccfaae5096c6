from ..store.engine cimport Engine

cdef object sample(Engine engine, batch_size, n_step, gamma, beta, out)
