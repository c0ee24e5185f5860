import asyncio
from unittest.mock import AsyncMock

import pytest

from modelyard.core.settings import Settings
from modelyard.runtime.leadership import Leadership


@pytest.mark.parametrize("steps", range(4))
async def test_a_leader_that_is_cancelled_just_after_a_renewal_stops_its_duties(steps):
    leadership, started = Leadership(AsyncMock(), Settings()), asyncio.Event()

    async def duties():
        started.set()
        await asyncio.Future()

    await leadership.renew()
    leading = asyncio.create_task(leadership.run_as_leader(duties))
    await started.wait()

    await leadership.renew()
    for _ in range(steps):
        await asyncio.sleep(0)
    leading.cancel()

    assert (await asyncio.wait([leading], timeout=10))[0] == {leading}
