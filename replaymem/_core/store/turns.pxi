# Waits, with no lock held, until a rate limit or a save lets a call start.

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from .limit cimport ADDS, DRAWS, SAVES, must_wait, rm_sleep_on, rm_wake_all, wake
from .ring cimport Header, Operation, Ring

from time import monotonic

from ..._util import waiting
from ..._util.errors import WouldWaitError

cdef double LONGEST_SLEEP = 0.02  # a wake-up that died with its process costs no more

cdef struct Turn:
    Operation resolve
    void* request
    bint is_held  # by an earlier draw of this pause, whose block counts as one call
    bint has_drawn


cdef int64_t _resolve_in_turn(Ring* ring, void* pointer) noexcept nogil:
    cdef Turn* turn = <Turn*>pointer
    cdef double slack = ring.limit.slack
    cdef int64_t drawn = ring.header.drawn
    ring.limit.slack = INFINITY if turn.is_held else slack
    cdef int64_t result = turn.resolve(ring, turn.request)
    ring.limit.slack = slack
    turn.has_drawn |= ring.header.drawn != drawn
    return result


cdef int64_t _draw_must_wait(Ring* ring, void* unused) noexcept nogil:
    return must_wait(ring, DRAWS)


cdef int64_t _uncount(Ring* ring, void* count) noexcept nogil:
    ring.header.drawn -= min((<int64_t*>count)[0], ring.header.drawn)  # it may have been cleared
    wake(ring, DRAWS)
    return 0


cdef double wait_for_turn(Engine engine, int side, double deadline) except -1:
    """Sleep once. `deadline` is 0 the first time, and then what the last call returned.

    A pause in which nothing has been read may as well begin later, so it is lifted meanwhile.
    A pause of another buffer would stay, and could hold up the very writer that is awaited.
    """
    cdef Hold pause = pause_of_this_thread(engine)
    cdef double left, now = monotonic()
    if deadline == 0:
        timeout = engine.limit["timeout"]
        deadline = INFINITY if timeout is None else now + timeout
    if engine.closed:
        raise ValueError("the buffer is closed")
    if now >= deadline:
        raise TimeoutError(f"{_standing(engine, side)}; gave up after {engine.limit['timeout']} s")
    if pause is not None and (pause.use != UNUSED or len(holds_of_this_thread()) > 1):
        raise WouldWaitError(f"{_standing(engine, side)}, and this thread has paused the adds; "
                             "in a pause, draw before any other read, and pause no other buffer")
    left = min(deadline - now, LONGEST_SLEEP)
    cdef size_t depth = 0 if pause is None else lift_pause(engine, pause)
    with nogil:
        rm_sleep_on(engine.ring.header.sleepers + side, left)
    if depth:
        resume_pause(engine, pause, depth)
    PyErr_CheckSignals()
    waiting.while_waiting.get()()
    if engine.closed:
        raise ValueError("the buffer is closed")
    return deadline


cdef int wait_for_saver(Engine engine) except -1:
    """Sleep once."""
    if is_held_here(engine, SAVE_GATE):
        raise RuntimeError("cannot change a buffer from inside the call that is saving it")
    with nogil:
        rm_sleep_on(engine.ring.header.sleepers + SAVES, LONGEST_SLEEP)
    if engine.ring.header.sleepers[SAVES]:  # nothing has woken it
        end_abandoned_save(engine)
    return PyErr_CheckSignals()


cdef str _standing(Engine engine, int side):
    counters, limit = engine.counters(), engine.limit
    wait = "an add wait for draws" if side == ADDS else "a draw wait for adds"
    return (f"the rate limit makes {wait}: "
            f"{counters['head'] - counters['counted_from']:,} rows were added and "
            f"{counters['drawn']:,} drawn, with samples_per_add={limit['samples_per_add']:g} and "
            f"min_size={limit['min_size']:,}")


cdef void wake_everyone(Header* header) noexcept:
    rm_wake_all(header.sleepers + ADDS)
    rm_wake_all(header.sleepers + DRAWS)
