"""The contents of a release's report, which the terminal and the web pages both draw."""

from collections.abc import Iterator, Mapping

from modelyard.checks import registry
from modelyard.checks.base import AnyCheck
from modelyard.checks.presentation import Bar, BarChart, Chart, ReportRow, Samples, Table
from modelyard.core.text import format_bytes, pluralize
from modelyard.schemas.engine_benchmark import Entrant, Race, engine_label
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.release import Release, Stage
from modelyard.schemas.status import ACTIVE, StageStatus
from modelyard.schemas.tasks import Task


class EvidenceReport:
    """The evidence of several checks, each presented by the check that made it."""

    def __init__(self, evidence: Mapping[str, Evidence], task: Task | None) -> None:
        self._evidence = evidence
        known = {check.name: check for check in registry.release_checks()}
        self.checks: list[tuple[AnyCheck, Evidence]] = [
            (check, evidence[name])
            for name, first in known.items()
            if name in evidence and (check := registry.find(name, task) if task else first)
        ]
        self._measured = [(check, found) for check, found in self.checks if found.metrics]
        # A newer server may have checks that this version lacks.
        self._unknown = {name: found for name, found in evidence.items() if name not in known}

    def rows(self) -> Iterator[ReportRow]:
        for check, found in self.checks:
            if found.metrics:
                first, *rest = check.rows(found)
            else:
                first, rest = ReportRow("not measured"), []
            yield first._replace(name=check.title, verdict=found.verdict)
            yield from rest
        for name, found in self._unknown.items():
            yield ReportRow(found.summary, name=name, verdict=found.verdict)

    def charts(self) -> list[Chart]:
        return [c for check, found in self._measured for c in check.charts(found, self._evidence)]

    def tables(self) -> list[Table]:
        return [table for check, found in self._measured if (table := check.table(found))]

    def samples(self, *, only_failed: bool = False) -> list[Samples]:
        """Return each check's sample replies, starting with those of any check that failed."""
        failed = [pair for pair in self._measured if pair[1].verdict is Verdict.FAILED]
        others = [] if only_failed else [pair for pair in self._measured if pair not in failed]
        found = (check.samples(evidence) for check, evidence in failed + others)
        return [s for s in found if s and (s.replies or (s.download and not only_failed))]

    def notes(self) -> list[str]:
        """Return why each skipped check did not run, and the findings that need no action."""
        skipped = (found for _, found in self.checks if found.verdict is Verdict.SKIPPED)
        findings = [note for found in self._evidence.values() for note in found.notes]
        return [*(f"{found.summary} {found.hint}".strip() for found in skipped), *findings]

    def warnings(self) -> list[str]:
        return [warning for found in self._evidence.values() for warning in found.warnings]


class ReleaseReport(EvidenceReport):
    """A release's evidence, with its artifact, its launch and its engine benchmark."""

    def __init__(self, release: Release) -> None:
        super().__init__(release.checks, release.task)
        self._release = release

    @property
    def origin(self) -> str:
        """The source, or the folder inside it that was released."""
        source, checkpoint = self._release.source, self._release.checkpoint
        return checkpoint if checkpoint.startswith(source.rstrip("/\\") + "/") else source

    def status_of(self, stage: Stage) -> str:
        """Return a stage's status. Once the release has stopped, none is waiting any more."""
        has_stopped = self._release.status not in ACTIVE
        return "not run" if has_stopped and stage.status is StageStatus.WAITING else stage.status

    def rows(self) -> Iterator[ReportRow]:
        release = self._release
        if artifact := release.artifact:
            bits = artifact.bits_per_weight
            quant = f" as {artifact.quant}, {bits:g} bits per weight" if bits else ""
            yield ReportRow(format_bytes(artifact.bytes) + quant, name="size")
            if artifact.method:
                yield ReportRow(artifact.method, name="quantized by")
        if release.engine and release.slots:
            context = f", context {release.context:,}" if release.context else ""
            engine = engine_label(release.engine, release.tuning)
            yield ReportRow(f"{engine}, {pluralize(release.slots, 'slot')}{context}", name="engine")
        if release.memory_bytes:
            yield ReportRow(self._device_and_memory(), name="runs on")
        if (swap := release.swap) and not swap.held_since:
            held = f"requests were held for {swap.gap_seconds:g} s"
            yield ReportRow(f"{held}, with {', '.join(swap.stopped)} stopped", name="swap")
        yield from super().rows()

    def charts(self) -> list[Chart]:
        charts = super().charts()
        if self._release.race:
            charts.insert(1, _benchmark_chart(self._release.race))
        return charts

    def warnings(self) -> list[str]:
        release = self._release
        of_artifact = release.artifact.warnings if release.artifact else ()
        found = [*release.source_warnings, *of_artifact, *super().warnings()]
        if release.race and (count := release.race.live_requests):
            live = pluralize(count, "live request")
            found.append(f"{live} shared the machine with the engine benchmark.")
        if release.context_note:
            found.append(f"The context is {release.context_note}.")
        return found

    def _device_and_memory(self) -> str:
        release = self._release
        measured_on = (each.hardware.device for each in release.checks.values() if each.hardware)
        device = [release.device, *filter(None, measured_on)][-1] or "the CPU"
        memory = f"{format_bytes(release.memory_bytes)} of memory"
        if release.gpus:
            where = "each GPU" if release.gpus > 1 else "the GPU"
            memory = f"{format_bytes(release.gpu_bytes)} on {where} and {memory}"
        return f"{device}, within {memory}"


def _benchmark_chart(benchmark: Race) -> BarChart:
    def bar(candidate: Entrant) -> Bar:
        text = f"{candidate.seconds:.3g} s" if candidate.seconds else candidate.outcome_label
        tone = "failed" if candidate.outcome == "failed" else "quiet"
        is_chosen = candidate is benchmark.winner
        return Bar(candidate.name, text, candidate.seconds, tone="" if is_chosen else tone)

    workload = benchmark.workload
    note = (
        f"Seconds for {workload.input_tokens:,} input and {workload.output_tokens} output tokens."
    )
    return BarChart("Engine benchmark", list(map(bar, benchmark.entrants)), note=note)
