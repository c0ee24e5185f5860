"""Running one release through its remaining stages, each when the scheduler allows."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from sqlalchemy.orm import Session

from modelyard.checks import registry
from modelyard.checks.runner import error_evidence
from modelyard.core.errors import Code, ModelyardError, as_known_error
from modelyard.jobs.runner import JobRunner
from modelyard.pipeline import planning, promotion, records, transitions
from modelyard.pipeline.deployment import Deployment
from modelyard.pipeline.recorder import ReleaseRecorder, Superseded
from modelyard.pipeline.services import Services
from modelyard.pipeline.stages import StageDefinition, stage_named
from modelyard.pipeline.stages.outcomes import Rewind, Skipped, StageOutcome
from modelyard.pipeline.subject import ReleaseSubject
from modelyard.runtime.scheduler import Needs, Ticket
from modelyard.runtime.supervisor import RESTART_SECONDS, every, supervise
from modelyard.schemas.status import StageStatus, Status
from modelyard.storage.tables.releases import ReleaseRow

logger = logging.getLogger(__name__)

WORK_FOLDER_PREFIX = "release-"
_FLUSH_SECONDS = 0.25
_POLICY_HINT = "The limit comes from the model's policy, which only an admin can change."


class ReleaseRunner:
    """One run of one release. It ends when the release has no stage left, or is superseded."""

    def __init__(self, services: Services, release_id: int, run: int) -> None:
        self._services = services
        holds_lease = services.leadership.holds_lease
        self._recorder = recorder = ReleaseRecorder(services.database, holds_lease, release_id, run)
        self._deployment = Deployment(recorder, services.replica_manager, services.router)
        work = services.store.work_folder(f"{WORK_FOLDER_PREFIX}{release_id}")
        self._jobs = JobRunner(
            services.environment, services.target, services.store, work, recorder.log
        )

    async def run(self) -> None:
        recorder = self._recorder
        flush = {"write a release's progress": every(_FLUSH_SECONDS, recorder.flush)}
        flusher = asyncio.create_task(supervise(flush))
        try:
            with suppress(Superseded), self._services.scheduler.ticket(self._on_wait) as ticket:
                while next_stage := await recorder.write(lambda _, row: row.next_stage):
                    recorder.stage = next_stage.name
                    await self._run_stage(stage_named(next_stage.name), ticket)
        except Exception:
            await asyncio.sleep(RESTART_SECONDS)  # The reconciler starts it again at once.
            raise
        finally:
            flusher.cancel()
            await recorder.flush()

    async def _run_stage(self, stage: StageDefinition, ticket: Ticket) -> None:
        recorder, name = self._recorder, self._recorder.stage
        await self._acquire(ticket, stage.needs(recorder.release, self._jobs.environment))
        started = time.monotonic()
        await recorder.apply(transitions.mark_stage, name, StageStatus.RUNNING)
        recorder.log("Started.")
        await recorder.flush()

        outcome = await self._outcome_of(stage, ticket)

        summary = outcome.reason if isinstance(outcome, Rewind | Skipped) else str(outcome)
        seconds = round(time.monotonic() - started, 2)
        logger.info("%s: %s took %.1f s. %s", recorder.release.ref, name, seconds, summary)
        recorder.log(summary)
        await recorder.flush()  # First, so that whoever sees the stage end has its whole log.
        if isinstance(outcome, ModelyardError):
            end = _skip_measurement if recorder.release.is_past_promotion else _fail
            await recorder.write(
                partial(end, name=name, check=stage.check, error=outcome, seconds=seconds)
            )
        elif isinstance(outcome, Rewind):
            await recorder.apply(transitions.rewind, outcome.stage)
        else:
            status = StageStatus.SKIPPED if isinstance(outcome, Skipped) else StageStatus.DONE
            await recorder.apply(transitions.mark_stage, name, status, summary, seconds)

    async def _outcome_of(
        self, stage: StageDefinition, ticket: Ticket
    ) -> StageOutcome | ModelyardError:
        services, name = self._services, self._recorder.stage
        subject = ReleaseSubject(
            self._deployment,
            self._jobs,
            services.result_cache,
            services.traffic,
            services.judge,
            partial(self._exclusive, ticket),
        )
        try:
            if await self._has_lost_its_artifact():
                return Rewind("package", "The artifact is missing or damaged, so it is rebuilt.")
            return await stage.run(subject)
        except Superseded:
            raise
        except Exception as error:
            if known := as_known_error(error):
                return known
            logger.exception("The %s stage of %s crashed.", name, self._recorder.release.ref)
            message = f"The {name} stage crashed: {type(error).__name__}: {error}"
            return ModelyardError(Code.INTERNAL, message, "The server's log has the traceback.")

    async def _has_lost_its_artifact(self) -> bool:
        """Return whether the artifact was damaged, or removed by `gc`, and must be rebuilt."""
        release = self._recorder.release
        is_built = any(stage.name == "store" and stage.status.finished for stage in release.stages)
        if not is_built or release.is_past_promotion:
            return False
        if not release.manifest:
            return True
        return not await asyncio.to_thread(self._services.store.is_usable, release.manifest.digest)

    async def _acquire(self, ticket: Ticket, needs: Needs) -> None:
        release = self._recorder.release
        # A swap holds live requests, so it goes first. What follows promotion goes last.
        priority = not release.swapping, release.cleared, release.id
        needs = replace(needs, keys=needs.keys | {_shared_work_key(release)})
        activity = f"the {self._recorder.stage} stage of {release.ref}"
        await self._services.scheduler.acquire(ticket, needs, activity, priority)

    @asynccontextmanager
    async def _exclusive(self, ticket: Ticket) -> AsyncIterator[None]:
        """Reserve the machine for a timed measurement, until the next stage states its needs."""
        await self._acquire(ticket, Needs("exclusive"))
        yield

    def _on_wait(self, reason: str) -> None:
        self._recorder.progress(0, reason)
        self._recorder.log(reason)


def _shared_work_key(release: ReleaseRow) -> str:
    """Return a key that is equal for releases that would repeat each other's work."""
    if release.launch and (release.cleared or not release.candidates):
        return release.launch.replica_set
    quant = planning.current_candidate(release.candidates).quant
    return planning.recipe_key(release.inputs, quant)


