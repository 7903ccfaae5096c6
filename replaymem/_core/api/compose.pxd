# The batches of `ReplayBuffer`, each as its three stages. These are operations for `read_batch`.

from libc.stdint cimport int64_t, uint32_t

from ..read.choose.selector cimport Selector, name_rows, weigh
from ..read.expand.goals cimport Goals, expand_goals
from ..read.expand.n_step cimport NStep, expand_n_step
from ..read.expand.runs cimport Runs, expand_runs
from ..read.expand.sums cimport Sum, sum_column
from ..read.expand.windows cimport Windows, expand_windows
from ..read.frames cimport NEXT_STATE, STATE, Indexes, list_ends, list_runs, list_states
from ..read.scalars cimport Scalars, copy_scalars
from ..store.limit cimport ADDS, DRAWS, is_limited, must_wait, wake
from ..store.ring cimport DRAW_WAITS, MAX_FIELDS, Ring


# How anchors are chosen, and the arrays of the batch that say which were.
cdef struct Choice:
    Selector* selector
    double* scratch
    double beta
    bint counted  # by the rate limit; a batch that is resolved again counts once
    float* weight
    int64_t* ids

cdef struct AnchorRequest:
    Choice choice
    size_t count
    uint32_t* anchors

cdef struct TransitionRequest:
    Choice choice
    NStep windows
    bint copies  # false if the frames are only to be listed
    size_t sum_count
    Sum* sums
    Indexes[MAX_FIELDS] frames, next_frames

cdef struct GoalRequest:
    TransitionRequest transitions
    Goals goals
    Indexes[MAX_FIELDS] frames

cdef struct SequenceRequest:
    Choice choice
    Runs runs
    Indexes[MAX_FIELDS] frames

cdef struct StepRequest:
    Choice choice  # its ids are those of every step
    Windows windows
    Scalars scalars
    Indexes[MAX_FIELDS] frames, next_frames


cdef inline int _choose_anchors(Ring* ring, Choice* choice, uint32_t* anchors,
                                size_t count) noexcept nogil:
    cdef bint counts = (is_limited(ring) and count != 0 and choice.selector.stream != NULL
                        and not choice.counted)
    if counts and must_wait(ring, DRAWS):
        return DRAW_WAITS
    cdef int status = choice.selector.choose(choice.selector, ring, anchors, choice.scratch, count)
    if counts and not status:
        ring.header.drawn += count
        choice.counted = True
        wake(ring, ADDS)
    return status


cdef inline int64_t resolve_anchors(Ring* ring, void* pointer) noexcept nogil:
    cdef AnchorRequest* request = <AnchorRequest*>pointer
    cdef Choice* choice = &request.choice
    cdef int status = _choose_anchors(ring, choice, request.anchors, request.count)
    if status:
        return status
    weigh(choice.selector, request.anchors, choice.beta, choice.weight, request.count)
    return name_rows(ring, request.anchors, choice.ids, request.count)


cdef inline int64_t resolve_transitions(Ring* ring, void* pointer) noexcept nogil:
    cdef TransitionRequest* request = <TransitionRequest*>pointer
    cdef Choice* choice = &request.choice
    cdef NStep* windows = &request.windows
    cdef size_t index
    cdef int status = _choose_anchors(ring, choice, windows.first, windows.count)
    if status:
        return status
    expand_n_step(ring, windows)
    list_ends(ring, windows.first, windows.last, request.frames, request.next_frames, windows.count,
              request.copies)
    for index in range(request.sum_count):
        sum_column(ring, request.sums + index, windows.first, windows.steps, windows.gamma,
                   windows.count)
    weigh(choice.selector, windows.first, choice.beta, choice.weight, windows.count)
    return name_rows(ring, windows.first, choice.ids, windows.count)


cdef inline int64_t resolve_goals(Ring* ring, void* pointer) noexcept nogil:
    cdef GoalRequest* request = <GoalRequest*>pointer
    cdef Goals* goals = &request.goals
    cdef int64_t oldest = resolve_transitions(ring, &request.transitions)
    if oldest < 0:
        return oldest
    expand_goals(ring, goals)
    list_states(ring, goals.positions, NEXT_STATE, request.frames, goals.count)
    cdef int64_t* ids = <int64_t*>request.transitions.choice.scratch  # which is free by now
    return min(oldest, name_rows(ring, goals.positions, ids, goals.count))


cdef inline int64_t resolve_sequences(Ring* ring, void* pointer) noexcept nogil:
    cdef SequenceRequest* request = <SequenceRequest*>pointer
    cdef Choice* choice = &request.choice
    cdef Runs* runs = &request.runs
    cdef int status = _choose_anchors(ring, choice, runs.anchors, runs.count)
    if status:
        return status
    expand_runs(ring, runs)
    list_runs(ring, runs.positions, request.frames, runs.count, runs.length)
    weigh(choice.selector, runs.anchors, choice.beta, choice.weight, runs.count)
    return name_rows(ring, runs.anchors, choice.ids, runs.count)


cdef inline int64_t resolve_steps(Ring* ring, void* pointer) noexcept nogil:
    """Windows of one step need no expanding if their `positions` are their `anchors`."""
    cdef StepRequest* request = <StepRequest*>pointer
    cdef Choice* choice = &request.choice
    cdef Windows* windows = &request.windows
    cdef size_t steps = windows.count * (windows.before + windows.length)
    cdef int status = _choose_anchors(ring, choice, windows.anchors, windows.count)
    if status:
        return status
    if windows.positions != windows.anchors:
        expand_windows(ring, windows)
    list_states(ring, windows.positions, STATE, request.frames, steps)
    list_states(ring, windows.positions, NEXT_STATE, request.next_frames, steps)
    copy_scalars(ring, windows.positions, request.scalars, steps)
    weigh(choice.selector, windows.anchors, choice.beta, choice.weight, windows.count)
    return name_rows(ring, windows.positions, choice.ids, steps)
