# The batches of `ReplayBuffer`, each as its three stages. These are operations for `read_batch`.

from libc.stdint cimport int64_t

from ..read.choose.selector cimport Selector, name_rows, weigh
from ..read.expand.n_step cimport NStep, expand_n_step
from ..read.expand.runs cimport Runs, expand_runs
from ..read.frames cimport Indexes, list_ends, list_runs
from ..store.ring cimport MAX_FIELDS, Ring


# How anchors are chosen, and the arrays of the batch that say which were.
cdef struct Choice:
    Selector* selector
    double* scratch
    double beta
    float* weight
    int64_t* ids

cdef struct TransitionRequest:
    Choice choice
    NStep windows
    Indexes[MAX_FIELDS] frames, next_frames

cdef struct SequenceRequest:
    Choice choice
    Runs runs
    Indexes[MAX_FIELDS] frames


cdef inline int64_t resolve_transitions(Ring* ring, void* pointer) noexcept nogil:
    cdef TransitionRequest* request = <TransitionRequest*>pointer
    cdef Choice* choice = &request.choice
    cdef NStep* windows = &request.windows
    cdef int status = choice.selector.choose(choice.selector, ring, windows.first, choice.scratch,
                                             windows.count)
    if status:
        return status
    expand_n_step(ring, windows)
    list_ends(ring, windows.first, windows.last, request.frames, request.next_frames, windows.count)
    weigh(choice.selector, windows.first, choice.beta, choice.weight, windows.count)
    return name_rows(ring, windows.first, choice.ids, windows.count)


cdef inline int64_t resolve_sequences(Ring* ring, void* pointer) noexcept nogil:
    cdef SequenceRequest* request = <SequenceRequest*>pointer
    cdef Choice* choice = &request.choice
    cdef Runs* runs = &request.runs
    cdef int status = choice.selector.choose(choice.selector, ring, runs.anchors, choice.scratch,
                                             runs.count)
    if status:
        return status
    expand_runs(ring, runs)
    list_runs(ring, runs.positions, request.frames, runs.count, runs.length)
    weigh(choice.selector, runs.anchors, choice.beta, choice.weight, runs.count)
    return name_rows(ring, runs.anchors, choice.ids, runs.count)
