"""The tune stage: benchmark the engines and their tunings, and choose the fastest to verify."""

import math

from modelyard.checks.engine_benchmark import best_time, workload_of
from modelyard.core.digest import digest_of
from modelyard.core.errors import ModelyardError
from modelyard.core.text import format_bytes
from modelyard.engines.registry import ENGINES, Selection, engines_for
from modelyard.pipeline import transitions
from modelyard.pipeline.deployment import Deployment
from modelyard.pipeline.stages.outcomes import Skipped, StageOutcome
from modelyard.pipeline.subject import ReleaseSubject
from modelyard.schemas.engine_benchmark import Entrant, Race, Workload
from modelyard.schemas.launch import AUTO_ENGINE, Launch
from modelyard.schemas.spec import without_swept_keys
from modelyard.serving.engine_endpoint import EngineEndpoint

_CACHE_NAME = "Race"
# A candidate is stopped once it has clearly lost: at the best time so far, plus these margins.
_MARGIN_SHARE, _MARGIN_SECONDS = 0.2, 0.5


async def tune(subject: ReleaseSubject) -> StageOutcome:
    recorder, deployment, spec = subject.recorder, subject.deployment, subject.spec
    environment, fallback = subject.jobs.environment, engines_for(subject.inputs.format)[-1]
    if spec.swap and spec.engine == AUTO_ENGINE and not environment.knows_free_capacity:
        selection = await deployment.select_launches(fallback)
        selection = selection._replace(reason="A benchmark would lengthen the swap's gap.")
    else:
        selection = await deployment.select_launches(spec.engine)
    launches, excluded = await _candidates(subject, selection, fallback)
    if len(launches) == 1:
        await recorder.apply(transitions.choose_launch, launches[0], None)
        return Skipped(selection.reason or " ".join(each.reason for each in excluded))

    workload = workload_of(without_swept_keys(spec), launches[0].context)
    versions = [(ENGINES[e.engine](subject.settings).version(), e.tuning) for e in launches]
    key = digest_of(launches[0].artifact, workload, versions, environment.hardware)
    if cached := await subject.cache.get(_CACHE_NAME, key, Race):
        return Skipped(f"Cached. {_summary(await choose_winner(deployment, cached))}")
    subject.progress(0, "starting the engines")
    async with subject.exclusive(), deployment.side_by_side(launches) as are_running:
        count_live = subject.traffic.counter()
        timed = [*await _time_each(subject, launches, workload), *excluded]
        benchmark = Race(workload=workload, entrants=timed, live_requests=count_live())
        if all(each.outcome != "failed" for each in timed):  # A failure may be temporary.
            await subject.cache.put(_CACHE_NAME, key, benchmark)
        winner = await choose_winner(deployment, benchmark)
        if are_running:
            await deployment.start()  # This claims the winner's replica, so it is not restarted.
    return _summary(winner)


def _summary(winner: Entrant) -> str:
    return f"{winner.name} is the fastest, at {winner.seconds:.3g} s."


async def choose_winner(deployment: Deployment, benchmark: Race) -> Entrant:
    """Give the release the launch of the benchmark's fastest remaining candidate."""
    winner = benchmark.winner
    assert winner
    (untuned,) = (await deployment.select_launches(winner.engine)).untuned
    launch = untuned.model_copy(update={"tuning": winner.tuning})
    await deployment.recorder.apply(transitions.choose_launch, launch, benchmark)
    return winner


async def _candidates(
    subject: ReleaseSubject, selection: Selection, fallback: str
) -> tuple[list[Launch], list[Entrant]]:
    """Return the launches to benchmark, and why the other engines are left out."""
    if selection.reason:
        return selection.untuned, []
    # A tuning trades precision for speed, so it is only tried if the result will be verified.
    will_be_verified = subject.checks.fidelity.enabled and subject.inputs.original
    candidates, excluded = list[Launch](), dict(selection.excluded)
    last_resort = fallback if fallback in selection.launches else next(iter(selection.launches))
    for engine, launches in selection.launches.items():
        if engine != last_resort and (why := await _why_too_large(subject.deployment, launches)):
            excluded[engine] = why
        else:
            candidates += launches if will_be_verified else launches[:1]
    return candidates, [Entrant(engine=e, outcome="skipped", reason=r) for e, r in excluded.items()]


async def _why_too_large(deployment: Deployment, launches: list[Launch]) -> str:
    """Return why an engine needs too much memory, or "". The next release must fit beside it."""
    needed = launches[0].memory_bytes
    if needed > deployment.replica_manager.environment.capacity.memory / 2:
        return f"It would need {format_bytes(needed)}, which is over half of the memory."
    if not await deployment.fits(launches):
        return f"It would need {format_bytes(needed)}, which the other releases do not leave."
    return ""


async def _time_each(
    subject: ReleaseSubject, launches: list[Launch], workload: Workload
) -> list[Entrant]:
    """Time each launch in turn, and return the results with the fastest first."""
    results: list[Entrant] = []
    for index, launch in enumerate(launches):
        candidate = Entrant(engine=launch.engine, tuning=launch.tuning)
        subject.progress(index / len(launches), f"timing {candidate.name}")
        await subject.recorder.apply(transitions.choose_launch, launch, None)
        best = min((each.seconds for each in results if each.seconds), default=None)
        limit = best and best * (1 + _MARGIN_SHARE) + _MARGIN_SECONDS
        try:
            endpoint = await subject.deployment.start()
            assert isinstance(endpoint, EngineEndpoint)
            seconds = await best_time(endpoint, workload, limit)
            result: dict[str, object] = {"seconds": seconds}
            if not seconds:
                result = {"outcome": "outrun", "reason": f"It was stopped after {limit:.3g} s."}
        except ModelyardError as error:
            if launch is launches[-1] and not best:
                raise
            result = {"outcome": "failed", "reason": error.message}
        results.append(candidate.model_copy(update=result))
    return sorted(results, key=lambda each: each.seconds or math.inf)
