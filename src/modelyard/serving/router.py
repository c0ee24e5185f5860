"""Which release answers to a name, from a snapshot of the database."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.generation import Task
from modelyard.domain.keys import Caller
from modelyard.domain.launch import Launch
from modelyard.domain.names import Ref
from modelyard.domain.spec import Generation, task_of
from modelyard.domain.status import ACTIVE
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.fleet import Fleet
from modelyard.storage.database import Database, Snapshot
from modelyard.storage.tables import ReleaseRow


@dataclass
class Route:
    release: str
    created_at: datetime
    cleared: bool
    task: Task
    launch: Launch
    generation: Generation

    def is_open_to(self, caller: Caller) -> bool:
        return (self.cleared or caller.is_admin) and caller.may_call(self.release.partition(":")[0])


class Router:
    def __init__(self, database: Database, fleet: Fleet) -> None:
        self.requests = 0  # so that a timed check can tell whether it had company
        self._routes = Snapshot(database, _load_routes)
        self._fleet = fleet
        self._endpoints: dict[str, Endpoint] = {}  # by release, each made on first use

    async def routes(self, caller: Caller) -> dict[str, Route]:
        routes = await self._routes.get()
        return {name: route for name, route in routes.items() if route.is_open_to(caller)}

    async def resolve(self, name: str, caller: Caller) -> tuple[str, Endpoint]:
        """The release that `name` means, and its endpoint."""
        route = (routes := await self._routes.get()).get(name)
        if not route or not route.is_open_to(caller):
            what = "is not serving" if Ref.parse(name).version else "has no live release"
            raise ModelyardError(
                Code.MODEL_NOT_FOUND, f"{name} {what}.", "/v1/models lists what can be called."
            )
        endpoint = self._endpoints.get(route.release)
        if not endpoint or endpoint.launch.replica_set != route.launch.replica_set:
            endpoint = await self._fleet.endpoint(route.launch, route.generation)
            self._endpoints = {ref: e for ref, e in self._endpoints.items() if ref in routes}
            self._endpoints[route.release] = endpoint
        self.requests += 1
        return route.release, endpoint


def _load_routes(session: Session) -> dict[str, Route]:
    query = select(ReleaseRow).where(ReleaseRow.status.in_(ACTIVE), ReleaseRow.needs_replica)
    routes = {}
    for row in session.scalars(query.options(selectinload(ReleaseRow.live))):
        if row.manifest and row.launch:
            generation = row.spec.generation
            task = task_of(row.manifest.task, generation)
            routes[row.ref] = Route(
                row.ref, row.created_at, row.cleared, task, row.launch, generation
            )
            if row.live:
                routes[row.model] = routes[row.ref]
    return routes
