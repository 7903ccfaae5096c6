# The reads of `ReplayBuffer`, each put together from the stages. They run under the ring's lock.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ..read.choose.by_id cimport ById
from ..read.choose.selector cimport Selector, name_rows, weigh
from ..read.expand.goals cimport Goals, expand_goals
from ..read.expand.n_step cimport NStep, expand_n_step
from ..read.expand.offsets cimport Offsets, expand_offsets
from ..read.expand.windows cimport Windows, expand_windows
from ..read.frames cimport EVERY_STATE, NEXT_STATE, STATE, Indexes, list_ends, list_states
from ..read.scalars cimport Scalars, copy_scalars
from ..read.sums cimport Sum, sum_column
from ..store.cuts cimport mask_past_cuts
from ..store.episodes cimport Episode, Index, episode_of, step_of, steps_after, steps_before
from ..store.late_index cimport catch_up_index
from ..store.limit cimport ADDS, DRAWS, is_limited, must_wait, wake
from ..store.ring cimport DRAW_WAITS, MAX_FIELDS, Ring, is_known, is_open, kept_priority, row_at
from ..store.tree cimport has_leaves, priority_of


# How anchors are chosen, and the arrays of the batch that say which were.
cdef struct Choice:
    Selector* selector
    double* scratch
    double beta
    size_t batch_size  # the anchors are some number of batches of so many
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
    size_t sum_count
    Sum* sums
    Indexes[MAX_FIELDS] frames, next_frames

cdef struct GoalRequest:
    TransitionRequest transitions
    Goals goals
    Indexes[MAX_FIELDS] frames

cdef struct StepRequest:
    Choice choice
    Windows windows
    # A sequence ends at a cut, lists each state once, and has only its anchor's id.
    bint as_sequences
    Scalars scalars
    Indexes[MAX_FIELDS] frames, next_frames

cdef struct LocateRequest:
    ById chosen
    size_t count
    uint32_t* positions  # scratch
    int64_t* env
    int64_t* episode
    int64_t* step
    int64_t* before
    int64_t* after
    uint8_t* open

cdef struct WalkRequest:
    ById chosen
    Offsets offsets
    int64_t* ids

cdef struct PriorityRequest:
    ById chosen
    size_t count
    double alpha
    uint32_t* positions  # scratch
    double* out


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
    weigh(choice.selector, request.anchors, choice.beta, choice.weight, request.count,
          choice.batch_size)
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
    list_ends(ring, windows.first, windows.last, request.frames, request.next_frames, windows.count)
    for index in range(request.sum_count):
        sum_column(ring, request.sums + index, windows.first, windows.steps, windows.gamma,
                   windows.count)
    weigh(choice.selector, windows.first, choice.beta, choice.weight, windows.count,
          choice.batch_size)
    return name_rows(ring, windows.first, choice.ids, windows.count)


cdef inline int64_t resolve_goals(Ring* ring, void* pointer) noexcept nogil:
    cdef GoalRequest* request = <GoalRequest*>pointer
    cdef Goals* goals = &request.goals
    cdef int64_t oldest = resolve_transitions(ring, &request.transitions)
    if oldest < 0:
        return oldest
    expand_goals(ring, goals)
    list_states(ring, goals.positions, NEXT_STATE, request.frames, 1, goals.count)
    cdef int64_t* ids = <int64_t*>request.transitions.choice.scratch  # which is free by now
    return min(oldest, name_rows(ring, goals.positions, ids, goals.count))


cdef inline int64_t resolve_steps(Ring* ring, void* pointer) noexcept nogil:
    """Windows of one step need no expanding if their `positions` are their `anchors`."""
    cdef StepRequest* request = <StepRequest*>pointer
    cdef Choice* choice = &request.choice
    cdef Windows* windows = &request.windows
    cdef size_t count = windows.count, span = windows.before + windows.length
    cdef int status = _choose_anchors(ring, choice, windows.anchors, count)
    if status:
        return status
    if windows.positions != windows.anchors:
        expand_windows(ring, windows)
    if request.as_sequences:
        mask_past_cuts(ring, windows.positions, windows.valid, count, span)
        list_states(ring, windows.positions, EVERY_STATE, request.frames, count, span)
    else:
        list_states(ring, windows.positions, STATE, request.frames, 1, count * span)
        list_states(ring, windows.positions, NEXT_STATE, request.next_frames, 1, count * span)
    copy_scalars(ring, windows.positions, request.scalars, count * span)
    weigh(choice.selector, windows.anchors, choice.beta, choice.weight, count, choice.batch_size)
    if request.as_sequences:
        return name_rows(ring, windows.anchors, choice.ids, count)
    return name_rows(ring, windows.positions, choice.ids, count * span)


cdef inline int64_t resolve_locations(Ring* ring, void* pointer) noexcept nogil:
    cdef LocateRequest* request = <LocateRequest*>pointer
    cdef const Index* index = &ring.index
    cdef const Episode* episode
    cdef uint32_t position
    cdef size_t entry
    cdef int status = request.chosen.selector.choose(
        &request.chosen.selector, ring, request.positions, NULL, request.count)
    catch_up_index(ring)
    for entry in range(0 if status else request.count):
        position = request.positions[entry]
        episode = episode_of(index, position)
        request.env[entry] = <int64_t>episode.track - 1 if is_known(ring, position) else -1
        request.episode[entry], request.step[entry] = episode.first_id, step_of(index, position)
        request.before[entry] = steps_before(index, position)
        request.after[entry] = steps_after(index, position)
        request.open[entry] = is_open(ring, position)
    return status


cdef inline int64_t resolve_walks(Ring* ring, void* pointer) noexcept nogil:
    cdef WalkRequest* request = <WalkRequest*>pointer
    cdef Offsets* offsets = &request.offsets
    cdef int status = request.chosen.selector.choose(
        &request.chosen.selector, ring, offsets.positions, NULL, offsets.count)
    if status:
        return status
    expand_offsets(ring, offsets)
    return name_rows(ring, offsets.positions, request.ids, offsets.count)


cdef inline int64_t resolve_priorities(Ring* ring, void* pointer) noexcept nogil:
    cdef PriorityRequest* request = <PriorityRequest*>pointer
    cdef size_t index
    cdef uint32_t position
    cdef int status = request.chosen.selector.choose(
        &request.chosen.selector, ring, request.positions, NULL, request.count)
    for index in range(request.count if has_leaves(&ring.tree) and not status else 0):
        position = request.positions[index]
        request.out[index] = priority_of(
            ring.tree.levels[0][position], kept_priority(ring, row_at(ring, position)),
            request.alpha, ring.header.max_priority)
    return status
