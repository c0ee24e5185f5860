"""Runs a suite: the doctor, the setup commands, each case in turn, and the cleanup commands."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from modelyard.checks import registry
from modelyard.core.errors import WRONG_INPUT, ModelyardError
from modelyard.core.settings import Settings
from modelyard.core.text import pluralize
from modelyard.doctor import diagnose, resources
from modelyard.regression import baselines, kept_baselines
from modelyard.regression.commands import Commands
from modelyard.regression.logs import folded_warnings, tail
from modelyard.regression.plans import Plan, plan_for, require_files
from modelyard.regression.supervision import run_case
from modelyard.schemas.doctor import Finding
from modelyard.schemas.regression import (
    OUTCOME_PHRASES,
    Baseline,
    CaseResult,
    Run,
    most_severe_first,
)
from modelyard.schemas.suites import Case, Suite

RETRY_SECONDS = 3.0
_MAX_LOGGED_RUNS = 50  # The home keeps the logs of this many runs.


@dataclass
class SuiteRunner:
    settings: Settings
    file: Path
    suite: Suite
    plan_for_release: Callable[[Case], tuple[Plan, str | None]]  # It also gives the API key.
    last_good: Mapping[str, dict[str, str]]  # Each case's facts when it last passed.
    say: Callable[[str], None]
    is_accepting: bool = False
    is_strict: bool = False  # Whether a missing baseline makes the suite invalid.

    def run(self, logs: Path | None = None) -> Run:
        self._baselines, self._hardware = baselines.read(self.file), baselines.kind_of_hardware()
        with self._suite_lock():
            started, at = time.monotonic(), datetime.now(UTC)
            self._started_at = at
            findings = diagnose.diagnose_machine(self.settings)
            findings += diagnose.diagnose_home(self.settings, thorough=False)
            problems = [finding for finding in findings if self._is_affected_by(finding)]
            if shortage := next(filter(_is_shortage, problems), None):
                cause = f"There is too little {shortage.name}: {shortage.summary} {shortage.remedy}"
                results = [CaseResult(name="doctor", outcome="machine", cause=cause)]
            else:
                results = self._run_with_commands(logs or self._new_log_folder(at))
            accepted = self._accept_passed(results) if self.is_accepting else []
        for result in results:
            with suppress(OSError):  # A clean-up command may have removed the log.
                result.log_tail = tail(Path(result.log)) if result.log else ""
            for check in result.checks:
                check.measurement = None
        worst = most_severe_first(results)[0]
        headline = f"{worst.name}: {OUTCOME_PHRASES[worst.outcome]}. {worst.cause}"
        if worst.outcome == "passed":
            headline = f"{pluralize(len(results), 'case')} passed"
            missing = sum(check.lacks_baseline for each in results for check in each.checks)
            headline += f", with no baseline for {pluralize(missing, 'check')}." if missing else "."
        return Run(
            suite=self.suite.name or "",
            outcome=worst.outcome,
            headline=headline,
            hardware=self._hardware,
            started_at=at,
            seconds=round(time.monotonic() - started, 1),
            findings=problems,
            cases=results,
            accepted=accepted,
        )

    def _is_affected_by(self, finding: Finding) -> bool:
        is_timed = any(registry.named(name).is_timed for c in self.suite.case for name in c.checks)
        return finding.level != "ok" and (is_timed or finding.name != "cores")

    def _run_with_commands(self, logs: Path) -> list[CaseResult]:
        logs.mkdir(parents=True, exist_ok=True)
        commands = Commands(
            self.settings.home, self.file.absolute().parent, logs, self.suite.limit_seconds
        )
        try:
            if failure := commands.run("set-up", self.suite.setup, keep_going=False):
                results = [failure]
            else:
                results = [
                    self._run_with_retries(case, logs / f"{case.name}.log")
                    for case in self.suite.case
                ]
        finally:
            try:
                failure = commands.run("clean-up", self.suite.cleanup, keep_going=True)
            finally:
                commands.end()
        return [*results, failure] if failure else results

    def _run_with_retries(self, case: Case, log: Path) -> CaseResult:
        started, tries = time.monotonic(), 1
        log.write_bytes(b"")
        self.say(f"Running {case.name}.")
        while (
            result := self._run_once(case, log)
        ).outcome == "machine" and tries <= self.suite.retries:
            self.say(f"{result.cause} Trying again.")
            time.sleep(RETRY_SECONDS * tries)
            tries += 1
        disk = resources.disk("disk", log.parent)
        if result.outcome == "machine" and disk.level == "problem":
            result.cause = f"The disk is full: {disk.summary} {result.cause}"
        baseline = self._baselines.for_case(case.name, self._hardware)
        missing = [check.name for check in result.checks if check.lacks_baseline]
        if self.is_strict and missing and result.outcome == "passed":
            result.outcome = "invalid"
            result.cause = f"There is no baseline for all of its {' and '.join(missing)}."
        result.facts = baselines.facts() | result.facts
        result.changes = baselines.changes(
            self.last_good.get(case.name) or (baseline.facts if baseline else {}), result.facts
        )
        result.warnings = folded_warnings(log)
        result.tries = tries
        result.seconds = round(time.monotonic() - started, 1)
        result.log = str(log)
        return result

    def _run_once(self, case: Case, log: Path) -> CaseResult:
        try:
            require_files(case)
            if case.release:
                plan, key = self.plan_for_release(case)
            else:
                plan = plan_for(case, self.file.absolute().parent)
                key = os.environ.get(case.key_variable or "")
            plan.is_accepting = self.is_accepting
            plan.baseline = (
                None if self.is_accepting else self._baselines.for_case(case.name, self._hardware)
            )
            if plan.baseline or self.is_accepting:
                at = plan.baseline.accepted_at if plan.baseline else self._started_at
                plan.baseline_folder = self._baseline_folder(case.name, at)
            limits = (
                case.silence_seconds or self.suite.silence_seconds,
                case.limit_seconds or self.suite.limit_seconds,
            )
            return run_case(self.settings, plan, key, log, *limits)
        except ModelyardError as error:
            return CaseResult(
                name=case.name,
                outcome="invalid" if error.exit_status == WRONG_INPUT else "machine",
                cause=str(error),
            )
        except OSError as error:
            return CaseResult(name=case.name, outcome="machine", cause=f"{error}.")

    def _accept_passed(self, results: list[CaseResult]) -> list[str]:
        """Make each result that passed its case's baseline, and return those cases' names."""
        at, passed = self._started_at, [each for each in results if each.outcome == "passed"]
        for result in passed:
            checks = {check.name: check.measurement for check in result.checks if check.measurement}
            self._baselines.hardware.setdefault(self._hardware, {})[result.name] = Baseline(
                accepted_at=at, facts=result.facts, checks=checks
            )
        if accepted := [result.name for result in passed]:
            baselines.write(self.file, self._baselines)
        for case in self.suite.case:
            folder = self._baseline_folder(case.name, at)
            kept_baselines.prune(folder, is_accepted=case.name in accepted)
        return accepted

    def _baseline_folder(self, case: str, accepted_at: datetime) -> Path:
        home, suite = self.settings.home, self.suite.name or ""
        return kept_baselines.folder_for(home, suite, case, accepted_at)

    @contextmanager
    def _suite_lock(self) -> Iterator[None]:
        """Hold the home's suite lock, because concurrent suites would skew each other's timings."""
        self.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(self.settings.home / "regression.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            self.say("Waiting for another suite to end.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _new_log_folder(self, at: datetime) -> Path:
        folder = self.settings.home / "regression" / (self.suite.name or "")
        for old in sorted(folder.glob("*"))[: 1 - _MAX_LOGGED_RUNS]:
            shutil.rmtree(old, ignore_errors=True)
        return folder / f"{at:%Y%m%d-%H%M%S}"


def _is_shortage(finding: Finding) -> bool:
    return finding.level == "problem" and finding.name.endswith(("disk", "memory"))
