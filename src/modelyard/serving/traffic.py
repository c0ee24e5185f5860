"""How much live traffic there is, so that checks can count it and give way to it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Traffic:
    def __init__(self) -> None:
        self.begun = self.ended = 0

    @contextmanager
    def request(self) -> Iterator[None]:
        self.begun += 1
        try:
            yield
        finally:
            self.ended += 1

    def counter(self) -> Callable[[], int]:
        """Tells how many requests have been in flight at any time since now."""
        before = self.ended
        return lambda: self.begun - before

    async def lull(self, patience: float) -> bool:
        """Waits for no request to be in flight, and says whether that came."""
        deadline = time.monotonic() + patience
        while self.begun > self.ended and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return self.begun == self.ended
