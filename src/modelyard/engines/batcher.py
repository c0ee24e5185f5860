"""Batching across requests. There is no timer: a batch starts as soon as the model is free."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from modelyard.engines import replica_server
from modelyard.engines.batching import Cost, fitted, next_batch, portions

T = TypeVar("T")
R = TypeVar("R")


class _Waiting(NamedTuple):
    item: Any
    size: int
    result: Future[Any]


class Batcher(Generic[T, R]):
    def __init__(
        self, run: Callable[[list[T]], Sequence[R]], size: Callable[[T], int], cost: Cost
    ) -> None:
        self._run, self._size, self._cost = run, size, cost
        self._inbox: SimpleQueue[list[_Waiting]] = SimpleQueue()
        replica_server.keep_running(self._work)

    async def submit(self, items: Sequence[T]) -> list[R]:
        """A large request queues a part at a time, so that others get their turns in between."""
        sizes, results = [self._size(item) for item in items], dict[int, R]()
        for part in portions(sizes, self._cost.budget):
            waiting = [_Waiting(items[n], sizes[n], Future()) for n in part]
            self._inbox.put(waiting)
            done = await asyncio.gather(*(asyncio.wrap_future(each.result) for each in waiting))
            results.update(zip(part, done, strict=True))
        return [results[number] for number in range(len(items))]

    def _work(self) -> None:
        waiting: list[_Waiting] = []
        while True:
            while not waiting or not self._inbox.empty():
                waiting += self._inbox.get()
            if not (waiting := [each for each in waiting if not each.result.cancelled()]):
                continue
            chosen = set(next_batch([each.size for each in waiting], self._cost))
            batch = [waiting[n] for n in sorted(chosen)]
            waiting = [each for n, each in enumerate(waiting) if n not in chosen]
            if batch := [each for each in batch if each.result.set_running_or_notify_cancel()]:
                self._settle(batch)

    def _settle(self, batch: list[_Waiting]) -> None:
        """A batch that fails is halved until the item at fault stands alone."""
        try:
            results = self._run([each.item for each in batch])
        except Exception as error:
            if len(batch) == 1:
                return batch[0].result.set_exception(error)
            self._settle(batch[: len(batch) // 2])
            return self._settle(batch[len(batch) // 2 :])
        for each, result in zip(batch, results, strict=True):
            each.result.set_result(result)
        return None


def measured(run: Callable[[int], object], small: int, large: int, most: int) -> Cost:
    """`run` takes a batch of so many tokens. This is the warm-up too."""

    def timed(tokens: int) -> tuple[int, float]:
        started = time.perf_counter()
        run(tokens)
        return tokens, time.perf_counter() - started

    run(large)
    return fitted(min(timed(small) for _ in range(3)), min(timed(large) for _ in range(2)), most)
