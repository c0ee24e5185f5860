"""A release's report: each figure beside its limit."""

from collections.abc import Iterator

from rich.text import Text

from modelyard.cli.output import out, plain, print_rows, say, styled
from modelyard.domain.evidence import Evidence
from modelyard.domain.race import Entrant, Race
from modelyard.domain.release import Release
from modelyard.domain.text import counted, size

Row = tuple[str, str, str, str | Text]


def print_report(release: Release) -> None:
    live = Text.assemble(", ", styled("live")) if release.live else ""
    out.print(Text.assemble((release.id, "bold"), " is ", styled(release.status), live))
    commit = f" at {release.commit[:12]}" if release.commit else ""
    say(f"From {release.source}{commit}, by {release.created_by}.")
    if note := release.spec.get("note"):
        say(f"Note: {note}")
    for key, (value,) in release.spec.get("sweep", {}).items():
        say(f"Swept: {key} = {value!r:.80}")
    if rows := list(_rows(release)):
        say()
        print_rows(rows, ("", "measured", "limit", "verdict"))
    if release.race:
        say()
        _print_race(release.race)
    if len(release.candidates) > 1:
        say()
        _print_candidates(release)
    unmeasured = [check for check in release.checks.values() if check.verdict == "skipped"]
    warnings = [*(release.artifact.warnings if release.artifact else [])]
    warnings += [warning for check in release.checks.values() for warning in check.warnings]
    if release.context_note:
        warnings.append(f"The context is {release.context_note}.")
    if unmeasured or warnings:
        say()
    for check in unmeasured:
        say(f"{check.summary} {check.hint}".strip())
    for warning in warnings:
        out.print(Text.assemble(styled("warning"), f": {plain(warning)}"))


def print_record(release: Release) -> None:
    """The report, and how the release came to be as it is."""
    print_report(release)
    say()
    print_rows(
        (s.name, styled(s.status), "" if s.seconds is None else f"{s.seconds:.1f} s", s.detail)
        for s in release.stages
    )
    say()
    print_rows(
        (f"{event.at.astimezone():%Y-%m-%d %H:%M:%S}", styled(event.status), event.by, event.reason)
        for event in release.history
    )
    if release.error:
        say(f"\n{release.error.message} {release.error.hint}")


def _rows(release: Release) -> Iterator[Row]:
    if artifact := release.artifact:
        bits = f"{artifact.bits_per_weight:g} bits a weight"
        yield "size", f"{size(artifact.bytes)} as {artifact.quant}, {bits}", "", ""
    if release.engine and release.slots:
        slots = f"{counted(release.slots, 'slot')}, context {release.context:,}"
        engine = Entrant(engine=release.engine, tuning=release.tuning).name
        yield "engine", f"{engine}, {slots}", "", ""
    if fidelity := release.checks.get("fidelity"):
        yield from _fidelity_rows(fidelity)
    if stress := release.checks.get("stress"):
        yield _stress_row(stress)


def _fidelity_rows(check: Evidence) -> Iterator[Row]:
    if not (m := check.metrics):
        yield "divergence", "not checked", "", styled(check.verdict)
        return
    limit = f"{check.limits['max_kl']:g}"
    kl = (
        f"KL {m['kl']:.2g} ({m['kl_low']:.2g} to {m['kl_high']:.2g}) over {m['tokens']:,.0f} tokens"
    )
    yield "divergence", kl, limit, styled(check.verdict)
    yield "", f"KL {m['long_kl']:.2g} after {m['long_prompt_tokens']:,.0f}-token prompts", limit, ""
    if "base_kl" in m:
        yield "", f"KL {m['base_kl']:.2g} from the bare base", "", ""


def _stress_row(check: Evidence) -> Row:
    limit = f"{check.limits['max_latency']:g} s" if "max_latency" in check.limits else "none"
    if "latency" not in (m := check.metrics):
        return "latency", "not measured", limit, styled(check.verdict)
    work = f"{m['input_tokens']:,.0f} tokens in, {m['output_tokens']:.0f} out"
    return (
        "latency",
        f"{m['latency']:.3g} s (p{m['percentile']:g}) for {work}",
        limit,
        styled(check.verdict),
    )


def _print_race(race: Race) -> None:
    work = f"{race.workload.input_tokens:,} tokens in, {race.workload.output_tokens} out"
    if race.workload.replies > 1:
        work += f" for {race.workload.replies} replies"
    print_rows(
        (
            (
                entrant.name,
                f"{entrant.seconds:.3g} s" if entrant.seconds else "",
                styled("chosen" if entrant is race.leader else entrant.outcome),
                entrant.reason,
            )
            for entrant in race.entrants
        ),
        ("race", work, "", ""),
    )


def _print_candidates(release: Release) -> None:
    print_rows(
        (
            (
                c.quant,
                size(c.bytes) if c.kl is not None else f"about {size(c.bytes)}",
                "" if c.kl is None else f"{c.kl:.2g}",
                styled(c.outcome),
                c.reason if c.outcome == "skipped" else "",
            )
            for c in release.candidates
        ),
        ("candidate", "size", "KL", "outcome", ""),
    )
