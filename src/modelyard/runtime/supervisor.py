"""The supervisor of the server's background tasks, and the loops that those tasks are built on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

from modelyard.core.errors import as_known_error
from modelyard.storage.database import Database
from modelyard.storage.tables.base import Row

logger = logging.getLogger(__name__)

Task = Callable[[], Awaitable[object]]

RESTART_SECONDS = 1.0
_DEBOUNCE_SECONDS, _BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.1, 1.0, 5.0


async def supervise(tasks: Mapping[str, Task]) -> None:
    """Run the named tasks until cancelled, logging and restarting any that fails or returns.

    A task keeps its state in the database, so a restart loses nothing.
    """
    async with asyncio.TaskGroup() as group:
        for name, task in tasks.items():
            group.create_task(_keep_running(name, task), name=name)


async def _keep_running(name: str, task: Task) -> None:
    logger.debug("The task '%s' started.", name)
    current = asyncio.current_task()
    assert current
    while True:
        try:
            # Before Python 3.13, a TaskGroup that fails can leave its task marked as cancelling.
            # So each run has a task of its own.
            await asyncio.ensure_future(task())
        except asyncio.CancelledError:
            if current.cancelling():
                raise
            logger.error("The task '%s' awaited cancelled work, and will be restarted.", name)
        except Exception as error:
            log_failure(error, f"The task '{name}'")
        else:
            logger.error("The task '%s' stopped, and will be restarted.", name)
        if current.cancelling():
            return  # It failed or returned while it was being cancelled.
        await asyncio.sleep(RESTART_SECONDS)


def log_failure(error: Exception, what: str) -> None:
    """Log a failure that will be retried. Only an unexpected error gets a traceback."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    known = as_known_error(error)
    traceback = None if known else error
    logger.error("%s failed, and will be retried. %s", what, known or "", exc_info=traceback)


def every(seconds: float, step: Task) -> Task:
    """Return a task that runs `step` repeatedly, with a pause after each run."""

    async def loop() -> None:
        while True:
            await step()
            await asyncio.sleep(seconds)

    return loop


def on_change(database: Database, tables: list[type[Row]], step: Task) -> Task:
    """Return a task that runs `step` whenever one of the tables changes, and every few seconds.

    A step returns True if it is waiting for a deadline, and is then run every second.
    """

    async def step_and_wait() -> None:
        seen = database.changes_to(*tables)
        timeout = _BUSY_POLL_SECONDS if await step() else _IDLE_POLL_SECONDS
        await database.wait_for_change(tables, seen, timeout)

    return every(_DEBOUNCE_SECONDS, step_and_wait)
