"""The gateway's pool for one replica set: readiness, retries, stall detection and autoscaling."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from itertools import chain
from typing import Any, Protocol

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.core.text import pluralize
from modelyard.engines.base import Predictor, Replica
from modelyard.engines.connection import engine_failed
from modelyard.engines.predictor import FLOW_FAULT
from modelyard.engines.registry import ENGINES
from modelyard.runtime.supervisor import log_failure
from modelyard.schemas.generation import Delta, Options, Token
from modelyard.schemas.launch import Address, Command, Launch
from modelyard.schemas.spec import Replicas
from modelyard.serving.autoscaling import Demand, desired_count, total_demand
from modelyard.serving.ready_replica import ReadyReplica, warm_up
from modelyard.serving.slots import Slots
from modelyard.targets.base import ReplicaSetState, Target, names_exception
from modelyard.targets.capacity import Capacity

logger = logging.getLogger(__name__)

QUEUE_PER_SLOT, MIN_QUEUE = 8, 32
_MAX_FAILED_STARTS = 3  # In a row, with no replica becoming ready in between.


class Host(Protocol):
    """The part of the replica manager that a pool uses."""

    settings: Settings
    target: Target
    controls_scaling: bool  # Whether this server is the one that sets replica counts.

    def available(self) -> Capacity: ...

    def connect(self, launch: Launch, address: Address) -> Replica | Predictor: ...

    async def fetch_artifact(self, launch: Launch) -> None:
        """Make sure that the artifact's files are here and match their checksums, or raise."""

    def weights_stamp(self, launch: Launch) -> object:
        """Return a value that changes with the file that replicas read, or None if unknown."""


