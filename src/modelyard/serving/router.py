"""The router, which maps a model's name or a release's id to an endpoint, from a cached table."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self, TypeVar, cast

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.names import Ref
from modelyard.core.settings import Settings
from modelyard.core.text import did_you_mean
from modelyard.schemas.keys import INTERNAL_CALLER, Caller
from modelyard.schemas.launch import Launch
from modelyard.schemas.spec import Spec
from modelyard.schemas.status import ACTIVE
from modelyard.schemas.tasks import ROUTES, Task
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.flow import EphemeralKey
from modelyard.storage.database import Database, Snapshot
from modelyard.storage.tables.releases import ModelRow, ReleaseRow

E = TypeVar("E", bound=Endpoint)


@dataclass(frozen=True)
class Route:
    id: int
    release: str
    created_at: datetime
    cleared: bool
    task: Task
    launch: Launch
    spec: Spec
    kind: str
    share: int = 100  # The percentage of the model's traffic that it gets.
    is_paused: bool = False  # Its replica is stopped during a swap.
    canary: "Route | None" = None  # Set only on the route of a model's bare name.
    capture_share: float = 0  # The share of its conversations that the model's policy stores.

    @classmethod
    def to(cls, row: ReleaseRow) -> Self:
        assert row.task and row.launch
        identity = row.id, row.ref, row.created_at
        return cls(*identity, row.cleared, row.task, row.launch, row.spec, row.inputs.kind)

    @property
    def model(self) -> str:
        return self.release.partition(":")[0]

    def for_user(self, user: str | None) -> "Route":
        """Pick this route or its canary. A user stays on the canary as its share grows."""
        if not self.canary:
            return self
        # Salting with the release gives each canary a different sample of users.
        salted = f"{self.canary.release} {user}".encode(errors="replace")
        draw = hashlib.sha256(salted).digest() if user else secrets.token_bytes(8)
        return self.canary if int.from_bytes(draw[:8]) % 100 < self.canary.share else self

    def allows(self, caller: Caller) -> bool:
        return (self.cleared or caller.is_admin) and caller.may_call(self.model)


class Router:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        open_endpoint: Callable[[Route, "Router"], Awaitable[Endpoint]],
        ephemeral_key: EphemeralKey,
    ) -> None:
        self._database, self._routes = database, Snapshot(database, load_routes)
        self._settings, self._open_endpoint = settings, open_endpoint
        self.ephemeral_key = ephemeral_key
        self._endpoints: dict[tuple[str, str], asyncio.Future[Endpoint]] = {}

    async def routes(self, caller: Caller) -> dict[str, Route]:
        routes = await self._routes.get()
        return {name: route for name, route in routes.items() if route.allows(caller)}

    async def route(self, name: str, caller: Caller) -> Route:
        route = (await self._routes.get()).get(name)
        if route and route.is_paused and route.allows(caller):
            route = await self._wait_for_swap(name)
        if route and route.allows(caller):
            return route
        if not caller.may_call(Ref.parse(name).model) and caller.is_ephemeral:
            message = f"{name} is not listed in the flow.models of {caller.name}."
            raise ModelyardError(Code.MODEL_NOT_FOUND, message, "Add it to the flow's spec.")
        raise not_serving(name, await self.routes(caller))

    async def endpoint(self, route: Route, kind: Callable[..., E], task: Task | None = None) -> E:
        """Return the cached endpoint. Raise unless it is of this kind, at the task's path."""
        endpoint = await self.cached_endpoint(route)
        is_at_path = not task or ROUTES[task] == ROUTES[route.task]
        if not (isinstance(endpoint, cast(type[E], kind)) and is_at_path):
            path = ROUTES[route.task].format(model=route.model)
            message = f"The task of {route.release} is {route.task}."
            raise ModelyardError(Code.UNSUPPORTED, message, f"Call it at {path}.")
        return cast(E, endpoint)

    async def cached_endpoint(self, route: Route) -> Endpoint:
        key = route.release, route.launch.replica_set
        if key not in self._endpoints:
            routes = await self._routes.get()
            active = {(each.release, each.launch.replica_set) for each in routes.values()}
            self._endpoints = {k: future for k, future in self._endpoints.items() if k in active}
        opening = self._endpoints.get(key)
        if not opening or (opening.done() and (opening.cancelled() or opening.exception())):
            opening = self._endpoints[key] = asyncio.ensure_future(self.open(route))
        return opening.result() if opening.done() else await asyncio.shield(opening)

    async def open(self, route: Route) -> Endpoint:
        """Return a new endpoint for the route, without starting a replica."""
        return await self._open_endpoint(route, self)

    async def dependency(self, name: str, task: Task) -> EncoderEndpoint:
        """Return a reward model or a judge, whether or not the request's API key may call it."""
        return await self.endpoint(await self.route(name, INTERNAL_CALLER), EncoderEndpoint, task)

    async def _wait_for_swap(self, name: str) -> Route | None:
        deadline = time.monotonic() + self._settings.replica_start_seconds
        while True:
            seen = self._database.generation
            if not ((route := (await self._routes.get()).get(name)) and route.is_paused):
                return route
            if time.monotonic() > deadline:
                message = f"{name} is paused while the release that will replace it is checked."
                raise ModelyardError(Code.UNAVAILABLE, message, "Try again shortly.")
            await self._database.wait_for_routing_change(seen, deadline - time.monotonic())


def not_serving(name: str, routes: Collection[str]) -> ModelyardError:
    problem = "is not serving" if ":" in name else "has no live release"
    models = {each.partition(":")[0] for each in routes}
    suggestion = "" if (model := name.partition(":")[0]) in models else did_you_mean(model, models)
    hint = (
        f"{suggestion}See /v1/models for what you can call, or `modelyard list` for all releases."
    )
    return ModelyardError(Code.MODEL_NOT_FOUND, f"{name:.120} {problem}.", hint)


def load_routes(session: Session) -> dict[str, Route]:
    query = select(ReleaseRow).where(ReleaseRow.status.in_(ACTIVE), ReleaseRow.needs_replica)
    rows = session.scalars(query.options(selectinload(ReleaseRow.live))).all()
    swaps = session.scalars(select(ReleaseRow.swap).where(ReleaseRow.swapping))
    stopped = {name for swap in swaps if swap for name in swap.replica_sets}
    models = select(ModelRow.name, ModelRow.policy["capture"]["share"].as_float())
    active = select(ReleaseRow.model).where(ReleaseRow.status.in_(ACTIVE))
    captured: dict[str, float | None] = dict(
        session.execute(models.where(ModelRow.name.in_(active))).all()
    )
    routes = {
        row.ref: replace(
            Route.to(row),
            is_paused=row.launch.replica_set in stopped,
            capture_share=captured[row.model] or 0,
        )
        for row in rows
        if row.task and row.launch
    }
    live = [(row, row.live.share) for row in rows if row.live and row.ref in routes]
    canaries = {r.model: replace(routes[r.ref], share=share) for r, share in live if r.is_canary}
    return routes | {
        row.model: replace(routes[row.ref], share=share, canary=canaries.get(row.model))
        for row, share in live
        if row.is_primary
    }