def _skip_measurement(
    session: Session,
    row: ReleaseRow,
    name: str,
    check: str | None,
    error: ModelyardError,
    seconds: float,
) -> None:
    """Record the failure of a check that has no limit. The release goes on serving."""
    title = registry.named(check).title if check else name
    warning = f"The {title} check has no limit, so its failure changed nothing. {error}"
    transitions.mark_stage(row, name, StageStatus.SKIPPED, warning, seconds)
    evidence = error_evidence(error).model_copy(update={"warnings": [warning]})
    transitions.record_evidence(row, check or name, evidence)


def _fail(
    session: Session,
    row: ReleaseRow,
    name: str,
    check: str | None,
    error: ModelyardError,
    seconds: float,
) -> None:
    transitions.mark_stage(row, name, StageStatus.FAILED, error.message, seconds)
    if check and not error.is_a(Code.CHECK_FAILED):
        transitions.record_evidence(row, check, error_evidence(error))
    elif check and _is_limited_by_policy(session, row, check):
        failed = registry.find(check, row.inputs.task) or registry.named(check)
        remedy = error.hint.removesuffix(failed.loosening_hint).rstrip()
        error = ModelyardError(error.code, error.message, f"{remedy} {_POLICY_HINT}".strip())
    transitions.record_error(row, error)
    reason = f"{name}: {error.message}"
    promotion.withdraw(session, row, Status.FAILED, reason, transitions.PIPELINE)


def _is_limited_by_policy(session: Session, row: ReleaseRow, name: str) -> bool:
    """Return whether the policy requires the check, or set a limit that it was judged by."""
    check = registry.named(name)
    if not (limit := check.limit_in(records.policy_of(session, row.model).checks)):
        return False
    applied = next((each.evidence.limits for each in row.evidence if each.name == name), {})
    in_force = {"enabled": True, **applied}.items()
    return any(item in in_force for item in limit.model_dump(exclude_defaults=True).items())
