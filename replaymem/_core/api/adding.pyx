"""Adds rows to a `ReplayBuffer`. Each function checks everything before it writes."""

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from ..store.append cimport (
    append_episode,
    append_step,
    chain_states,
    clear_ring,
    has_room_for_a_step,
)
from ..store.arrivals cimport NEWEST, append_arrival
from ..store.engine cimport Engine
from ..store.episodes cimport WHOLE_EPISODES
from ..store.journal cimport hindrance, is_saving, wait_for_save
from ..store.ledger cimport begin_receiving, open_receipt, settle_receipt
from ..store.limit cimport ADDS, DRAWS, wake
from ..store.plain_steps cimport append_plain_steps
from ..store.region cimport is_metered
from ..store.ring cimport (
    NO_MEMORY,
    NO_ROW,
    REFUSED,
    TERMINATED,
    TRUNCATED,
    UNSENT,
    NewSteps,
    Operation,
    Priority,
    Receipt,
    Ring,
)
from ..store.room cimport find_joins, has_room_for_steps, make_room_for_run, make_room_for_steps
from ..store.tree cimport has_leaves
from ..values.columns cimport DETACH_BYTES, ONE_VALUE, Column
from ..values.scalars cimport is_false, read_number
from ..values.shapes cimport Shape, data, set_length
from .accepting cimport (
    ONE_STEP,
    TERMINATED_FLAG,
    TRUNCATED_FLAG,
    accept_envs,
    accept_fields,
    accept_flag,
    accept_priorities,
    accept_rewards,
    accept_steps,
    accept_terminations,
    copied,
    point_at,
    point_at_jpegs,
    point_at_plain,
)
from .ledgers cimport (
    Closing,
    close_at,
    hold_rows,
    list_open_ids,
    look_up_receipt,
    open_spare_receipt,
)
from .with_texts cimport write_with_texts

import numpy as np

from ..._util.coerce import brief, to_count, to_indexes, to_numbers
from ..._util.errors import OutboxFullError

cnp.import_array()

cdef Column GOES_ON_FLAG = Column("goes_on", (), bool)
cdef object ZERO = 0

cdef enum:
    TRIAL_ROWS = 1000  # by which stacks are judged
    COPIES = -1  # stands for an environment

cdef struct Addition:
    const uint8_t* flags  # as a row has them
    const int64_t* envs  # NULL: step i is of environment i
    const uint8_t* ends  # for `extend`: which steps end their episodes
    const uint8_t* joins  # for `make_room_for_run`, like the next
    Py_ssize_t episodes
    NewSteps steps

cdef struct Copying:
    Addition addition
    int64_t previous  # the last row of the copy's earlier part, or NO_ROW

cdef struct Arriving:
    Addition addition  # its `envs` are -1 for the track of whole episodes
    int64_t writer, first
    const int64_t* follows
    const uint8_t* has_priority

cdef struct EnvRange:
    size_t start, stop


cdef int64_t _add_steps(Ring* ring, void* request) noexcept nogil:
    cdef const Addition* addition = <Addition*>request
    cdef size_t index, count = addition.steps.count
    cdef int64_t wait = hindrance(ring, count)
    if wait:
        return wait
    if not (has_room_for_steps(ring, count) or make_room_for_steps(ring, count)):
        return NO_MEMORY
    if ring.group != NULL:
        append_plain_steps(ring, &addition.steps, addition.envs, addition.flags)
    else:
        for index in range(count):
            append_step(ring, &addition.steps, index,
                        index if addition.envs == NULL else addition.envs[index],
                        addition.flags[index])
    wake(ring, DRAWS)
    return 0


cdef int64_t _extend(Ring* ring, void* request) noexcept nogil:
    """Returns the first new id."""
    cdef const Addition* addition = <Addition*>request
    cdef int64_t first = ring.header.head
    cdef Py_ssize_t index
    cdef int64_t wait = hindrance(ring, addition.steps.count)
    if wait:
        return wait
    if not make_room_for_run(ring, &addition.steps, addition.episodes, addition.joins):
        return NO_MEMORY
    for index in range(addition.steps.count):
        if not has_room_for_a_step(ring):
            return REFUSED
        append_step(ring, &addition.steps, index, addition.envs[0], addition.flags[index])
        if not addition.ends[index]:
            ring.index.tracks[addition.envs[0] + 1].open = ring.header.head
    wake(ring, DRAWS)
    return first


