"""Tables of API keys, schedules, batches, workers and the doctor's findings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from modelyard.cli.output import print_rows, styled

if TYPE_CHECKING:
    from modelyard.schemas.batches import Batch, Worker
    from modelyard.schemas.doctor import Finding
    from modelyard.schemas.keys import Key
    from modelyard.schemas.regression import Schedule


def print_findings(findings: Iterable[Finding]) -> None:
    print_rows((f.name, styled(f.level), f"{f.summary} {f.remedy}".strip()) for f in findings)


def print_keys(keys: Iterable[Key]) -> None:
    rows = (
        (
            key.name,
            "revoked" if key.revoked_at else key.role,
            ", ".join(key.models or ["all"]),
            f"{key.requests_per_minute} a minute" if key.requests_per_minute else "",
            *(f"{count:,}" for _, count in key.usage),
        )
        for key in keys
    )
    print_rows(
        rows, ("name", "role", "models", "rate limit", "requests", "input tokens", "output tokens")
    )


def print_schedules(schedules: Iterable[Schedule]) -> None:
    rows = (
        (
            schedule.name,
            schedule.cron,
            schedule.timezone,
            f"{schedule.next_at.astimezone():%Y-%m-%d %H:%M}" if schedule.next_at else "",
            schedule.suite,
        )
        for schedule in schedules
    )
    print_rows(rows, ("suite", "cron", "time zone", "next run (local time)", "file"))


def print_batches(batches: Iterable[Batch]) -> None:
    rows = (
        (
            batch.id,
            styled(batch.status),
            batch.model or "",
            f"{batch.request_counts.completed:,} of {batch.request_counts.total:,}",
            f"{batch.request_counts.failed:,}",
            batch.metadata.get("name", ""),
            batch.note or "",
        )
        for batch in batches
    )
    print_rows(rows, ("batch", "status", "release", "completed", "failed", "name", "note"))


def print_workers(workers: Iterable[Worker]) -> None:
    rows = (
        (
            f"{worker.key} on {worker.name}",
            worker.state or "",
            f"{worker.credit:,.2f}",
            "paused" if worker.paused_until else "proven" if worker.is_proven else "new",
            ", ".join(
                f"{n:,} {outcome.replace('_', ' ')}" for outcome, n in worker.attempts.items()
            ),
            f"{worker.seen_at.astimezone():%Y-%m-%d %H:%M:%S}",
        )
        for worker in workers
    )
    print_rows(rows, ("worker", "state", "credit", "trust", "attempts", "last seen"))
