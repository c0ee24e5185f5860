"""The result of a regression suite's run."""

from pathlib import Path

from rich.text import Text

from modelyard.cli.output import out, plain, print_rows, say, styled
from modelyard.regression import reports
from modelyard.schemas.evidence import Verdict
from modelyard.schemas.regression import CaseResult, Run, most_severe_first

_MAX_ROWS = 16
_MAX_DIFFERENCES = 3


def print_run(run: Run) -> None:
    """Print the run on one screen. Failures come first, so passes are omitted first."""
    out.print(Text.assemble(styled(run.outcome), "  ", Text(plain(run.headline), "bold"), "\n"))
    cases = most_severe_first(run.cases)
    all_fit = sum(len(case.checks) for case in cases) <= _MAX_ROWS
    rows = [row for case in cases for row in _case_rows(case, every_check=all_fit)][:_MAX_ROWS]
    print_rows(rows)
    printed = {row[0] for row in rows}
    if omitted := [case.outcome for case in cases if case.name not in printed]:
        say(f"And {len(omitted)} more, of which {omitted.count('passed')} passed.")
    say()
    for note in reports.notes(run):
        say(note)
    if log := cases[0].log:
        say(f"Logs: {Path(log).parent}" if run.outcome == "passed" else f"Log: {log}")


def _case_rows(case: CaseResult, *, every_check: bool) -> list[tuple[str, Text, str]]:
    checks = [
        c for c in case.checks if every_check or c.verdict in (Verdict.FAILED, Verdict.SKIPPED)
    ]
    lines = [case.cause] if case.cause else []
    lines += [f"{check.name}: {check.summary}" for check in checks]
    differences = [line for check in checks for line in reports.further_differences(check)]
    lines = [f"{line:.320}" for line in dict.fromkeys(lines + differences[:_MAX_DIFFERENCES])]
    first, *rest = lines or [", ".join(check.name for check in case.checks)]
    attempt = f" (attempt {case.tries})" if case.tries > 1 else ""
    return [
        (case.name, styled(case.outcome), first + attempt),
        *(("", Text(), line) for line in rest),
    ]