cdef int64_t _add_episode(Ring* ring, void* request) noexcept nogil:
    cdef const Addition* addition = <Addition*>request
    cdef int64_t wait = hindrance(ring, addition.steps.count)
    if wait:
        return wait
    if not make_room_for_run(ring, &addition.steps, 1, NULL):
        return NO_MEMORY
    if append_episode(ring, ring.obs_count, &addition.steps, addition.flags) < 0:
        return REFUSED
    wake(ring, DRAWS)
    return 0


cdef inline int64_t _hindrance_of_part(Ring* ring, int64_t count, bint is_later) noexcept nogil:
    """To a rate limit, all the parts of a copy or of a whole episode are one call."""
    cdef double slack = ring.limit.slack
    ring.limit.slack = INFINITY if is_later else slack
    cdef int64_t wait = hindrance(ring, count)
    ring.limit.slack = slack
    return wait


cdef int64_t _add_copies(Ring* ring, void* request) noexcept nogil:
    """Returns the last new id."""
    cdef const Addition* addition = <Addition*>request
    cdef int64_t previous = (<Copying*>request).previous
    cdef Py_ssize_t index
    cdef int64_t wait = _hindrance_of_part(ring, addition.steps.count, previous != NO_ROW)
    if wait:
        return wait
    if not make_room_for_run(ring, &addition.steps, addition.episodes, addition.joins):
        return NO_MEMORY
    for index in range(addition.steps.count):
        if not has_room_for_a_step(ring):
            return REFUSED
        append_arrival(ring, &addition.steps, index, WHOLE_EPISODES,
                       previous if addition.joins[index] else NO_ROW, addition.flags[index],
                       False)
        previous = ring.header.head - 1
    wake(ring, DRAWS)
    return previous


cdef int64_t _receive(Ring* ring, void* request) noexcept nogil:
    """Returns the first new id."""
    cdef Arriving* arriving = <Arriving*>request
    cdef Addition* addition = &arriving.addition
    cdef const Priority* priorities = addition.steps.priorities
    cdef int64_t first = ring.header.head
    cdef Py_ssize_t index
    cdef int64_t wait = _hindrance_of_part(ring, addition.steps.count,
                                           addition.envs[0] < 0 and arriving.follows[0] >= 0)
    if wait:
        return wait
    if not make_room_for_steps(ring, addition.steps.count):
        return NO_MEMORY
    cdef Receipt* receipt = open_receipt(ring, arriving.writer)
    if receipt.next > arriving.first:
        return REFUSED
    begin_receiving(ring, receipt, arriving.first)
    for index in range(addition.steps.count):
        addition.steps.priorities = priorities if arriving.has_priority[index] else NULL
        append_arrival(ring, &addition.steps, index, addition.envs[index] + 1,
                       arriving.follows[index], addition.flags[index], not addition.ends[index])
    settle_receipt(ring)
    wake(ring, DRAWS)
    return first


cdef int64_t _end_episodes(Ring* ring, void* request) noexcept nogil:
    cdef size_t env
    for env in range((<EnvRange*>request).start, (<EnvRange*>request).stop):
        ring.index.tracks[env + 1].open = 0
    return 0


cdef int64_t _clear(Ring* ring, void* unused) noexcept nogil:
    if is_saving(ring):
        return wait_for_save(ring)
    clear_ring(ring)
    wake(ring, ADDS)
    return 0


cdef inline bint _is_slow(Engine engine, size_t steps) noexcept:
    return steps * engine.step_bytes >= DETACH_BYTES or engine.ring.backing.on_disk


cdef inline int64_t _write(Engine engine, Operation operation, Addition* addition,
                           list leaves) except -1:
    """`leaves` is what `addition` points at, or None if it has no extras."""
    cdef bint slow = _is_slow(engine, addition.steps.count)
    cdef int first = engine.ring.obs_count
    cdef int64_t result
    if engine.ring.texts == NULL:
        result = engine.write(operation, addition, slow)
    else:
        result = write_with_texts(engine, operation, addition, slow,
                                  leaves[first:first + engine.ring.column_count], NULL, NULL)
    if result >= 0:
        return result
    if result == UNSENT:
        raise OutboxFullError(addition.steps.count)
    if operation == _receive:
        raise RuntimeError("another server has stored these steps")
    raise RuntimeError("obs changed while it was being added, so only some steps were")


