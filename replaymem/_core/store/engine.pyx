"""Owns a ring's memory and its lock. Every operation on the ring goes through here."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from ..values.columns cimport Column
from .append cimport clear_ring
from .gates cimport (
    DRAWN,
    PAUSE_GATE,
    READ,
    SAVE_GATE,
    UNUSED,
    Gates,
    Hold,
    forget_holds,
    holds_of_this_thread,
)
from .limit cimport (
    ADDS,
    DRAWS,
    LONGEST_SLEEP,
    Turn,
    draw_must_wait,
    resolve_in_turn,
    rm_sleep_on,
    rm_wake_all,
    uncount_draws,
)
from .lock cimport (
    RM_BUSY,
    RM_INHERITED,
    Lock,
    rm_detached_begin,
    rm_detached_end,
    rm_guard_forks,
    rm_lock_init,
    rm_lock_release,
    rm_lock_repaired,
    rm_lock_try,
    rm_lock_wait,
)
from .placing cimport check_pools, commit_pools, free_ring, open_fixed_sections, place_ring
from .region cimport disk_reads
from .repair cimport rebuild
from .ring cimport (
    ADD_WAITS,
    DRAW_WAITS,
    MAX_FIELDS,
    NO_MEMORY,
    PAUSED,
    SAVE_WAITS,
    Header,
    Limit,
    Ring,
    count_rows,
    row_count,
)
from .room cimport map_pools
from .slots cimport slots_in_use
from .starts cimport free_starts
from .stream cimport Stream, next_bits

import threading
import weakref
from time import monotonic

import numpy as np

from ..._os.forks import at_fork
from ..._util import waiting
from ..._util.errors import WouldWaitError

cnp.import_array()

# Weak references. A WeakSet would forget them in Python, and swallow a Ctrl-C that came meanwhile.
cdef set engines = set()
cdef object forking = threading.local()  # two threads may fork at once

cdef enum:
    COLD_READS = 64  # batches that are requested ahead, after one that met the disk

cdef enum:  # how an attempt to take the lock ends
    BUSY, HELD, UNMAPPED

cdef struct Drawing:
    Stream* stream
    uint64_t[2] words


cdef int64_t _draw_words(Ring* ring, void* request) noexcept nogil:
    cdef Drawing* drawing = <Drawing*>request
    drawing.words[0] = next_bits(drawing.stream)
    drawing.words[1] = next_bits(drawing.stream)
    return 0


cdef int64_t _copy_header(Ring* ring, void* header) noexcept nogil:
    (<Header*>header)[0] = ring.header[0]
    return 0


cdef int64_t _copy_stream(Ring* ring, void* to_and_from) noexcept nogil:
    (<Stream**>to_and_from)[0][0] = (<Stream**>to_and_from)[1][0]
    return 0


cdef int64_t _count_slots(Ring* ring, void* counts) noexcept nogil:
    cdef int pool
    for pool in range(ring.pool_count):
        (<uint32_t*>counts)[pool] = slots_in_use(ring.pools + pool)
    return row_count(ring)


cdef int64_t _count_pauses(Ring* ring, void* depth) noexcept nogil:
    """Only the gate's holder has any, so those that a dead process left are forgotten."""
    ring.header.pauses = (<size_t*>depth)[0]
    return 0


cdef int64_t _step(Ring* ring, void* counter) noexcept nogil:
    (<int64_t*>counter)[0] += 1
    return (<int64_t*>counter)[0]


cdef int64_t _rebuild(Ring* ring, void* unused) noexcept nogil:
    return rebuild(ring)


