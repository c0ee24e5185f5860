"""A release's or an eval's report as Markdown and JUnit XML, for a pull request."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from modelyard.checks.report import EvidenceReport, ReleaseReport
from modelyard.core.files import writing
from modelyard.core.markup import escape_markdown, junit_document, markdown_table
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.release import Release

_SAMPLES_SHOWN, _TABLE_ROWS = 5, 30
_JUNIT_TAGS = {Verdict.FAILED: "failure", Verdict.ERROR: "error", Verdict.PASSED: "system-out"}


class Outcome(NamedTuple):
    """What happened to one release, or in one eval."""

    name: str
    status: str
    checks: Mapping[str, Evidence]
    report: EvidenceReport
    problem: str = ""  # Why the command fails, if it does.


def outcome_of(release: Release, problem: str) -> Outcome:
    status = "passed its checks" if release.passed_check_only else release.status
    name = f"{release.id}, live" if release.live else release.id
    return Outcome(name, status, release.checks, ReleaseReport(release), problem)


@contextmanager
def writing_reports(markdown: Path | None, junit: Path | None) -> Iterator[list[Outcome]]:
    """Yield a list to add outcomes to. The files are opened first, so a bad path fails early."""
    outcomes: list[Outcome] = []
    with ExitStack() as files:
        pairs = (markdown, _markdown), (junit, _junit)
        opened = [(files.enter_context(writing(path)), render) for path, render in pairs if path]
        yield outcomes
        for file, render in opened:
            file.write(render(outcomes))


def _markdown(outcomes: Sequence[Outcome]) -> str:
    lines = []
    for name, status, _, report, problem in outcomes:
        lines += [f"### {escape_markdown(name)}: {status}", ""]
        lines += [escape_markdown(problem), ""] if problem else []
        rows = ((row.name, row.measured, row.limit, row.verdict) for row in report.rows())
        lines += markdown_table(("", "Measured", "Limit", "Verdict"), rows)
        for table in report.tables():
            lines += markdown_table(table.header, table.rows[:_TABLE_ROWS])
        for samples in report.samples(only_failed=True):
            replies, (name, other) = samples.replies[:_SAMPLES_SHOWN], samples.columns
            cells = ((each.prompt, each.note, each.reply, each.other or "") for each in replies)
            lines += [
                f"{samples.title}:",
                "",
                *markdown_table(("Prompt", "", name or "Reply", other), cells),
            ]
        lines += [f"- {escape_markdown(line)}" for line in (*report.warnings(), *report.notes())]
        lines.append("")
    return "\n".join(lines)


def _junit(outcomes: Sequence[Outcome]) -> str:
    """Make each check a test. One that had no limit is a skip, since it could not fail."""
    root = Element("testsuites", name="modelyard")
    for name, _, checks, _, problem in outcomes:
        suite = SubElement(root, "testsuite", name=name)
        for check, evidence in checks.items():
            test = SubElement(suite, "testcase", classname=name, name=check)
            result = SubElement(test, _JUNIT_TAGS.get(evidence.verdict, "skipped"))
            result.text = " ".join([evidence.summary, evidence.hint, *evidence.warnings]).strip()
            if evidence.verdict is not Verdict.PASSED:
                result.set("message", evidence.summary)
        if problem and all(
            e.verdict not in (Verdict.FAILED, Verdict.ERROR) for e in checks.values()
        ):
            test = SubElement(suite, "testcase", classname=name, name="release")
            SubElement(test, "error", message=problem)
    return junit_document(root)
