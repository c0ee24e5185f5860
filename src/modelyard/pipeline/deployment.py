"""The replica of a release in the pipeline: choosing, claiming, starting and stopping it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from sqlalchemy.orm import Session

from modelyard.engines.registry import Selection, select_launches
from modelyard.kinds import kind_of
from modelyard.pipeline import memory_claims, planning, swaps, transitions
from modelyard.pipeline.recorder import ReleaseRecorder
from modelyard.schemas.launch import Launch
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.serving.router import Route, Router
from modelyard.storage.tables.releases import ReleaseRow

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Deployment:
    recorder: ReleaseRecorder
    replica_manager: ReplicaManager
    router: Router

    @property
    def launch(self) -> Launch:
        assert self.recorder.release.launch
        return self.recorder.release.launch

    async def select_launches(self, engine: str) -> Selection:
        """Return the ways to run the release's artifact on this engine, which may be `auto`."""
        release, manager = self.recorder.release, self.replica_manager
        assert release.manifest
        request = planning.launch_request(release.spec, release.inputs, release.manifest)
        weights = manager.store.opener(release.manifest)
        return await asyncio.to_thread(
            select_launches, release.inputs.format, engine, request, weights, manager.settings
        )

    async def fits(self, launches: Sequence[Launch]) -> bool:
        """Return whether one of the launches fits without stopping anything."""
        release_id = self.recorder.release.id
        others = await self.recorder.database.read(
            lambda session: memory_claims.claimed_by_others(session, release_id)
        )
        return memory_claims.fits(self.replica_manager, launches, others)

    async def start(self) -> Endpoint:
        """Claim the replica's memory if need be, and return the endpoint once it is ready."""
        release = self.recorder.release
        kind, endpoint = kind_of(release.inputs), await self.router.open(Route.to(release))
        if not release.needs_replica:
            await self._claim_memory()
        endpoint = await kind.wait_until_ready(endpoint, self.recorder.log)
        kind.require_servable(endpoint)
        return endpoint

    @asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """Give up the replica for a while. It keeps running if another release shares it."""
        await self.recorder.apply(transitions.give_up_replica)
        yield
        await self.start()

    @asynccontextmanager
    async def side_by_side(self, launches: Sequence[Launch]) -> AsyncIterator[bool]:
        """Start the launches at once and keep them running, if all fit. Yield whether they do."""
        manager = self.replica_manager
        fit = manager.available().minus(*launches[1:]).fits(launches[0])
        if not (fit and manager.environment.knows_free_capacity):
            yield False
            return
        try:
            # An error is left for whoever goes on to use that launch.
            starts = [manager.pin(launch).ready() for launch in launches]
            await asyncio.gather(*starts, return_exceptions=True)
            yield True
        finally:
            for launch in launches:
                manager.unpin(launch)

    @asynccontextmanager
    async def dedicated(self) -> AsyncIterator[Endpoint]:
        """Yield an endpoint on a replica that serves nothing else, or else on the usual one."""
        release, manager, launch = self.recorder.release, self.replica_manager, self.launch
        fits = manager.environment.can_start_now(launch) and manager.available().fits(launch)
        if not fits or release.swapping:
            yield await self.start()
            return
        extra = launch.model_copy(update={"owner": f"profile of {release.ref}"})
        try:
            manager.pin(extra)
            yield await self.router.open(replace(Route.to(release), launch=extra))
        finally:
            manager.unpin(extra)  # No release claims it, so the reconciler now removes it.

    async def _claim_memory(self) -> None:
        manager, launch = self.replica_manager, self.launch

        def require_fit(session: Session, row: ReleaseRow) -> list[Launch]:
            others = memory_claims.claimed_by_others(
                session, row.id, swaps.stopped_replica_sets(row)
            )
            memory_claims.require_fit(session, manager, row.spec, launch, others)
            return others

        def claim_or_begin_swap(session: Session, row: ReleaseRow) -> None:
            others = require_fit(session, row)
            # Where free capacity is unknown, the spec's `swap` alone decides.
            is_known = manager.environment.knows_free_capacity
            is_sure_to_fit = is_known and memory_claims.fits(manager, [launch], others)
            if row.spec.swap and not (is_sure_to_fit or row.swapping):
                swaps.begin(session, row)
            if not row.swapping:
                transitions.claim_replica(row)

        def claim_after_swap(session: Session, row: ReleaseRow) -> None:
            require_fit(session, row)
            transitions.claim_replica(row)

        await self.recorder.write(claim_or_begin_swap)
        if stopping := set(swaps.stopped_replica_sets(self.recorder.release)):
            self.recorder.progress(0, "Waiting for the live release to stop.")
            while stopping & {*manager.pools, *await manager.target.owned()}:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            await self.recorder.write(claim_after_swap)