@cython.final
@cython.auto_pickle(False)
cdef class Engine:
    """A ring with the given `Layout`.

    With a `file`, the ring lies in that, and other processes may share it.
    """

    def __cinit__(self, layout, seed, alpha=None, file=None, limit=None):
        cdef Column column
        self.layout, self.alpha, self.file, self.repairs = layout, alpha, file, True
        self.obs, self.action, self.extras = layout.obs, layout.action, layout.extras
        self.obs_columns, self.row_columns = layout.obs_columns, layout.row_columns
        self.summed, self.limit = layout.summed_columns, limit
        self.region = place_ring(&self.ring, layout, file)
        if limit is not None:
            self.ring.limit = Limit(limit["samples_per_add"], limit["slack"], limit["min_size"])
        self.step_bytes = self.ring.stride + sum([column.size for column in self.obs_columns])
        self._seed, self.stream.words = seed, seed.generate_state(4, np.uint64).tolist()
        self._growths, self._gates = -1, Gates.create(&self.ring, file)
        is_new, is_alone = file is None or file.is_new, file is None or not file.in_use
        open_fixed_sections(self.region, is_alone)
        if is_alone:
            self._take_over(is_new)
        if not is_new:  # two numbers, where a forked child has one
            self.branch(0, self.inspect(_step, &self.ring.header.attachments, False))
        engines.add(weakref.ref(self, engines.discard))

    def __dealloc__(self):
        free_starts(self.starts)
        free_ring(&self.ring)

    def stop_waiting(self):
        """Make this process's calls that wait for their turn raise, now and from now on."""
        self.closed = True
        if self.limit is not None:
            rm_wake_all(self.ring.header.sleepers + ADDS)
            rm_wake_all(self.ring.header.sleepers + DRAWS)

    def wait_to_draw(self, double deadline):
        """As `_wait_for_turn`, if the rate limit makes a draw wait. Otherwise None."""
        cdef Hold pause = self._gates.pause()
        if (pause is None or pause.use != DRAWN) and self.peek(draw_must_wait, NULL):
            return self._wait_for_turn(DRAWS, deadline)

    def uncount(self, int64_t count):
        """Tell the rate limit that rows which were drawn never reached the caller."""
        self.inspect(uncount_draws, &count, False)

    def count_writes_in(self, cnp.ndarray tally not None):
        """Add 1 to an int64 array at each of this process's writes. Copies may share its memory."""
        if tally.dtype != np.int64 or tally.size != 1 or not cnp.PyArray_ISCARRAY(tally):
            raise ValueError("a tally is one int64")
        self.tally, self._writes = tally, <int64_t*>cnp.PyArray_DATA(tally)

    def _take_over(self, bint is_new):
        """Set up a ring that no process is using."""
        cdef Header* header = self.ring.header
        if not is_new:
            check_pools(&self.ring, self.file.size())
        header.pauses = header.growths = header.needs_repair = header.saving.stop = 0
        commit_pools(&self.ring, self.region)
        rm_lock_init(&header.lock, self.file is not None)
        if is_new:
            header.max_priority = header.max_mass = 1
        else:
            self.rebuild()

    def rebuild(self):
        """Recompute the free lists, the index and the tree from the live rows."""
        if not self.inspect(_rebuild, NULL, True):
            raise ValueError("its rows do not fit together")

    def start_stream(self, seed):
        """Start this process's random stream from a SeedSequence."""
        cdef Stream stream
        cdef (Stream*)[2] copy = [&self.stream, &stream]
        stream.words = seed.generate_state(4, np.uint64).tolist()
        self.inspect(_copy_stream, copy, False)  # another thread may be drawing
        self._seed, self._forks = seed, 0

    def draw_seed(self):
        """Entropy for another generator, taken from this process's stream."""
        cdef Drawing drawing
        drawing.stream = &self.stream
        self.inspect(_draw_words, &drawing, False)
        return list(drawing.words)

    def count_child(self):
        """A number for a process that gets this engine, which no other such process has."""
        self._forks += 1
        return self._forks

    def branch(self, *path):
        """Move to a stream that the seed and `path` decide. No other thread may be drawing."""
        seed = np.random.SeedSequence(self._seed.entropy, spawn_key=(*self._seed.spawn_key, *path))
        self._seed, self._forks = seed, 0
        self.stream.words = seed.generate_state(4, np.uint64).tolist()

    def _become_child(self, ordinal):
        self._writes, self.tally = NULL, None
        if self.file is None:
            self.ring.header.pauses = self.ring.header.saving.stop = 0
            self.original, self._gates = True, Gates.create(&self.ring, None)
        self.branch(ordinal)

    cdef inline int _entered(self, int outcome) noexcept nogil:
        """Follows every attempt on the lock. Unless it returns HELD, the lock is not held."""
        cdef Header* header = self.ring.header
        if outcome == RM_BUSY:
            return BUSY
        if outcome == RM_INHERITED:  # noted in the ring, in case this process cannot map it all
            header.needs_repair = self.repairs
            header.growths += 1
            rm_lock_repaired(&header.lock)
        if header.growths == self._growths or self._catch_up():
            return HELD
        rm_lock_release(&header.lock)
        return UNMAPPED

    cdef bint _catch_up(self) noexcept nogil:
        """Map what other processes have added, and repair what a dead one has left."""
        if not map_pools(&self.ring):
            return False
        if self.ring.header.needs_repair:
            if not rebuild(&self.ring):
                clear_ring(&self.ring)  # something else wrote over it; no row can be trusted
            self.ring.header.needs_repair = False
        self._growths = self.ring.header.growths
        return True

    cdef int _wait(self) noexcept nogil:
        """Take the lock, or give up soon. Its holder may be a process that has been stopped."""
        return self._entered(rm_lock_wait(&self.ring.header.lock))

    cdef int _before_retrying(self, int entry) except -1:
        if entry == UNMAPPED:
            raise self.region.shortage("this process cannot reach what others have added")
        return PyErr_CheckSignals()

    cdef int64_t _locked(self, Operation operation, void* request, bint writes,
                         bint slow) except? PAUSED:
        cdef Header* header = self.ring.header
        cdef int64_t result = 0
        cdef int entry
        if not slow and self._entered(rm_lock_try(&header.lock)) == HELD:
            result = PAUSED if writes and header.pauses else operation(&self.ring, request)
            rm_lock_release(&header.lock)
            return result
        while True:
            rm_detached_begin()
            with nogil:
                entry = self._wait()
                if entry == HELD:
                    result = PAUSED if writes and header.pauses else operation(&self.ring, request)
                    rm_lock_release(&header.lock)
                rm_detached_end()
            if entry == HELD:
                return result
            self._before_retrying(entry)

    cdef int64_t inspect(self, Operation operation, void* request, bint slow) except? PAUSED:
        """Run an operation that changes no row. A `slow` one releases the GIL."""
        if self.limit is not None:
            self._gates.note_use_of_pause(READ)
        return self._locked(operation, request, False, slow)

    cdef int64_t peek(self, Operation operation, void* request) except? PAUSED:
        """As `inspect`, for an answer that later reads in a pause need not agree with."""
        return self._locked(operation, request, False, False)

    cdef int64_t write(self, Operation operation, void* request, bint slow) except? PAUSED:
        """Run an operation that changes rows, once no pause, rate limit or save holds it back."""
        cdef int64_t result = self._locked(operation, request, True, slow)
        if result < 0:
            result = self._write_later(operation, request, slow, result)
        if self._writes != NULL and result >= 0:
            self._writes[0] += 1
        return result

    cdef int64_t write_unseen(self, Operation operation, void* request, bint slow) except? PAUSED:
        """As `write`, for what changes no batch, and so makes no copy stale."""
        cdef int64_t result = self._locked(operation, request, True, slow)
        return result if result >= 0 else self._write_later(operation, request, slow, result)

    cdef int64_t _write_later(self, Operation operation, void* request, bint slow,
                              int64_t result) except? PAUSED:
        cdef double deadline = 0
        while result in (PAUSED, ADD_WAITS, SAVE_WAITS):
            if result == PAUSED:
                result = self._write_after_pause(operation, request, slow)
                continue
            if result == ADD_WAITS:
                deadline = self._wait_for_turn(ADDS, deadline)
            else:
                self._gates.wait_for_saver()
            result = self._locked(operation, request, True, slow)
        if result == NO_MEMORY:
            raise self.region.shortage("nothing was added")
        return result

    cdef int64_t _write_after_pause(self, Operation operation, void* request,
                                    bint slow) except? PAUSED:
        if self._gates.held(PAUSE_GATE) is not None and not waiting.writes_in_pause.get():
            raise RuntimeError("cannot change a buffer from the thread that has paused it")
        cdef Hold hold = self._gates.take(PAUSE_GATE, True)
        try:
            return self._locked(operation, request, False, slow)
        finally:
            hold.release()

    cdef int64_t read(self, Operation resolve, void* request, Copier copy, void* plan,
                      bint slow) except? PAUSED:
        """Fill a batch. `resolve` says what to copy, and returns its oldest id or a refusal."""
        if self.limit is None:
            return self._read(resolve, request, copy, plan, slow)
        return self._read_in_turn(resolve, request, copy, plan, slow)

    cdef int64_t _read_in_turn(self, Operation resolve, void* request, Copier copy, void* plan,
                               bint slow) except? PAUSED:
        cdef Hold pause = self._gates.pause()
        cdef Turn turn = Turn(resolve, request, pause is not None and pause.use == DRAWN, False)
        cdef double deadline = 0
        cdef int64_t result = self._read(resolve_in_turn, &turn, copy, plan, slow)
        while result == DRAW_WAITS:
            deadline = self._wait_for_turn(DRAWS, deadline)
            result = self._read(resolve_in_turn, &turn, copy, plan, slow)
        if result >= 0:
            self._gates.note_use_of_pause(DRAWN if turn.has_drawn else READ)
        return result

    cdef int64_t _read(self, Operation resolve, void* request, Copier copy, void* plan,
                       bint slow) except? PAUSED:
        """A `slow` batch is copied outside the lock.

        If a writer evicted one of its rows meanwhile, or overwrote any columns, it is resolved
        again and copied inside. So no row is torn and no reader starves.
        """
        cdef Lock* lock = &self.ring.header.lock
        cdef int64_t oldest = 0, rewrites = 0
        cdef bint copied = False, on_disk = self.ring.backing.on_disk
        cdef int entry
        if not (slow or on_disk) and self._entered(rm_lock_try(lock)) == HELD:
            oldest = resolve(&self.ring, request)
            if oldest >= 0:
                copy(plan, False)
            rm_lock_release(lock)
            return oldest
        while True:
            rm_detached_begin()
            with nogil:
                entry = self._wait()
                if entry == HELD and not copied:
                    oldest, rewrites = resolve(&self.ring, request), self.ring.header.rewrites
                    if oldest >= 0:
                        rm_lock_release(lock)
                        if on_disk:
                            self._copy_from_disk(copy, plan)
                        else:
                            copy(plan, False)
                        copied, entry = True, self._wait()
                if entry == HELD:
                    if copied and (oldest < self.ring.header.tail
                                   or rewrites != self.ring.header.rewrites):
                        oldest = resolve(&self.ring, request)
                        if oldest >= 0:
                            copy(plan, False)
                    rm_lock_release(lock)
                rm_detached_end()
            if entry == HELD:
                return oldest
            self._before_retrying(entry)

    cdef void _copy_from_disk(self, Copier copy, void* plan) noexcept nogil:
        """Requests are system calls, so they are made only while batches meet the disk."""
        cdef long before = disk_reads()
        cdef int cold = self._cold_reads
        copy(plan, cold != 0)
        self._cold_reads = COLD_READS if disk_reads() != before else max(cold - 1, 0)

    cdef double _wait_for_turn(self, int side, double deadline) except -1:
        """Sleep once. `deadline` is 0 the first time, and then what the last call returned.

        A pause in which nothing has been read may as well begin later, so it is lifted meanwhile.
        A pause of another buffer would stay, and could hold up the very writer that is awaited.
        """
        cdef Hold pause = self._gates.pause()
        cdef double left, now = monotonic()
        if deadline == 0:
            timeout = self.limit["timeout"]
            deadline = INFINITY if timeout is None else now + timeout
        if self.closed:
            raise ValueError("the buffer is closed")
        if now >= deadline:
            raise TimeoutError(f"{self._standing(side)}; gave up after {self.limit['timeout']} s")
        if pause is not None and (pause.use != UNUSED or len(holds_of_this_thread()) > 1):
            raise WouldWaitError(f"{self._standing(side)}, and this thread has paused the adds; in "
                                 "a pause, draw before any other read, and pause no other buffer")
        left = min(deadline - now, LONGEST_SLEEP)
        cdef size_t depth = 0 if pause is None else self._gates.lift_pause(pause)
        with nogil:
            rm_sleep_on(self.ring.header.sleepers + side, left)
        if depth:
            self._gates.acquire(pause, PAUSE_GATE, True)
            pause.depth = depth
            try:
                self._announce_pause(pause)
            except BaseException:
                self._gates.lift_pause(pause)
                raise
        PyErr_CheckSignals()
        waiting.while_waiting.get()()
        if self.closed:
            raise ValueError("the buffer is closed")
        return deadline

    cdef str _standing(self, int side):
        counters, limit = self.counters(), self.limit
        wait = "an add wait for draws" if side == ADDS else "a draw wait for adds"
        return (f"the rate limit makes {wait}: "
                f"{counters['head'] - counters['counted_from']:,} rows were added and "
                f"{counters['drawn']:,} drawn, with samples_per_add={limit['samples_per_add']:g} "
                f"and min_size={limit['min_size']:,}")

    cdef int _announce_pause(self, Hold pause) except -1:
        """Under the lock, so that a write that had begun is over."""
        return self.peek(_count_pauses, &pause.depth)

    def paused(self):
        """For a `with` block that holds others' writes back, to read the ring at leisure."""
        return Holding(self, PAUSE_GATE)

    def saving(self):
        """For a `with` block in which one `Snapshot` may guard its rows from others' writes."""
        return Holding(self, SAVE_GATE)

    @property
    def is_saving(self):
        """Whether this thread is in such a block."""
        return self._gates.held(SAVE_GATE) is not None

    cpdef int64_t size(self) except -1:
        return self.inspect(count_rows, NULL, False)

    @property
    def is_empty(self):
        """Unlike a count of its rows, this is no read that a pause must keep true."""
        return self.peek(count_rows, NULL) == 0

    def counters(self):
        """The header's values, as of one moment."""
        cdef Header header
        memset(&header, 0, sizeof(header))
        self.inspect(_copy_header, &header, False)
        return self.describe_counters(&header)

    cdef dict describe_counters(self, const Header* header):
        return {"head": header.head, "tail": header.tail, "stale_updates": header.stale_updates,
                "silent_resets": header.silent_resets, "has_cuts": header.has_cuts,
                "max_priority": header.max_priority, "max_mass": header.max_mass,
                "known_from": header.known_from, "counted_from": header.counted_from,
                "drawn": header.drawn, "relabelled": header.relabelled}

    def usage(self):
        """The live rows, and the slots that each of the layout's pools uses, at one moment."""
        cdef uint32_t[2 * MAX_FIELDS + 5] used
        rows = self.inspect(_count_slots, used, False)
        return rows, {pool.name: used[index] for index, pool in enumerate(self.layout.pools)}

    @property
    def random_state(self):
        """The seed and the place in the stream, as plain integers."""
        cdef Stream stream = Stream([0, 0, 0, 0])
        cdef (Stream*)[2] copy = [&stream, &self.stream]
        self.inspect(_copy_stream, copy, False)
        return self.describe_stream(&stream)

    cdef dict describe_stream(self, Stream* stream):
        return {"entropy": self._seed.entropy, "spawn_key": list(self._seed.spawn_key),
                "forks": self._forks, "words": list(stream.words)}


@cython.final
@cython.internal
@cython.no_gc  # or the collector could take it apart before it lets go
@cython.auto_pickle(False)
cdef class Holding:
    """Holds a gate during a `with` block.

    It also lets go when it is dropped, since Python 3.14 may raise `KeyboardInterrupt` after
    `__enter__` and then never call `__exit__`.
    """

    cdef Engine _engine
    cdef int _which
    cdef list _holds  # one for each block that is under way

    def __cinit__(self, Engine engine not None, int which):
        self._engine, self._which, self._holds = engine, which, []

    def __enter__(self):
        cdef Hold hold = self._engine._gates.take(self._which, True)
        try:
            if self._which == PAUSE_GATE:
                self._engine._announce_pause(hold)
        except BaseException:
            hold.release()
            raise
        self._holds.append(hold)

    def __exit__(self, *exception):
        if self._holds:
            self._engine._gates.let_go(self._holds.pop())

    def __dealloc__(self):
        while self._holds:
            self._engine._gates.let_go(self._holds.pop())


def _before_fork():
    """Number the child, so that it draws from a stream of its own."""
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
