"""Live progress of a release's stages, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from modelyard.cli.connection import Connection
from modelyard.cli.output import err, plain, styled, tell
from modelyard.core.progress import Progress
from modelyard.runtime.scheduler import WAITING_FOR
from modelyard.schemas.release import Release, Stage
from modelyard.schemas.status import StageStatus

Show = Callable[[Release], object]
_QUIET_SECONDS = 30


def follow(connection: Connection, release: Release, until: str | None = None) -> Release:
    if release.finished:
        return release
    try:
        with _live_bars() if err.is_terminal else _log_lines(release.id) as show:
            return connection.persist(lambda client: client.wait(release.id, show, until=until))
    except KeyboardInterrupt:
        when = "when a server next runs" if connection.temporary else "in the server"
        tell(f"{release.id} continues {when}. `modelyard cancel {release.id}` stops it.")
        raise


@contextmanager
def progress_bar(name: str) -> Iterator[Progress]:
    with Live(console=err, transient=True, refresh_per_second=4) as live:

        def show(share: float, detail: str) -> None:
            stage = Stage(name=name, status=StageStatus.RUNNING, progress=share, detail=detail)
            live.update(_bars([stage]))

        yield show


@contextmanager
def _live_bars() -> Iterator[Show]:
    with Live(console=err, refresh_per_second=4) as live:
        yield lambda release: live.update(
            Group(Text(release.id, "bold"), _bars(release.stages), "")
        )


@contextmanager
def _log_lines(id: str) -> Iterator[Show]:
    """Print a line when a stage starts, waits or ends, and periodically in between."""
    seen: dict[str, StageStatus] = {}
    waits: dict[str, str] = {}
    printed_at = time.monotonic()
    tell(f"{id} is submitted.")

    def show(release: Release) -> None:
        nonlocal printed_at
        for stage in release.stages:
            is_new = seen.get(stage.name) != stage.status
            is_quiet = time.monotonic() - printed_at > _QUIET_SECONDS
            seen[stage.name] = stage.status
            wait = stage.detail if stage.detail.startswith(WAITING_FOR) else ""
            is_new_wait, waits[stage.name] = wait and wait != waits.get(stage.name), wait
            if is_new_wait:
                more = f". {wait}"
            elif is_new and stage.status is not StageStatus.WAITING:
                more = "" if stage.seconds is None else f" in {stage.seconds:.1f} s. {stage.detail}"
            elif is_quiet and stage.status is StageStatus.RUNNING:
                more = f", {stage.progress:.0%}. {stage.detail}"
            else:
                continue
            tell(f"{release.id} {stage.name}: {stage.status}{more}")
            printed_at = time.monotonic()

    yield show


def _bars(stages: list[Stage]) -> Table:
    table = Table.grid(padding=(0, 2))
    for width in (7, 20, 9, 7):
        table.add_column(width=width, no_wrap=True)
    table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(err.width - 52, 1))
    for stage in stages:
        running = stage.status is StageStatus.RUNNING
        table.add_row(
            stage.name,
            ProgressBar(total=1, completed=stage.progress),
            f"{stage.progress:.0%}" if running else styled(stage.status),
            "" if stage.seconds is None else f"{stage.seconds:.1f} s",
            Text(plain(stage.detail), "dim"),
        )
    return table
