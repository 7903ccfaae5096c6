"""Exactly once, over a network that the state machine runs by hand. Local buffers are the model."""

import copy

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from replaymem import Field, History, Jpeg, ReplayBuffer, Text
from replaymem._util.errors import OutboxFullError
from replaymem.blocks import spec_of
from replaymem.remote import cutting
from replaymem.remote.answers import Answers
from replaymem.remote.channel import Channel, RestartedError
from replaymem.remote.outbox import Outbox
from replaymem.remote.sender import Sender

from ..support.buffer_model import as_bytes

BACKLOG, APART = 24, 10**6
KINDS = {
    "numbers": (Field((2,), "float32", "float16"), {}),
    "history": (Field((6,), "float32"), {"frame_stack": History(2, [1, 2]), "alpha": 0.5}),
    "deltas": (Field((16, 32, 3), "uint8"), {"frame_stack": 3, "stack_axis": -1, "compress": True}),
    "jpeg": (Field((2, 32, 32), "uint8", Jpeg()), {"frame_stack": 2, "alpha": 1}),
    "several blocks": (Field((600_000,), "uint8"), {}),
}
writers, envs, lengths = st.integers(0, 1), st.integers(0, 1), st.integers(1, 12)


class Network(Channel):
    def __init__(self, machine):
        super().__init__(None, 0)
        self.machine, self.loses = machine, None

    def _exchange(self, request, meanwhile):
        self.machine.requests.append(request)
        reply = self.loses == "request" or self.machine.answers.open(request)[1]()
        if self.loses:
            raise ConnectionError
        return reply


class Writer:
    """Each row's action is its id in `model`, which takes the same calls as the outbox."""

    def __init__(self, machine, number):
        self.number, self.model, self.times = number, machine.new_buffer(), [0, 0]
        outbox = Outbox.like(spec_of(self.model), BACKLOG)
        self.network = Network(machine)
        self.send_from(outbox)

    def send_from(self, outbox):
        self.sender = Sender(outbox, self.network, 1, None)
        self.sender._start = tuple  # no thread

    def rows(self, count):
        ids = len(self.model) + np.arange(count)
        return self.number * APART + ids, ids / 2, {"task": [f"task {id // 3}" for id in ids]}

    def call(self, method, *arguments, **options):
        try:
            getattr(self.sender.outbox.buffer, method)(*arguments, **options)
        except OutboxFullError as full:
            assert self.sender.unsent + full.args[0] > BACKLOG  # noqa: PT017
        else:
            getattr(self.model, method)(*arguments, **options)