cdef inline uint8_t _flags(uint8_t is_terminated, uint8_t is_truncated) noexcept:
    return <uint8_t>(is_terminated != 0) * TERMINATED | -<uint8_t>(is_truncated != 0) & TRUNCATED


cdef cnp.ndarray _accept_outcomes(Addition* addition, const Shape* rows, reward, terminated,
                                  truncated):
    """Point `addition` at a copy, which must outlive the write: the rewards, and then the flags."""
    cdef cnp.npy_intp index, count = addition.steps.count, size = count * (sizeof(float) + 1)
    cdef cnp.ndarray rewards = accept_rewards(reward, rows)
    cdef cnp.ndarray copy = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    addition.steps.rewards = <const float*>memcpy(data(copy), data(rewards), count * sizeof(float))
    cdef cnp.ndarray terminations = TERMINATED_FLAG.accept(terminated, rows)
    cdef cnp.ndarray truncations = TRUNCATED_FLAG.accept(truncated, rows)
    cdef const uint8_t* is_terminated = <const uint8_t*>data(terminations)
    cdef const uint8_t* is_truncated = <const uint8_t*>data(truncations)
    cdef uint8_t* flags = <uint8_t*>data(copy) + count * sizeof(float)
    for index in range(count):
        flags[index] = _flags(is_terminated[index], is_truncated[index])
    addition.flags = flags
    return copy


cdef inline int _check_writable(Engine engine) except -1:
    if engine.ring.env_count == 0:
        raise ValueError("this buffer belongs to a ReplayMemory, and only the memory's "
                         "add_episode can change which rows it holds")
    if engine.check_stacks is not None and engine.ring.header.head >= TRIAL_ROWS:
        check, engine.check_stacks = engine.check_stacks, None
        check(engine)
    return 0


cdef int add(Engine engine, obs, action, reward, next_obs, terminated, truncated, env, extras,
             priority) except -1:
    _check_writable(engine)
    cdef double number
    if not (read_number(reward, &number) and fabs(number) <= FLT_MAX):
        number = (<float*>data(accept_rewards(reward, &ONE_STEP)))[0]
    cdef float stored_reward = <float>number
    cdef uint8_t flags = _flags(
        not is_false(terminated) and accept_flag(TERMINATED_FLAG, terminated),
        not is_false(truncated) and accept_flag(TRUNCATED_FLAG, truncated))
    cdef uint32_t env_count = engine.ring.env_count
    cdef int64_t chosen
    if env is ZERO:
        chosen = 0
    elif type(env) is int and read_number(env, &number) and 0 <= number < env_count:
        chosen = <int64_t>number
    else:
        chosen = to_count("env", env, 0, env_count - 1)

    cdef Addition addition
    addition.steps.count, addition.steps.rewards, addition.envs = 1, &stored_reward, &chosen
    addition.flags, addition.steps.priorities = &flags, NULL
    if priority is not None:
        _priorities = accept_priorities(engine, &addition.steps, priority, &ONE_STEP)
    cdef list leaves = None
    if extras is not None or not point_at_plain(engine, &addition.steps, ONE_VALUE, obs, action,
                                                next_obs):
        leaves = accept_steps(engine, &addition.steps, &ONE_STEP, obs, action, next_obs, extras)
        if engine.ring.has_jpeg:
            point_at_jpegs(&addition.steps, engine, leaves, [chosen])
    _write(engine, _add_steps, &addition, leaves)
    return 0


cdef int add_vector(Engine engine, obs, action, reward, next_obs, terminated, truncated, envs,
                    extras, priority) except -1:
    _check_writable(engine)
    cdef Shape rows
    cdef Addition addition
    cdef cnp.ndarray chosen
    if envs is None:
        addition.envs, addition.steps.count = NULL, engine.ring.env_count
    else:
        chosen = accept_envs(envs, engine.ring.env_count)
        addition.envs, addition.steps.count = <const int64_t*>data(chosen), len(chosen)
    set_length(&rows, addition.steps.count)
    try:
        _outcomes = _accept_outcomes(&addition, &rows, reward, terminated, truncated)
    except ValueError as error:
        which = (f"num_envs={addition.steps.count}" if envs is None
                 else f"envs={brief(chosen.tolist())}")
        raise ValueError(f"{error} (one entry an environment, with {which})") from None
    addition.steps.priorities = NULL
    if priority is not None:
        _priorities = accept_priorities(engine, &addition.steps, priority, &rows)
    cdef list leaves = None
    if extras is not None or not point_at_plain(engine, &addition.steps, addition.steps.count, obs,
                                                action, next_obs):
        leaves = accept_steps(engine, &addition.steps, &rows, obs, action, next_obs, extras)
        if engine.ring.has_jpeg:
            point_at_jpegs(&addition.steps, engine, leaves,
                           range(addition.steps.count) if envs is None else chosen.tolist())
    _write(engine, _add_steps, &addition, leaves)
    return 0


