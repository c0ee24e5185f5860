"""Runs one case, writing its result after each check so that a hang loses none."""

import asyncio
import os
import signal
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.checks import registry
from modelyard.checks.baseline.base import BaselineCheck
from modelyard.checks.runner import CheckOutcome, require_used_keys, run_check
from modelyard.checks.subject import Subject
from modelyard.core.errors import WRONG_INPUT, Code, ModelyardError
from modelyard.core.files import write_atomically
from modelyard.core.interpreter import collect_garbage_rarely
from modelyard.core.processes import STACKS, enable_stack_dumps
from modelyard.core.settings import load_settings
from modelyard.regression import kept_baselines
from modelyard.regression.plans import KEY_VARIABLE, Plan
from modelyard.regression.scheduler_link import SchedulerLink
from modelyard.regression.subject import StandaloneSubject, with_api_key
from modelyard.regression.supervision import PAUSED, STEP
from modelyard.schemas.evidence import Verdict
from modelyard.schemas.regression import CaseResult, CheckResult, FailingPrompt
from modelyard.storage.artifacts import ArtifactStore
from modelyard.storage.stores import store_of

# The supervising process decides whether the case has hung, so the usual timeouts are off.
_NO_TIMEOUTS = dict.fromkeys(
    ("job_silence_seconds", "replica_start_seconds", "replica_stall_seconds"), 1e9
)


class _ProgressPrinter:
    """Prints each step that differs from the last, which the supervisor takes as a heartbeat."""

    def __init__(self) -> None:
        self.check, self._last = "preparing", ""

    def __call__(self, share: float, detail: str) -> None:
        if (step := f"{self.check}, {detail or 'working'} ({share:.1%})") != self._last:
            self._last = step
            print(STEP + step)


async def run(plan: Plan, file: Path) -> None:
    result, progress = CaseResult(name=plan.case.name), _ProgressPrinter()
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, _dump_task_stacks)
    collect_garbage_rarely()
    enable_stack_dumps()
    link = SchedulerLink(lambda reason: print(PAUSED + reason))
    try:
        progress(0, "")
        await link.connect()
        async with _open_subject(plan, file.parent, progress) as (subject, result.facts):
            subject.exclusive = link.exclusive
            for progress.check in plan.case.checks:
                write_atomically(file, result.model_dump_json())
                progress(0, "")
                _add(result, await _run_check(progress.check, subject, plan))
    except Exception as error:
        traceback.print_exc()
        if result.outcome != "regressed":
            is_wrong_input = getattr(error, "exit_status", None) == WRONG_INPUT
            result.outcome = "invalid" if is_wrong_input else "machine"
            is_ours = isinstance(error, ModelyardError)
            cause = str(error) if is_ours else f"{type(error).__name__}: {error!s:.300}"
            cause = cause.replace(" `modelyard logs` has", " Its log has")
            result.cause = f"{progress.check}: {cause}"
    write_atomically(file, result.model_dump_json())


@asynccontextmanager
async def _open_subject(
    plan: Plan, scratch: Path, progress: _ProgressPrinter
) -> AsyncIterator[tuple[Subject, dict[str, str]]]:
    """Yield the case's subject, and the facts that the report gives about it."""
    if not plan.spec:
        from modelyard.regression.case.graphs import GraphSubject  # It loads ONNX Runtime.

        graph = GraphSubject(Path(plan.case.onnx or ""), Path(plan.case.inputs or ""), progress)
        yield graph, graph.facts
        return
    settings = load_settings().model_copy(update=_NO_TIMEOUTS | {"drain_seconds": 0})
    built = (plan.inputs, plan.launch) if plan.inputs and plan.launch else None
    store = store_of(settings) if built else ArtifactStore(scratch / "store")
    settings = with_api_key(settings, plan.spec, None if built else os.environ.get(KEY_VARIABLE))
    async with StandaloneSubject.open(
        plan.spec, settings, store, scratch / "work", progress, print, built=built
    ) as subject:
        release = {"release": plan.release} if plan.release else {}
        is_through_server = release and not built
        folder = plan.baseline_folder if subject.process else None
        if folder:
            subject.open_baseline = partial(kept_baselines.open_beside, subject, folder)
        if subject.process and subject.process.runs_on_cpu:
            subject.yields_cpu = subject.replica_manager.engine(subject.launch).yields_cpu
        yield subject, release if is_through_server else release | subject.facts()
        is_timed = any(registry.named(name).is_timed for name in plan.case.checks)
        if folder and plan.is_accepting and is_timed:
            progress(0, "keeping the artifact")
            try:
                await asyncio.to_thread(kept_baselines.keep, subject, folder)
            except OSError as error:
                kept_baselines.prune(folder, is_accepted=False)
                print(f"Warning: The artifact is not kept for paired timings: {error.strerror}.")


async def _run_check(name: str, subject: Subject, plan: Plan) -> CheckResult:
    baseline = plan.baseline.checks.get(name) if plan.baseline else None
    require_used_keys(name, subject, plan.case)
    if name in (plan.case.model_extra or ()) and plan.spec:  # A release would be refused first.
        check = registry.named(name)
        config = check.config_in(plan.case)
        await check.validate_references(config, subject.inputs, subject.catalog, subject.settings)
    outcome = await run_check(name, subject, plan.case, baseline, is_accepting=plan.is_accepting)
    evidence = outcome.evidence
    if evidence.verdict is Verdict.SKIPPED and evidence.hint:  # The case could have supplied it.
        raise ModelyardError(Code.INVALID_SPEC, evidence.summary, evidence.hint)
    return _as_check_result(outcome)


def _as_check_result(outcome: CheckOutcome) -> CheckResult:
    check, evidence, measurement, _ = outcome
    value, unit = (None, "") if measurement is None else check.headline(evidence)
    result = CheckResult(
        name=check.name,
        verdict=evidence.verdict,
        summary=evidence.summary,
        value=value,
        unit=unit,
        limit=check.headline_limit(evidence),
        warnings=evidence.warnings,
    )
    if (
        evidence.verdict is Verdict.FAILED
        and evidence.metrics
        and (shown := check.samples(evidence))
    ):
        result.failing_prompts = [
            FailingPrompt(prompt=each.prompt, reply=each.reply, note=each.note)
            for each in shown.replies
        ]
    if isinstance(check, BaselineCheck) and measurement is not None:
        result.measurement = check.as_baseline(measurement)
        result.baseline = evidence.metrics.get("baseline")
        result.asks_for_baseline = evidence.details["asks_for_baseline"]
        result.differences = evidence.details.get("differences", [])
        result.method = evidence.details.get("method")
    return result


def _add(result: CaseResult, check: CheckResult) -> None:
    result.checks.append(check)
    summary = f"{check.name}: {check.summary}"
    print(summary, *check.differences, *(f"Warning: {each}" for each in check.warnings), sep="\n")
    if check.verdict is Verdict.FAILED and result.outcome != "regressed":
        result.outcome, result.cause = "regressed", summary
    elif check.verdict is Verdict.ERROR and result.outcome == "passed":
        result.outcome, result.cause = "machine", summary


def _dump_task_stacks() -> None:
    """Write what each task is awaiting, since a thread's stack shows only the event loop."""
    lines = []
    for task in asyncio.all_tasks():
        lines.append("Task (most recent call last):")
        step: Any = task.get_coro()
        while frame := getattr(step, "cr_frame", None):
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
            step = step.cr_await
    with Path(os.environ[STACKS], str(os.getpid())).open("a", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")


if __name__ == "__main__":
    asyncio.run(run(Plan.model_validate_json(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2])))
