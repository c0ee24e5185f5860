"""Runs units on the release's own replicas, in the capacity that live traffic leaves free."""

import asyncio
import logging
import time
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from sqlalchemy import select, update
from sqlalchemy.orm import Session
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_chain, wait_fixed

from modelyard.batches import units
from modelyard.batches.answering import Answerer, error_answer
from modelyard.batches.units import Answer
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.waiting import wait_for_event
from modelyard.pipeline.services import Services
from modelyard.runtime.scheduler import WAITING_FOR
from modelyard.schemas.tasks import GENERATING
from modelyard.schemas.workers import Cost
from modelyard.serving.background import in_background
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import AttemptRow, BatchRow, UnitRow

logger = logging.getLogger(__name__)

RETRY_SECONDS = (1.0, 4.0, 16.0)
_WATCHED_TABLES = (BatchRow, UnitRow, AttemptRow)
_IDLE_SECONDS = 5
_SAVE_SECONDS = 1.0  # A crash loses at most this much work, which is then redone.
_ENCODER_CONCURRENCY = 16  # A live request waits behind at most this many.
_LIVE_TRAFFIC_SECONDS = 2


class _Claim(NamedTuple):
    attempt: int
    release: str
    engine: str
    replica_set: str
    path: str
    concurrency: int
    bodies: dict[int, str]


