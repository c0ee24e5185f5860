"""The pages for regression suites, their trends and their runs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy.orm import Session

from modelyard.checks.presentation import Line
from modelyard.core.errors import Code, ModelyardError
from modelyard.regression import history, reports, schedules
from modelyard.schemas.evidence import Verdict
from modelyard.schemas.regression import CheckResult, Run, most_severe_first
from modelyard.server.parameters import Admin, Number, Server
from modelyard.server.web import charts
from modelyard.server.web.rendering import page, redirect

router = APIRouter(prefix="/ui/suites")

_PAGE_SIZE = 60
_SHARES = {"golden": "The share of unchanged outputs", "accuracy": "The share of right answers"}
_HELPERS = {
    "most_severe_first": most_severe_first,
    "notes_of": reports.notes,
    "further_differences": reports.further_differences,
}


@router.get("")
async def list_suites(request: Request, services: Server) -> Response:
    def read(session: Session) -> dict[str, Any]:
        runs = {run.suite: run for run in history.deciding_runs(session)}
        return {"runs": runs, **_schedules(session)}

    values = await services.database.read(read)
    return page(
        request.scope, "suites", names=sorted(values["runs"] | values["schedules"]), **values
    )


@router.get("/{name}")
async def show_suite(
    name: str, request: Request, services: Server, after: Number | None = None
) -> Response:
    def read(session: Session) -> dict[str, Any]:
        values, runs = _schedules(session), history.list_runs(session, name, after, _PAGE_SIZE + 1)
        has_run = bool(runs or history.list_runs(session, name, None, 1))
        if not (has_run or name in values["schedules"]):
            message = f"There is no suite named {name:.100}."
            raise ModelyardError(Code.NOT_FOUND, message, "Run one with `modelyard regress`.")
        return values | {
            "status": history.deciding_run(session, name) if has_run else None,
            "runs": runs[:_PAGE_SIZE],
            "more": len(runs) > _PAGE_SIZE,
            "trends": list(_trend_charts(runs[:_PAGE_SIZE][::-1])),
        }

    values = await services.database.read(read)
    return page(request.scope, "suite", name=name, is_older=bool(after), **values, **_HELPERS)


@router.post("/{name}/run")
async def run_suite(name: str, services: Server, _: Admin) -> Response:
    """Do nothing if it is already queued or running, so that a second click is harmless."""

    def queue(session: Session) -> None:
        if name not in schedules.states(session):
            schedules.run_now(session, name)

    await services.database.write(queue)
    return redirect(f"/ui/suites/{name}")


@router.get("/{name}/runs/{id}")
async def show_run(name: str, id: Number, request: Request, services: Server) -> Response:
    run = await services.database.read(lambda session: history.find(session, id))
    if run.suite != name:
        message = f"The suite {name:.100} has no run {id}."
        raise ModelyardError(Code.NOT_FOUND, message, "The suite's page lists its runs.")
    return page(request.scope, "run", run=run, **_HELPERS)


def _schedules(session: Session) -> dict[str, Any]:
    scheduled = {each.name: each for each in schedules.list_schedules(session)}
    return {"schedules": scheduled, "states": schedules.states(session)}


def _trend_charts(runs: list[Run]) -> Iterator[charts.Lines]:
    """Yield a chart for each check of each case, on each kind of hardware."""
    series: dict[tuple[str, str, str], list[tuple[Run, CheckResult]]] = defaultdict(list)
    for run in runs:
        for case in run.cases:
            for check in (check for check in case.checks if check.value is not None):
                series[case.name, check.name, run.hardware].append((run, check))
    for (case_name, check_name, hardware), points in sorted(series.items()):
        lines = [
            Line(label, values)
            for label, key in (("measured", "value"), ("baseline", "baseline"), ("limit", "limit"))
            if (values := [getattr(check, key) for _, check in points]).count(None) < len(values)
        ]
        marks = [
            charts.Mark(
                run.started_at,
                f"/ui/suites/{run.suite}/runs/{run.id}",
                check.verdict in (Verdict.FAILED, Verdict.ERROR),
            )
            for run, check in points
        ]
        measure = _SHARES.get(check_name) or f"In {points[-1][1].unit}"
        note = f"{measure}, on {hardware}. Each point links to its run."
        yield charts.trend(f"{case_name}: {check_name}", marks, lines, note)