cdef object extend(Engine engine, obs, action, reward, next_obs, terminated, truncated, env,
                   extras, priority, goes_on):
    _check_writable(engine)
    cdef int64_t chosen = to_count("env", env, 0, engine.ring.env_count - 1)
    reward = to_numbers("reward", reward)
    if reward.ndim != 1:
        raise ValueError(f"reward has shape {reward.shape}, expected (steps,)")
    cdef Shape rows
    cdef Addition addition
    count = addition.steps.count = len(reward)
    addition.envs, addition.joins, addition.episodes = &chosen, NULL, count
    set_length(&rows, addition.steps.count)
    outcomes = _accept_outcomes(&addition, &rows, reward, terminated,
                                np.zeros(count, bool) if truncated is None else truncated)
    flags = outcomes[count * sizeof(float):]
    addition.steps.priorities = NULL
    if priority is not None:
        _priorities = accept_priorities(engine, &addition.steps, priority, &rows)
    # Only TERMINATED, which is 1, can go on.
    cdef cnp.ndarray ends = flags > (0 if goes_on is None else GOES_ON_FLAG.accept(goes_on, &rows))
    cdef cnp.ndarray joins = np.roll(~ends, 1)
    addition.ends = <const uint8_t*>data(ends)
    leaves = accept_steps(engine, &addition.steps, &rows, obs, action, next_obs, extras)
    if engine.ring.has_jpeg:
        point_at_jpegs(&addition.steps, engine, leaves, [chosen])
    if is_metered(engine.ring.backing):
        find_joins(&engine.ring, &addition.steps, <uint8_t*>data(joins))
        addition.joins = <const uint8_t*>data(joins)
        addition.episodes = 1 + np.count_nonzero(~joins[1:])
    first = _write(engine, _extend, &addition, leaves)
    return np.arange(first, first + count, dtype=np.int64)


cdef object add_episode(Engine engine, obs, action, reward, terminated, extras, priority):
    _check_writable(engine)
    reward = to_numbers("reward", reward)
    if reward.ndim != 1 or len(reward) == 0:
        raise ValueError(f"reward has shape {reward.shape}, expected (steps,) with at least "
                         "one step")
    cdef Shape rows, obs_rows
    cdef Addition addition
    addition.steps.count = len(reward)
    set_length(&rows, addition.steps.count)
    set_length(&obs_rows, addition.steps.count + 1)
    cdef cnp.ndarray rewards = copied(accept_rewards(reward, &rows))
    cdef cnp.ndarray flags = accept_terminations(terminated, &rows)
    cdef list leaves
    addition.steps.priorities = NULL
    if priority is not None:
        _priorities = accept_priorities(engine, &addition.steps, priority, &rows)
    try:
        leaves = accept_fields(engine, obs, &obs_rows, action, extras, &rows)
    except ValueError as error:
        raise ValueError(f"{error} (with {len(rewards)} rewards, obs needs "
                         f"{len(rewards) + 1} rows)") from error.__cause__
    addition.steps.rewards = <const float*>data(rewards)
    addition.flags = NULL if flags is None else <uint8_t*>data(flags)
    point_at(&addition.steps, engine, leaves, addition.steps.count + 1)
    if engine.ring.has_jpeg:
        point_at_jpegs(&addition.steps, engine, leaves, [])
    chain_states(&engine.ring, &addition.steps)
    _write(engine, _add_episode, &addition, leaves)


