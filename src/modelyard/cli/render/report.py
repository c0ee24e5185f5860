"""A release's report in the terminal."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from modelyard.checks.presentation import Samples
from modelyard.checks.report import EvidenceReport, ReleaseReport
from modelyard.cli.output import out, plain, print_rows, say, styled
from modelyard.core.text import format_bytes
from modelyard.schemas.engine_benchmark import Race
from modelyard.schemas.release import Release

_SAMPLES_SHOWN = 3


def print_report(release: Release, *, with_details: bool = False) -> None:
    report = ReleaseReport(release)
    live = Text.assemble(", ", styled("live")) if release.live else ""
    share = f" for {release.share}% of traffic" if 0 < release.share < 100 else ""
    status = "passed" if release.passed_check_only else release.status
    verb = " " if status in ("failed", "passed") else " is "
    out.print(Text.assemble((release.id, "bold"), verb, styled(status), live, share))
    commit = f" at {release.commit[:12]}" if release.commit else ""
    base = f", an adapter of {release.base}" if release.base else ""
    say(f"From {report.origin}{commit}{base}, by {release.created_by}.")
    if note := release.spec.get("note"):
        say(f"Note: {note}")
    if tags := release.spec.get("tags"):
        say(f"Tags: {', '.join(f'{key}={value}' for key, value in tags.items())}")
    for key, (value,) in release.spec.get("sweep", {}).items():
        say(f"Swept: {key} = {value!r:.80}")
    print_measurements(report)
    if release.race:
        _print_benchmark(release.race)
    if len(release.candidates) > 1:
        _print_candidates(release)
    print_caveats(report)
    if with_details:
        print_details(report)
    else:
        _print_samples(report.samples(only_failed=True))


def print_record(release: Release) -> None:
    """Print the report, then the checks' details, the stages and the history."""
    print_report(release, with_details=True)
    say()
    status_of = ReleaseReport(release).status_of
    print_rows(
        (s.name, styled(status_of(s)), "" if s.seconds is None else f"{s.seconds:.1f} s", s.detail)
        for s in release.stages
    )
    say()
    print_rows(
        (f"{event.at.astimezone():%Y-%m-%d %H:%M:%S}", styled(event.status), event.by, event.reason)
        for event in release.history
    )
    if release.error:
        say(f"\n{release.error.message} {release.error.hint}")


def print_measurements(report: EvidenceReport) -> None:
    if rows := [(r.name, r.measured, r.limit, styled(r.verdict)) for r in report.rows()]:
        say()
        print_rows(rows, ("", "measured", "limit", "verdict"))


def print_details(report: EvidenceReport) -> None:
    for table in report.tables():
        say()
        print_rows(table.rows, table.header)
    _print_samples(report.samples())


def print_side_by_side(names: Sequence[str | None], replies: Sequence[str]) -> None:
    table = Table(box=None, expand=True, header_style="dim")
    for name in names:
        table.add_column(name or "", ratio=1, overflow="fold")
    table.add_row(*(Text(plain(" ".join(reply.split())) or "(empty)") for reply in replies))
    out.print(table, soft_wrap=False)


def _print_samples(all_samples: list[Samples]) -> None:
    for samples in (each for each in all_samples if each.replies):
        say(f"\n{samples.title}:")
        for prompt, reply, note, other in samples.replies[:_SAMPLES_SHOWN]:
            say(f"\n{note}, after: {' '.join(prompt.split()):.200}")
            if other is None:
                say(f"  {' '.join(reply.split())}")
            else:
                print_side_by_side(samples.columns, (reply, other))


def print_caveats(report: EvidenceReport) -> None:
    notes, warnings = report.notes(), report.warnings()
    if notes or warnings:
        say()
    for line in notes:
        say(line)
    for warning in warnings:
        out.print(Text.assemble(styled("warning"), f": {plain(warning)}"))


def _print_benchmark(benchmark: Race) -> None:
    workload = benchmark.workload
    work = f"{workload.input_tokens:,} tokens in, {workload.output_tokens} out"
    if workload.replies > 1:
        work += f" for {workload.replies} replies"
    rows = (
        (
            candidate.name,
            f"{candidate.seconds:.3g} s" if candidate.seconds else "",
            styled("chosen" if candidate is benchmark.winner else candidate.outcome_label),
            candidate.reason,
        )
        for candidate in benchmark.entrants
    )
    say()
    print_rows(rows, ("engine benchmark", work, "", ""))


def _print_candidates(release: Release) -> None:
    rows = (
        (
            c.quant,
            ("" if c.outcome in ("passed", "failed") else "about ") + format_bytes(c.bytes),
            "" if c.kl is None else f"{c.kl:.2g}",
            styled(c.outcome),
            c.reason if c.kl is None else "",
        )
        for c in release.candidates
    )
    say()
    print_rows(rows, ("quantization", "size", "KL", "outcome", ""))
