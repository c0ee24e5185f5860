"""Tracking of live requests, for checks that yield to them, canary analysis and draining."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from modelyard.core.errors import Code, ModelyardError

_WINDOW = 200


class RequestOutcome(NamedTuple):
    failed: bool
    seconds: float
    tokens: int


@dataclass
class CanaryWindow:
    """The outcomes of a model's latest requests, on its canary and on its live release."""

    canary: deque[RequestOutcome] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    live: deque[RequestOutcome] = field(default_factory=lambda: deque(maxlen=_WINDOW))


class RecentRequests:
    """Each model's requests to this server in the last hour, counted by the minute."""

    MINUTES = 60

    def __init__(self) -> None:
        self.started_at = datetime.now(UTC)
        self._minutes: dict[int, Counter[tuple[str, bool]]] = {}

    def add(self, model: str, *, failed: bool) -> None:
        if (minute := _minute()) not in self._minutes:
            kept = {n: counts for n, counts in self._minutes.items() if n > minute - self.MINUTES}
            self._minutes = kept | {minute: Counter()}
        self._minutes[minute][model, failed] += 1

    def count(self, model: str) -> tuple[int, int]:
        """Return the number of requests, and how many of them failed."""
        recent = [each for n, each in self._minutes.items() if n > _minute() - self.MINUTES]
        failed = sum(each[model, True] for each in recent)
        return failed + sum(each[model, False] for each in recent), failed


def _minute() -> int:
    return int(time.monotonic() // 60)


class Traffic:
    def __init__(self) -> None:
        self.recent = RecentRequests()
        self._started = self._finished = 0
        self._last_end = -float("inf")
        self._is_draining = False
        self.comparisons = defaultdict[str, CanaryWindow](CanaryWindow)  # By the canary's id.

    @contextmanager
    def request(self) -> Iterator[None]:
        if self._is_draining:
            raise ModelyardError(Code.UNAVAILABLE, "The server is stopping.", "Try again shortly.")
        self._started += 1
        try:
            yield
        finally:
            self._finished, self._last_end = self._finished + 1, time.monotonic()

    def was_active_within(self, seconds: float) -> bool:
        """Return whether a request is in flight, or ended in the last `seconds`."""
        return self._started > self._finished or time.monotonic() - self._last_end < seconds

    def counter(self) -> Callable[[], int]:
        """Return a function that counts the requests in flight at any time since this call."""
        before = self._finished
        return lambda: self._started - before

    async def wait_until_idle(self, max_seconds: float) -> bool:
        """Wait until no request is in flight. Return False if that takes too long."""
        # An event would also fire in the instant between one client's consecutive requests.
        deadline = time.monotonic() + max_seconds
        while self._started > self._finished and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return self._started == self._finished

    async def drain(self, max_seconds: float) -> None:
        self._is_draining = True
        await self.wait_until_idle(max_seconds)