def add_copies(Engine engine not None, steps, priority, int64_t previous, bint rehearses):
    """What `Hooks._add_copies` does."""
    _check_writable(engine)
    cdef Shape rows
    cdef Copying copying
    cdef Addition* addition = &copying.addition
    addition.steps.count, addition.steps.priorities = len(steps.reward), NULL
    set_length(&rows, addition.steps.count)
    _outcomes = _accept_outcomes(addition, &rows, steps.reward, steps.terminated, steps.truncated)
    if priority is not None:
        _priorities = accept_priorities(engine, &addition.steps, priority, &rows)
    leaves = accept_steps(engine, &addition.steps, &rows, steps.obs, steps.action, steps.next_obs,
                          steps.extras)
    cdef cnp.ndarray joins = ~GOES_ON_FLAG.accept(steps.first, &rows)
    if rehearses:
        return previous
    if engine.ring.has_jpeg:
        point_at_jpegs(&addition.steps, engine, leaves, [COPIES])
    find_joins(&engine.ring, &addition.steps, <uint8_t*>data(joins))
    addition.joins, copying.previous = <const uint8_t*>data(joins), previous
    addition.episodes = 1 + np.count_nonzero(~joins[1:])
    return _write(engine, _add_copies, addition, leaves)


def receive(Engine engine not None, arrivals):
    """This and the next five are what `Linking` does."""
    _check_writable(engine)
    cdef Shape rows
    cdef Arriving arriving
    cdef Addition* addition = &arriving.addition
    steps = arrivals.steps
    cdef cnp.ndarray envs = to_indexes("envs", arrivals.envs).copy()
    cdef cnp.ndarray follows = to_indexes("follows", arrivals.follows)
    addition.steps.count, addition.steps.priorities = len(steps.reward), NULL
    if not (engine.ring.ledger_size and envs.size == follows.size == addition.steps.count
            and -1 <= envs.min() <= envs.max() < engine.ring.env_count and follows.min() >= NEWEST):
        raise ValueError("these steps are not of this buffer's environments")
    set_length(&rows, addition.steps.count)
    _outcomes = _accept_outcomes(addition, &rows, steps.reward, steps.terminated, steps.truncated)
    cdef cnp.ndarray ends = GOES_ON_FLAG.accept(arrivals.ends, &rows)
    cdef cnp.ndarray given = GOES_ON_FLAG.accept(arrivals.priorities != INFINITY, &rows)
    if engine.alpha is not None and given.any():
        _priorities = accept_priorities(engine, &addition.steps,
                                        np.where(given, arrivals.priorities, 0), &rows)
    leaves = accept_steps(engine, &addition.steps, &rows, steps.obs, steps.action, steps.next_obs,
                          steps.extras)
    if engine.ring.has_jpeg:
        point_at_jpegs(&addition.steps, engine, leaves, [])
    addition.envs, addition.ends = <const int64_t*>data(envs), <const uint8_t*>data(ends)
    arriving.follows, arriving.has_priority = <const int64_t*>data(follows), <uint8_t*>data(given)
    arriving.writer, arriving.first = arrivals.writer, arrivals.first
    return _write(engine, _receive, addition, leaves)


def receipt(Engine engine not None, int64_t writer):
    cdef Receipt found = Receipt(writer, 0, 0)
    if not engine.ring.ledger_size:
        raise ValueError("this directory was made by an earlier release, and cannot tell which "
                         "remote steps it has; save it, and load that with a new directory=")
    return None if engine.peek(look_up_receipt, &found) else (found.next, found.head)


def mark_ledger(Engine engine not None, int64_t name):
    engine.peek(open_spare_receipt, &name)


def end_episodes_at(Engine engine not None, dict ids):
    cdef cnp.ndarray pairs = np.array([list(ids), list(ids.values())], np.int64)
    cdef const int64_t* envs = <const int64_t*>data(pairs)
    cdef Closing closing = Closing(pairs.shape[1], envs, envs + pairs.shape[1])
    engine.write_unseen(close_at, &closing, False)


def hold_from(Engine engine not None, int64_t writer, first):
    cdef Receipt wanted = Receipt(writer, to_count("first", first, most=(1 << 62) - 1), 0)
    receipt(engine, writer)
    return engine.peek(hold_rows, &wanted)


def open_ids(Engine engine not None):
    cdef cnp.ndarray ids = np.empty(engine.ring.env_count, np.int64)
    engine.peek(list_open_ids, data(ids))
    return ids


cdef object end_episode(Engine engine, env):
    cdef EnvRange envs = EnvRange(0, engine.ring.env_count)
    if env is not None:  # a ReplayMemory has no environment, and answers as one
        envs.start = to_count("env", env, 0, max(<int64_t>envs.stop - 1, 0))
        envs.stop = min(envs.start + 1, envs.stop)
    if envs.stop:
        engine.write_unseen(_end_episodes, &envs, False)


cdef object clear(Engine engine):
    _check_writable(engine)
    engine.write(_clear, NULL, has_leaves(&engine.ring.tree))
