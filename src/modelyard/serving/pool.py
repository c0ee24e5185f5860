"""One replica set as the gateway sees it: which replicas are ready, and whose turn it is."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.generation import Options, Sampling
from modelyard.domain.launch import Address, Command, Launch
from modelyard.engines.base import Replica
from modelyard.serving.slots import Member, Slots
from modelyard.targets.base import Target

QUEUE_PER_SLOT, MIN_QUEUE = 8, 32
_DEATHS_TO_GIVE_UP = 3  # in a row, with none of them ready in between
_WARM_UP = Options(Sampling(max_tokens=2), ignore_eos=True)


class Pool:
    def __init__(
        self,
        launch: Launch,
        command: Command,
        connect: Callable[[Address], Replica],
        target: Target,
        start_seconds: float,
    ) -> None:
        self.launch = launch
        self._news: deque[str] = deque(maxlen=200)
        self._command, self._connect, self._target = command, connect, target
        self._start_seconds = start_seconds
        self._slots = Slots(max(QUEUE_PER_SLOT * launch.slots, MIN_QUEUE))
        self._members: dict[Address, Member] = {}
        self._warming: dict[Address, asyncio.Task[None]] = {}
        self._deaths: list[str] = []
        self._last_ready = time.monotonic()
        self._watcher = asyncio.create_task(self._watch())

    @property
    def is_ready(self) -> bool:
        return bool(self._slots.members)

    @property
    def load(self) -> int:
        """Requests that are running or waiting."""
        return self._slots.running + self._slots.waiting

    async def ready(self) -> None:
        """Wait until a replica has answered a warm-up request."""
        if not self.is_ready:
            async with self.replica():
                pass

    def take_news(self) -> list[str]:
        """What its replicas have been through, for the logs of the releases that use them."""
        return [self._news.popleft() for _ in range(len(self._news))]

    @asynccontextmanager
    async def replica(self, slots: int = 1) -> AsyncIterator[Replica]:
        if failure := self._failure():
            raise failure
        member = await self._slots.take(slots)
        try:
            yield member.replica
        except ModelyardError as error:
            if error.is_a(Code.ENGINE_FAILED):
                self._doubt(member)
            raise
        finally:
            self._slots.give_back(member, slots)

    async def close(self) -> None:
        for task in (self._watcher, *self._warming.values()):
            task.cancel()
        self._slots.members.clear()
        self._slots.refuse_waiting(_stopped())
        await self._target.remove_replicas(self.launch.replica_set)

    async def _watch(self) -> None:
        await self._target.ensure_replicas(self.launch.replica_set, self._command, 1)
        while True:
            state = await self._target.poll_replicas(self.launch.replica_set)
            for death in state.deaths:
                self._deaths = [*self._deaths[-_DEATHS_TO_GIVE_UP:], death]
                self._news.extend(f"The replica {death}".splitlines())
            self._follow(state.addresses)
            if self.is_ready:
                self._last_ready = time.monotonic()
            elif failure := self._failure():
                self._slots.refuse_waiting(failure)
            await asyncio.sleep(0.25 if self.is_ready else 0.05)

    def _follow(self, addresses: list[Address]) -> None:
        for address in self._members.keys() - addresses:
            self._slots.remove(self._members.pop(address))
        for address in self._warming.keys() - addresses:
            self._warming.pop(address).cancel()
        for address in addresses:
            if address not in self._members and address not in self._warming:
                self._warming[address] = asyncio.create_task(self._warm_up(address))

    async def _warm_up(self, address: Address) -> None:
        replica = self._connect(address)
        while True:
            with suppress(ModelyardError):
                if await replica.is_up() and [d async for d in replica.generate([0], _WARM_UP)]:
                    break
            await asyncio.sleep(0.05)
        del self._warming[address]
        self._deaths.clear()
        self._members[address] = Member(replica, self.launch.slots)
        self._slots.add(self._members[address])
        self._news.append("A replica is ready.")

    def _doubt(self, member: Member) -> None:
        """A replica that failed a request gets no more until it has answered another warm-up."""
        self._slots.remove(member)
        self._members = {key: other for key, other in self._members.items() if other is not member}

    def _failure(self) -> ModelyardError | None:
        if self.is_ready:
            return None
        if self._watcher.done():
            return _stopped()
        if len(self._deaths) >= _DEATHS_TO_GIVE_UP:
            how, *lines = self._deaths[-1].splitlines()
            cause = next((line for line in lines if "error" in line.lower()), "".join(lines[-1:]))
            message = f"The engine keeps failing to start: it {how}. {cause:.300}".strip()
        elif time.monotonic() - self._last_ready > self._start_seconds:
            message = f"The engine was not ready within {self._start_seconds:g} seconds."
        else:
            return None
        return ModelyardError(Code.UNAVAILABLE, message, "`modelyard logs` has its last words.")


def _stopped() -> ModelyardError:
    return ModelyardError(Code.UNAVAILABLE, "The release's replica was stopped.", "Try again.")