class Delivery(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.field, self.options = KINDS[kind]
        self.buffer, self.requests = self.new_buffer(), []
        self.saved, self.writers = copy.copy(self.buffer), [Writer(self, n) for n in range(2)]
        self.died, self.cut_before = set(), set()  # rows; the second may begin an episode anew
        self.checked = 0
        self.serve()

    def new_buffer(self):
        extras = {"task": Text()}
        return ReplayBuffer(
            2000, self.field, Field((), "int64"), extras=extras, num_envs=4, **self.options
        )

    def serve(self):
        self.answers = Answers(self.buffer)
        self.answers._receiver._part = self.answers._receiver._run = 5
        self.answers._receiver._turn = np.inf

    @rule()
    def answer_after_each_run(self):
        self.answers._receiver._turn = 0

    def states(self, first, count):
        """They repeat, so that a wrong join would often fit."""
        stack = self.options.get("frame_stack", 1)
        depth, axis = getattr(stack, "length", stack), self.options.get("stack_axis", 0)
        size = np.prod(self.field.shape) // depth
        frames = np.zeros((count + depth, size), np.uint8)
        frames[:, :40] = (first + np.arange(count + depth))[:, None] % 2 * 90 + 1
        stacks = np.stack([frames[n : n + count] for n in range(depth)], axis or 1)
        if isinstance(stack, History):
            stacks = np.hstack(
                [stacks[..., :1].reshape(count, -1), stacks[..., 1:].reshape(count, -1)]
            )
        return stacks.reshape(count, *self.field.shape)

    def priority(self, given):
        return 0.5 if given and "alpha" in self.options else None

    @rule(
        number=writers,
        env=envs,
        count=lengths,
        end=st.sampled_from([None, None, "terminated", "truncated", "goes on", "reset", "ended"]),
        given=st.booleans(),
    )
    def extend(self, number, env, count, end, given):
        writer, last = self.writers[number], np.arange(count) == count - 1
        states = self.states(writer.times[env] + (end == "reset"), count + 1)
        (action, reward, extras), size = writer.rows(count), len(writer.model)
        flags = last & (end in ["terminated", "goes on"]), last & (end == "truncated")
        options = {"extras": extras, "goes_on": last & (end == "goes on"), "env": 2 * number + env}
        steps = states[:-1], action, reward, states[1:], *flags
        writer.call("extend", *steps, **options, priority=self.priority(given))
        if len(writer.model) > size:
            writer.times[env] += count + (end == "reset")
        if end == "ended":
            writer.call("end_episode", options["env"])

    @rule(number=writers, count=st.integers(1, BACKLOG), given=st.booleans())
    def add_episode(self, number, count, given):
        writer = self.writers[number]
        action, reward, extras = writer.rows(count)
        episode = self.states(0, count + 1), action, reward, count % 2 == 0, extras
        writer.call("add_episode", *episode, priority=self.priority(given))

    @rule(
        number=writers,
        losses=st.lists(st.sampled_from([None, None, "request", "reply"]), min_size=1),
    )
    def send(self, number, losses):
        writer = self.writers[number]
        for writer.network.loses in losses[:4]:
            try:
                writer.sender._send()
            except RestartedError:
                writer.sender._life = 0
            except ConnectionError:
                pass

    @rule(number=writers)
    def reopen_as_a_spool(self, number):
        writer = self.writers[number]
        writer.sender.outbox.begin_turn()
        writer.model.end_episode()
        writer.send_from(writer.sender.outbox)

    @rule(number=st.integers(1, 9))
    def deliver_an_old_request(self, number):
        if self.requests:
            self.answers.open(self.requests[-min(number, len(self.requests))])[1]()

    @rule()
    def forget_the_frames(self):
        self.answers._receiver._forget_the_silent(np.inf)

    @rule()
    def save(self):
        self.saved = copy.copy(self.buffer)

    @rule(goes_back=st.booleans())
    def restart(self, goes_back):
        if goes_back:
            self.died |= set(self.actions(self.buffer)) - set(self.actions(self.saved))
            self.buffer, self.checked = copy.copy(self.saved), 0
        self.serve()
        self.cut_before |= set(self.actions(self.buffer))

    def actions(self, buffer):
        return buffer.take(buffer.ids(), ["action"]).action.tolist()

    @invariant()
    def rows_come_once_and_in_order_and_with_their_episodes(self):
        actions = np.array(self.actions(self.buffer), int)
        for writer in self.writers:
            (ids,) = np.nonzero(actions // APART == writer.number)
            own, model = actions[ids] % APART, writer.model
            assert (np.diff(own) > 0).all()
            skipped = set(range(own.max(initial=0))) - set(own.tolist())
            assert {writer.number * APART + id for id in skipped} <= self.died
            new = ids >= self.checked
            found, expected = self.buffer.take(ids[new]), model.take(own[new])
            found.ids, found.first = expected.ids, expected.first
            assert as_bytes(found.as_dict()) == as_bytes(expected.as_dict())
            assert (self.buffer.priorities(ids) == model.priorities(own)).all()
            assert (self.buffer.locate(ids).env == model.locate(own).env).all()
            (before, is_joined), (due, is_due) = self.buffer.walk(ids, -1), model.walk(own, -1)
            assert (is_due >= is_joined).all()
            assert (actions[before] % APART == due)[is_joined].all()
            for row, earlier in np.c_[own, due][is_due > is_joined].tolist():
                is_stalled = row - earlier >= BACKLOG  # its outbox has forgotten the episode
                assert is_stalled or writer.number * APART + earlier in self.cut_before | self.died
        self.checked = len(actions)

    def teardown(self):
        for writer in self.writers:
            for _ in range(3 * BACKLOG):
                self.send(writer.number, [None])
            assert writer.sender.unsent == 0
        self.rows_come_once_and_in_order_and_with_their_episodes()
        added = {action for writer in self.writers for action in self.actions(writer.model)}
        assert added - set(self.actions(self.buffer)) <= self.died


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cuts", [False, True], ids=["whole", "cut for their texts"])
def test_every_step_is_stored_once(kind, cuts, monkeypatch):
    if cuts:
        monkeypatch.setattr(cutting, "_MOST_CHARACTERS", 20)
    examples = 2 if kind == "several blocks" else settings().max_examples // 8
    seeded = settings(max_examples=examples, stateful_step_count=50, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Delivery(kind), settings=seeded)