class ReplicaPool:
    def __init__(self, launch: Launch, command: Command, host: Host) -> None:
        self.launch, self.limits = launch, Replicas()
        self.count = 0  # How many replicas the target has been asked to run.
        self.peer_demands: Sequence[Demand] = ()  # The demand that other servers see for this set.
        self._command, self._host = command, host
        self._target, self._settings = host.target, host.settings
        self._pending_reason, self._has_files = "", False
        self._slots = Slots(max(QUEUE_PER_SLOT * launch.slots, MIN_QUEUE))
        self._replicas: dict[Address, ReadyReplica] = {}
        self._warming: dict[Address, asyncio.Task[None]] = {}
        self._deaths: list[str] = []
        self._stamp: object = None
        self._is_closed = False
        self._log_lines: deque[str] = deque(maxlen=200)
        self._last_ready = self._last_unqueued = self._last_all_needed = time.monotonic()
        self._watcher = asyncio.create_task(self._watch())

    @property
    def ready_count(self) -> int:
        return len(self._slots.replicas)

    @property
    def waiting(self) -> int:
        return self._slots.waiting

    @property
    def load(self) -> int:
        """The number of requests that are running or waiting."""
        return self._slots.load

    async def ready(self) -> None:
        """Wait until a replica has answered a warm-up request."""
        if not self.ready_count:
            async with self._acquire(1, ()):
                pass

    def take_log_lines(self) -> list[str]:
        """Remove and return the replicas' recent events and output, for their releases' logs."""
        return [self._log_lines.popleft() for _ in range(len(self._log_lines))]

    @asynccontextmanager
    async def replica(self) -> AsyncIterator[Replica]:
        async with self._acquire(1, ()) as replica:
            assert not isinstance(replica.client, Predictor)
            yield replica.client

    async def predict(self, body: Any, tokens: int = 0, *, may_retry: bool = True) -> Any:
        """Call a replica, and another if that one fails. `tokens` extends the stall timeout."""
        try:
            async with self._acquire(1, ()) as replica:
                assert isinstance(replica.client, Predictor)
                replica.add_pending_tokens(tokens)
                try:
                    return await replica.client.predict(body)
                finally:
                    replica.record_progress(tokens)
        except ModelyardError as error:
            if not (may_retry and self.ready_count and error.is_a(Code.ENGINE_FAILED)):
                raise
        return await self.predict(body, tokens, may_retry=False)

    async def generate(self, prompt: list[int], options: Options) -> AsyncGenerator[Delta, None]:
        """Stream the replies. Retry once if the replica dies before the first token."""
        for last_try in (False, True):
            has_output = False
            try:
                async with self._acquire(options.n, prompt) as replica:
                    assert not isinstance(replica.client, Predictor)
                    if options.every_token:
                        replica.add_pending_tokens(options.sampling.max_tokens or 0)
                    async with aclosing(replica.client.generate(prompt, options)) as deltas:
                        async for delta in deltas:
                            replica.record_progress(0 if has_output else len(prompt))
                            has_output = True
                            yield delta
                return
            except ModelyardError as error:
                if has_output or last_try or not error.is_a(Code.ENGINE_FAILED):
                    raise

    async def score(self, ids: list[int], first: int, top: int = 0) -> list[Token]:
        """Return `ids[first:]` with their logprobs, under the contract of `Replica.score`."""
        tokens: list[Token] = []
        async with self._acquire(1, ids) as replica:
            assert not isinstance(replica.client, Predictor)
            async with aclosing(replica.client.score(ids, first, top)) as parts:
                async for part in parts:
                    replica.record_progress(len(part) + (0 if tokens else first))
                    tokens += part
        logprobs = [
            t.logprob for t in tokens if t.logprob is not None and not math.isnan(t.logprob)
        ]
        if len(logprobs) != len(ids) - first:
            raise engine_failed("did not give a log probability for every token")
        return tokens

    def close(self) -> None:
        """Stop watching and reject the queued requests. The replicas keep running."""
        self._is_closed = True
        for task in (self._watcher, *self._warming.values()):
            task.cancel()
        self._slots.replicas.clear()
        self._slots.reject_waiting(_stopped())

    @asynccontextmanager
    async def _acquire(self, slots: int, prompt: Sequence[int]) -> AsyncIterator[ReadyReplica]:
        if failure := self.failure():
            raise failure
        replica = await self._slots.acquire(slots, prompt)
        try:
            yield replica
        except ModelyardError as error:
            if error.is_a(Code.ENGINE_FAILED):
                self._mark_unhealthy(replica)
            raise
        finally:
            self.demand()  # This makes idle time count from the end of the reply.
            self._slots.release(replica, slots)

    async def _watch(self) -> None:
        while True:
            try:
                await self._step()
                if not (self.count or self.waiting):  # A set at zero replicas gets a fresh start.
                    self._deaths.clear()
            except Exception as error:  # A failure of the store or the cluster may be temporary.
                log_failure(error, f"Watching the replica set {self.launch.replica_set}")
                self._record_death(f"could not be started\n{error}")
                await asyncio.sleep(1)
            if self.ready_count or not (self.count or self.waiting):
                self._last_ready = time.monotonic()
            elif failure := self.failure():
                self._slots.reject_waiting(failure)
            await asyncio.sleep(0.05 if self.ready_count < self.count else 0.2)

    async def _step(self) -> None:
        await self._restart_if_weights_changed()
        if not self._has_files:
            await self._host.fetch_artifact(self.launch)
            self._has_files, self._last_ready = True, time.monotonic()
        state = await self._target.poll_replicas(self.launch.replica_set)
        if ENGINES[self.launch.engine].logs_output:
            self._log_lines.extend(state.output)
        for death in state.deaths:
            self._record_death(death)
        if state.obstacle not in ("", self._pending_reason):
            self._log_lines.append(f"Waiting for a replica. {state.obstacle}")
        self._pending_reason = state.obstacle
        if state.count not in (None, self.count):
            self.count, self._last_all_needed = state.count or 0, time.monotonic()
        self._sync_addresses(state.addresses)
        await self._restart_stalled()
        if self._host.controls_scaling:
            await self._scale(state)

    def _record_death(self, death: str) -> None:
        self._deaths = [*self._deaths[-_MAX_FAILED_STARTS:], death]
        self._log_lines.extend(f"The replica {death}".splitlines())
        logger.warning("A replica of %s %s", self.launch.replica_set, death.partition("\n")[0])

    def _sync_addresses(self, addresses: list[Address]) -> None:
        for address in self._replicas.keys() - addresses:
            self._slots.remove(self._replicas.pop(address))
        for address in self._warming.keys() - addresses:
            self._warming.pop(address).cancel()
        for address in addresses:
            if address not in self._replicas and address not in self._warming:
                self._warming[address] = asyncio.create_task(self._warm_up(address))

    async def _warm_up(self, address: Address) -> None:
        try:
            client = await asyncio.to_thread(self._host.connect, self.launch, address)
            seconds_per_token = await warm_up(client)
            # A target restarts replicas by itself, so verify what each one has loaded.
            await self._host.fetch_artifact(self.launch)
        except Exception as error:
            log_failure(error, f"Warming up a replica of {self.launch.replica_set}")
            self._record_death(f"could not be started\n{error}")
            await asyncio.sleep(1)
            return
        finally:
            if self._warming.get(address) is asyncio.current_task():
                del self._warming[address]
        self._deaths.clear()
        self._replicas[address] = ReadyReplica(client, self.launch.slots, seconds_per_token)
        self._slots.add(self._replicas[address])
        self._log_lines.append("A replica is ready.")

    async def _restart_stalled(self) -> None:
        """Go by progress, since a health check can pass when stuck and fail when only busy."""
        for address, replica in list(self._replicas.items()):
            if replica.is_stalled(self._settings.replica_stall_seconds):
                self._log_lines.append("Restarting a replica that has stopped producing tokens.")
                self._mark_unhealthy(replica)
                await self._target.restart_replica(self.launch.replica_set, address)

    async def _restart_if_weights_changed(self) -> None:
        """An engine may map its weights, so it would serve a change, and miss a repair."""
        if not self._have_weights_changed():
            return
        self._stamp, self._last_ready = self._host.weights_stamp(self.launch), time.monotonic()
        self._deaths.clear()
        if addresses := [*self._replicas, *self._warming]:
            self._log_lines.append("Restarting the replicas, because their weights have changed.")
            self._sync_addresses([])
            for address in addresses:
                await self._target.restart_replica(self.launch.replica_set, address)

    def _have_weights_changed(self) -> bool:
        return self._host.weights_stamp(self.launch) not in (None, self._stamp)

    async def _scale(self, state: ReplicaSetState) -> None:
        demand = total_demand([self.demand(), *self.peer_demands])
        if self.ready_count < self.count:
            demand = demand._replace(queued_for=0)
        may_grow = self.count < self.limits.max and self._host.available().fits(self.launch)
        count = desired_count(self.count, self.limits, demand, has_memory=may_grow)
        if state.count is None and not self._drain_newest(state.addresses, count):
            return
        if count != self.count:
            await self._target.ensure_replicas(self.launch.replica_set, self._command, count)
            logger.info("Scaling %s to %s.", self.launch.replica_set, pluralize(count, "replica"))
            if self.count:
                before = pluralize(self.count, "replica")
                self._log_lines.append(f"Scaling from {before} to {count}.")
            self.count, self._last_all_needed = count, time.monotonic()

    def _drain_newest(self, addresses: list[Address], count: int) -> bool:
        """Drain the newest replica if scaling down. Return whether `count` can be applied now."""
        newest = self._replicas.get(addresses[-1]) if addresses else None
        if newest:
            (self._slots.remove if count < self.count else self._slots.add)(newest)
        is_busy = len(addresses) < self.count or (newest and newest.busy)
        return count >= self.count or not is_busy

    def demand(self) -> Demand:
        now = time.monotonic()
        busy = sum(replica.busy for replica in self._replicas.values())
        if not self.waiting or self.ready_count < self.count:
            self._last_unqueued = now
        if busy + self.waiting > (self.count - 1) * self.launch.slots:
            self._last_all_needed = now
        return Demand(self.load, now - self._last_unqueued, now - self._last_all_needed)

    def _mark_unhealthy(self, replica: ReadyReplica) -> None:
        """Stop routing to a replica until it has answered another warm-up request."""
        self._slots.remove(replica)
        self._replicas = {
            key: other for key, other in self._replicas.items() if other is not replica
        }

    def failure(self) -> ModelyardError | None:
        """Return the error to reject requests with, or None if a replica may yet be ready."""
        timeout = self._settings.replica_start_seconds
        if self.ready_count:
            return None
        if self._is_closed or self._watcher.done():
            return _stopped()
        if self._deaths and self._have_weights_changed():  # They may have been rebuilt.
            return None
        if self._deaths and (last := self._deaths[-1].splitlines()[-1]).startswith(FLOW_FAULT):
            return ModelyardError(Code.FLOW_FAILED, last, "Fix the flow and release it again.")
        if len(self._deaths) >= _MAX_FAILED_STARTS:
            how, *lines = self._deaths[-1].splitlines()
            errors = filter(names_exception, lines), (e for e in lines if "error" in e.lower())
            cause = next(chain(*errors, lines[-1:]), "")
            message = f"The engine keeps failing to start: it {how}. {cause:.300}"
        elif time.monotonic() - self._last_ready > timeout:
            message = f"The engine was not ready within {timeout:g} seconds. {self._pending_reason}"
        else:
            return None
        return ModelyardError(Code.UNAVAILABLE, message.strip(), "See `modelyard logs`.")


def _stopped() -> ModelyardError:
    return ModelyardError(Code.UNAVAILABLE, "The release's replica was stopped.", "Try again.")
