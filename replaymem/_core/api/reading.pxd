from ..store.engine cimport Engine

cdef object sample(Engine engine, batch_size, n_step, gamma, beta, out)
cdef object get(Engine engine, ids, n_step, gamma)
cdef object take(Engine engine, ids, fields, mask)
cdef object sample_windows(Engine engine, batch_size, length, before, across, pad, fields, beta,
                           out)
cdef object sample_sequences(Engine engine, batch_size, length, pad, beta)
cdef object sample_ids(Engine engine, count, after, across, newest, beta)
cdef object locate(Engine engine, ids)
cdef object walk(Engine engine, ids, offsets, across)
cdef object priorities(Engine engine, ids)
