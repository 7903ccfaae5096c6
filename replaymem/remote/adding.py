"""The methods of `RemoteBuffer` that add. Each is a local add to its outbox."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._util.coerce import to_real
from .._util.errors import OutboxFullError
from ..batches import Steps
from ..compose.joined import Joined
from .sender import Sender


class RemoteAdding(Joined):
    _sender: Sender

    def _write(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        sender = self._sender
        while True:
            sender.attend(False)
            try:
                result = method(*arguments, **options)
            except OutboxFullError as full:
                sender.wait_for_room(*full.args)
            else:
                sender.attend(True)
                return result

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        env: int = 0,
        extras: Mapping[str, Any] | None = None,
        *,
        priority: Any = None,
    ) -> None:
        """As `ReplayBuffer.add`. Like every add, it waits only if the backlog is full."""
        sender = self._sender
        if not (sender.needs_attention or priority is not None):
            try:
                sender.add(obs, action, reward, next_obs, terminated, truncated, env, extras)
            except OutboxFullError:
                pass
            else:
                if sender.needs_attention:
                    sender.attend(True)
                return
        step = obs, action, reward, next_obs, terminated, truncated
        self._write(sender.add, *step, env, extras, priority=priority)

    def add_vector(self, *steps: Any, **options: Any) -> None:
        """As `ReplayBuffer.add_vector`."""
        self._write(self._sender.outbox.buffer.add_vector, *steps, **options)

    def extend(self, *steps: Any, **options: Any) -> None:
        """As `ReplayBuffer.extend`, but it returns no ids, since the rows have none yet."""
        self._write(self._sender.outbox.buffer.extend, *steps, **options)

    def add_episode(self, *episode: Any, **options: Any) -> None:
        """As `ReplayBuffer.add_episode`."""
        self._write(self._sender.outbox.buffer.add_episode, *episode, **options)

    def end_episode(self, env: int | None = None) -> None:
        """As `ReplayBuffer.end_episode`, for the episodes that this client has added to."""
        self._sender.attend(False)
        self._sender.outbox.buffer.end_episode(env)
        self._sender.note_ending()

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the server has stored every step so far, or raise `TimeoutError`."""
        self._sender.flush(None if timeout is None else to_real("timeout", timeout))

    def _takes_copies(self) -> bool:
        return True

    def _jpeg_leaves(self) -> dict[str, Any]:
        return self._sender.outbox.buffer._jpeg_leaves()

    def _add_copies(
        self, steps: Steps, priority: Any, previous: int, rehearses: bool = False
    ) -> int:
        outbox, size = self._sender.outbox.buffer, self._sender.outbox.buffer.capacity
        for start in range(0, len(steps), size):
            rows = slice(start, start + size)
            part = steps.map(lambda a, r=rows: a[r]), None if priority is None else priority[rows]  # type: ignore[misc]
            previous = self._write(outbox._add_copies, *part, previous, rehearses)
        return previous