class BatchRunner:
    def __init__(self, services: Services) -> None:
        self._services, self._database = services, services.database
        self._running, self._slot_freed = 0, asyncio.Event()
        self._has_waiting_note = True  # An earlier leader may have left one.

    async def work(self) -> None:
        """Run units until cancelled. Each starts as the last one drains, so that no slot idles."""
        await self._database.write(_close_own_attempts)
        async with asyncio.TaskGroup() as running:
            while True:
                seen = self._database.changes_to(*_WATCHED_TABLES)
                if not await self._database.read(self._next_unit):
                    if not self._running:
                        await self._report_waiting("")
                    await self._database.wait_for_change(_WATCHED_TABLES, seen, _IDLE_SECONDS)
                elif claim := await self._database.write(self._claim):
                    running.create_task(self._run(claim, all_started := asyncio.Event()))
                    await all_started.wait()

    def _next_unit(self, session: Session) -> UnitRow | None:
        """Return a waiting unit, or else one that a slow worker has held for too long."""
        late = now() - timedelta(seconds=self._services.settings.attempt_seconds)
        assigned = select(UnitRow).join(AttemptRow).filter_by(outcome=None)
        slow = assigned.where(AttemptRow.sent_at < late, AttemptRow.deadline > now())
        for query in (units.waiting(), slow.join(UnitRow.batch).where(UnitRow.state == "running")):
            allowed = query.where((BatchRow.workers != "only") | UnitRow.portable.is_(False))
            for unit in session.scalars(allowed.limit(100)).all():
                if all(attempt.worker_id or attempt.outcome for attempt in unit.attempts):
                    return unit
        return None

    def _claim(self, session: Session) -> _Claim | None:
        if not (unit := self._next_unit(session)):
            return None
        attempt, release = units.begin(session, unit, AttemptRow()), unit.release
        assert release.launch
        concurrency = release.launch.slots if release.task in GENERATING else _ENCODER_CONCURRENCY
        path, bodies = unit.batch.asked.endpoint, units.bodies(session, unit, unanswered=True)
        engine, replica_set = release.launch.engine, release.launch.replica_set
        return _Claim(attempt.id, release.ref, engine, replica_set, path, concurrency, bodies)

    async def _run(self, claim: _Claim, all_started: asyncio.Event) -> None:
        started, answers = time.monotonic(), list[Answer]()
        work = asyncio.create_task(self._run_requests(claim, answers, all_started))
        try:
            while True:
                ended, _ = await asyncio.wait([work], timeout=_SAVE_SECONDS)
                cost = Cost(engine=claim.engine, run_seconds=time.monotonic() - started)
                save = partial(_save, claim=claim, answers=answers[:], cost=cost, ended=bool(ended))
                reason = "" if answers or ended else self._waiting_reason(claim)
                answers.clear()
                await self._report_waiting(reason)
                if not await self._database.write(save):
                    return
        finally:
            work.cancel()
            all_started.set()

    async def _run_requests(
        self, claim: _Claim, answers: list[Answer], all_started: asyncio.Event
    ) -> None:
        """Run the unit's requests, and set `all_started` once the last one has started."""

        def finished(task: asyncio.Task[Answer]) -> None:
            self._running -= 1
            self._slot_freed.set()
            answers.extend(() if task.cancelled() else [task.result()])

        async with asyncio.TaskGroup() as requests:
            for line, body in claim.bodies.items():
                while self._running >= self._concurrency(claim):
                    self._slot_freed.clear()
                    await wait_for_event(self._slot_freed, _SAVE_SECONDS)
                self._running += 1
                requests.create_task(self._answer(claim, line, body)).add_done_callback(finished)
            all_started.set()

    async def _report_waiting(self, reason: str) -> None:
        if reason or self._has_waiting_note:
            self._has_waiting_note = bool(reason)
            await self._database.write(partial(_set_waiting_note, reason=reason))

    def _waiting_reason(self, claim: _Claim) -> str:
        pool = self._services.replica_manager.pools.get(claim.replica_set)
        if reason := self._services.scheduler.preemption_reason():
            return reason
        if pool and not pool.ready_count:
            return f"{WAITING_FOR}a replica of {claim.release} to start."
        if pool and pool.waiting:
            return f"{WAITING_FOR}a free slot on {claim.release}, where live requests come first."
        return ""

    def _concurrency(self, claim: _Claim) -> int:
        """Return the concurrency limit: a quarter of the slots while any model has live traffic."""
        is_shared = self._services.traffic.was_active_within(_LIVE_TRAFFIC_SECONDS)
        return max(claim.concurrency // 4, 1) if is_shared else claim.concurrency + 1

    async def _answer(self, claim: _Claim, line: int, body: str) -> Answer:
        async def attempt() -> Answer:
            answerer = await Answerer.open(self._services, claim.release, claim.path)
            request = partial(in_background, partial(answerer.answer, line, body))
            return await self._services.scheduler.run_preemptible(request)

        retrying = AsyncRetrying(
            retry=retry_if_exception(_is_server_error),
            wait=wait_chain(*map(wait_fixed, RETRY_SECONDS)),
            stop=stop_after_attempt(len(RETRY_SECONDS) + 1),
            reraise=True,
        )
        try:
            return await retrying(attempt)
        except ModelyardError as error:
            return error_answer(line, error, claim.path)
        except Exception as error:
            logger.exception("A batch request failed unexpectedly")
            message = f"Internal server error: {type(error).__name__}."
            return error_answer(line, ModelyardError(Code.INTERNAL, message), claim.path)


def _is_server_error(error: BaseException) -> bool:
    return isinstance(error, ModelyardError) and error.http_status >= 500


def _save(
    session: Session, claim: _Claim, answers: list[Answer], cost: Cost, *, ended: bool
) -> bool:
    """Save the answers so far, and return whether the attempt is still open."""
    attempt = session.get_one(AttemptRow, claim.attempt)
    units.record(session, attempt.unit.batch, answers, attempt.id)
    attempt.cost = cost
    attempt.progress = min(attempt.progress + len(answers) / max(len(claim.bodies), 1), 1)
    if ended and not attempt.outcome:
        attempt.validity = "valid"
        units.end(session, attempt, "success")
    return not attempt.outcome


def _set_waiting_note(session: Session, reason: str) -> None:
    """Tell every batch that the server runs what it waits for, unless it has another note."""
    is_waiting_note = BatchRow.note.startswith(WAITING_FOR)
    if not reason:
        session.execute(update(BatchRow).where(is_waiting_note).values(note=None))
        return
    running = update(BatchRow).where(BatchRow.status == "in_progress", BatchRow.workers != "only")
    session.execute(running.where(BatchRow.note.is_(None) | is_waiting_note).values(note=reason))


def _close_own_attempts(session: Session) -> None:
    for attempt in session.scalars(
        select(AttemptRow).filter_by(worker_id=None, outcome=None)
    ).all():
        units.end(session, attempt, "no_reply", "The server was restarted.")
