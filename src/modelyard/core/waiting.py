"""Waiting for an event with a time limit."""

import asyncio
from contextlib import suppress


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Return once the event is set, or after `seconds` if it is not."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
