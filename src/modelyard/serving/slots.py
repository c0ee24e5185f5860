"""Admission: a request runs when a replica has slots for it, or waits in a short queue."""

import asyncio
from collections import deque
from dataclasses import dataclass

from modelyard.domain.errors import Code, ModelyardError
from modelyard.engines.base import Replica


@dataclass(eq=False)
class Member:
    """A replica that is ready."""

    replica: Replica
    slots: int
    busy: int = 0


@dataclass(eq=False)
class _Waiter:
    count: int
    turn: asyncio.Future[Member]


class Slots:
    def __init__(self, queue_limit: int) -> None:
        self.members: list[Member] = []
        self.running = 0
        self._queue_limit = queue_limit
        self._queue: deque[_Waiter] = deque()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def take(self, count: int) -> Member:
        if len(self._queue) >= self._queue_limit:
            raise ModelyardError(
                Code.OVERLOADED,
                f"The model is busy: {len(self._queue)} requests are already waiting.",
                "Try again shortly.",
            )
        waiter = _Waiter(count, asyncio.get_running_loop().create_future())
        self._queue.append(waiter)
        self._dispatch()
        try:
            return await waiter.turn
        except asyncio.CancelledError:
            if waiter in self._queue:
                self._queue.remove(waiter)
                self._dispatch()
            elif not waiter.turn.cancelled() and not waiter.turn.exception():
                self.give_back(waiter.turn.result(), count)  # its turn came just as it left
            raise

    def give_back(self, member: Member, count: int) -> None:
        member.busy -= count
        self.running -= 1
        self._dispatch()

    def add(self, member: Member) -> None:
        self.members.append(member)
        self._dispatch()

    def remove(self, member: Member) -> None:
        if member in self.members:
            self.members.remove(member)

    def refuse_waiting(self, error: ModelyardError) -> None:
        while self._queue:
            if not (turn := self._queue.popleft().turn).done():
                turn.set_exception(ModelyardError(error.code, error.message, error.hint))

    def _dispatch(self) -> None:
        """Strictly in order, so that a request for many slots is never starved."""
        while self._queue and self.members:
            waiter = self._queue[0]
            member = min(self.members, key=lambda member: member.busy)
            if not waiter.turn.cancelled():
                if member.busy + waiter.count > member.slots:
                    return
                member.busy += waiter.count
                self.running += 1
                waiter.turn.set_result(member)
            self._queue.popleft()
