# Tells each engine when its process forks, so that the child draws from a stream of its own.

from .lock cimport rm_guard_forks

import threading

from ..._os.forks import at_fork

# Weak references. A WeakSet would forget them in Python, and swallow a Ctrl-C that came meanwhile.
cdef set engines = set()
cdef object forking = threading.local()  # two threads may fork at once


def _before_fork():
    forking.ordinals = {}
    for reference in list(engines):
        if (engine := reference()) is not None:
            forking.ordinals[reference] = engine.count_child()


def _in_child():
    forget_holds()
    for reference in list(engines):
        if (engine := reference()) is not None:
            engine._become_child(forking.ordinals.get(reference, 0))


rm_guard_forks()
at_fork(before=_before_fork, after_in_child=_in_child)
