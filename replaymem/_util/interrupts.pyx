"""Steps that Ctrl-C must not separate. Python can be interrupted between any two calls."""

cimport cython

from os import close


cdef extern from "<unistd.h>":
    int close_quietly "close"(int number)


@cython.final
@cython.no_gc  # or the collector could take the function apart before it is called
@cython.auto_pickle(False)
cdef class Cleanup:
    """Calls a function once: as its `with` block ends, or else when it is dropped.

    Python 3.14 may raise `KeyboardInterrupt` after `__enter__` and before the block, and then
    never calls `__exit__`. It does drop the object, provided that the caller gave it no name.
    """

    cdef object _function

    def __cinit__(self, function):
        self._function = function

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        function, self._function = self._function, None
        if function is not None:
            function()

    def __dealloc__(self):
        if self._function is not None:
            self._function()


def holding(lock):
    """`with holding(lock):` is `with lock:`, but no interrupt can leave the lock held."""
    cdef Cleanup cleanup = Cleanup(None)
    release = lock.release
    lock.acquire()
    cleanup._function = release
    return cleanup


def run_together(*calls):
    """Make each `(function, *arguments)` call, and only then raise the first error, if any.

    If the functions are all built-in, no interrupt comes between them.
    """
    cdef list errors = []
    for function, *arguments in calls:
        try:
            function(*arguments)
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]


@cython.final
@cython.auto_pickle(False)
cdef class Descriptor:
    """Owns what the built-in `opener` returns, and closes it when it is dropped at the latest.

    With `os.open` alone, Ctrl-C can come after the file is opened and before it has an owner.
    """

    cdef int _number
    cdef object __weakref__

    def __cinit__(self, opener, *arguments, **options):
        self._number = -1
        self._number = opener(*arguments, **options)

    def __index__(self):
        return self._number

    def fileno(self):
        return self._number

    def close(self):
        number, self._number = self._number, -1
        if number >= 0:
            close(number)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __dealloc__(self):
        if self._number >= 0:
            close_quietly(self._number)
