"""Ties an engine to the schemas of its values, and a `ReplayBuffer` to both."""

cimport cython

from .engine cimport Engine
from .schema cimport Schema


@cython.final
@cython.auto_pickle(False)
cdef class Storage:
    def __cinit__(self, Engine engine not None, Schema obs not None, Schema action not None,
                  Schema extras not None, dict layout not None):
        if (tuple(obs.columns()) != engine.keys
                or tuple(action.columns() + extras.columns()) != engine.columns):
            raise ValueError("the schemas do not describe this engine")
        self.engine, self.obs, self.action, self.extras = engine, obs, action, extras
        self.layout = layout


@cython.auto_pickle(False)
cdef class BufferBase:
    """Each call holds its own reference to the storage, so closing cannot pull it away."""

    cdef Storage _open(self):
        if self._held is not None:
            return self._held
        if self._closed:
            raise ValueError("the buffer is closed")
        raise RuntimeError("ReplayBuffer.__init__ has not been called")

    def _attach(self, Storage storage not None):
        self._held = storage

    @property
    def _storage(self):
        return self._open()

    def close(self):
        """Give the memory back. Batches stay valid; any other use raises `ValueError`."""
        self._held, self._closed = None, True

    @property
    def closed(self):
        return self._held is None

    def __len__(self):
        return self._open().engine.usage()[0]
