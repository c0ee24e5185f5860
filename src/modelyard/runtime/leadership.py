"""Leader election among the servers that share a database, by a lease in that database."""

import asyncio
import logging
import math
import socket
import time
from contextlib import suppress
from functools import partial

from sqlalchemy.orm import Session

from modelyard.core.errors import ModelyardError
from modelyard.core.settings import Settings
from modelyard.core.waiting import wait_for_event
from modelyard.runtime.supervisor import Task, supervise
from modelyard.storage import leases
from modelyard.storage.database import Database

logger = logging.getLogger(__name__)

_LEASE = "reconciler"


class Leadership:
    def __init__(self, database: Database, settings: Settings) -> None:
        # The name is the same after a restart, so the server can take its own lease back at once.
        self.server = f"{socket.gethostname()}:{settings.home}"
        self.renewal_seconds = settings.lease_seconds / 5
        self._database, self._lease_seconds = database, settings.lease_seconds
        self._expiry = -math.inf
        self._renewed = asyncio.Event()

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._expiry

    def holds_lease(self, session: Session) -> bool:
        """Check the lease inside a write, to fence a leader that has not noticed its successor."""
        return leases.holder_of(session, _LEASE) == self.server

    async def renew(self) -> None:
        """Extend this server's lease, or take the lease if it is free."""
        started = time.monotonic()
        if not await self._hold(self._lease_seconds):
            self._expiry = -math.inf
        elif self._database.can_be_shared:
            self._expiry = started + self._lease_seconds
        else:  # With no other server, a laptop that slept is still the leader.
            self._expiry = math.inf
        self._renewed.set()

    async def resign(self) -> None:
        """Give up the lease, so that another server need not wait for it to expire."""
        with suppress(ModelyardError):
            if self.is_leader:
                await self._hold(0)

    async def run_as_leader(self, duties: Task) -> None:
        """Run `duties` whenever this server is the leader, starting them anew for each term."""
        while True:
            await self._wait_until(is_leader=True)
            logger.info("%s is now the leader.", self.server)
            task = asyncio.ensure_future(supervise({"run the leader's tasks": duties}))
            try:
                await self._wait_until(is_leader=False)
                logger.warning("%s is no longer the leader.", self.server)
            finally:
                task.cancel()
                await asyncio.wait([task])

    async def _wait_until(self, *, is_leader: bool) -> None:
        while self.is_leader != is_leader:
            self._renewed.clear()
            left = self._expiry - time.monotonic()
            await wait_for_event(self._renewed, left if 0 < left < math.inf else 1)

    async def _hold(self, seconds: float) -> bool:
        hold = partial(leases.hold, name=_LEASE, holder=self.server, seconds=seconds)
        return await self._database.write(hold)
