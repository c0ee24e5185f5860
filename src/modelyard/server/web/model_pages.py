"""The pages for models. Each button does the same as its API route."""

from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Form, Request, Response
from sqlalchemy.orm import Session

from modelyard.kinds import KINDS
from modelyard.pipeline import promotion, records
from modelyard.pipeline.services import Services
from modelyard.schemas.keys import INTERNAL_CALLER
from modelyard.schemas.status import Status
from modelyard.server.parameters import Admin, Anyone, Server
from modelyard.server.web.actions import require_as_shown, rollback_action
from modelyard.server.web.rendering import page, redirect
from modelyard.serving.router import Route

router = APIRouter(prefix="/ui/models")

_PAGE_SIZE = 50
_NEWEST_RELEASES = 10


class ModelHealth(NamedTuple):
    state: str  # One of the words under "health" in `words.TERMS`.
    detail: str = ""


@router.get("")
async def list_models(
    request: Request, services: Server, after: str | None = None, search: str = ""
) -> Response:
    def read(session: Session) -> dict[str, Any]:
        found = records.list_models(session, after, _PAGE_SIZE + 1, search.strip())
        return {
            "models": found[:_PAGE_SIZE],
            "more": len(found) > _PAGE_SIZE,
            "tasks": records.tasks_of(session, found),
            "releases": records.list_releases(session, None, None, None, _NEWEST_RELEASES),
        }

    values = await services.database.read(read)
    serving = await _serving(services, [model.name for model in values["models"]])
    return page(request.scope, "models", search=search, **values, **serving)


@router.get("/{name}")
async def show_model(
    name: str,
    request: Request,
    services: Server,
    caller: Anyone,
    after: str | None = None,
    status: Status | None = None,
    existing: bool = False,
) -> Response:
    def read(session: Session) -> dict[str, Any]:
        found = records.list_releases(session, name, status, after, _PAGE_SIZE + 1)
        return {
            "model": (model := records.to_model(session, name)),
            "tasks": records.tasks_of(session, [model]),
            "releases": found[:_PAGE_SIZE],
            "more": len(found) > _PAGE_SIZE,
            "rollback": rollback_action(session, name) if caller.is_admin else None,
        }

    values = await services.database.read(read) | await _serving(services, [name])
    return page(request.scope, "model", status=status, existing=existing, **values)


@router.post("/{name}/policy")
async def set_promotion(
    name: str, how: Annotated[str, Form()], services: Server, _: Admin
) -> Response:
    def change(session: Session) -> None:
        promotion.change_policy(session, records.find_model(session, name).name, {"promotion": how})

    await services.database.write(change)
    return redirect(f"/ui/models/{name}")


@router.post("/{name}/rollback")
async def roll_back(
    name: str,
    services: Server,
    caller: Admin,
    expected: Annotated[str | None, Form()] = None,
    consequence: Annotated[str | None, Form()] = None,
) -> Response:
    def change(session: Session) -> None:
        require_as_shown(rollback_action(session, name), consequence)
        promotion.rollback(session, name, caller.name, expected)

    await services.database.write(change)
    return redirect(f"/ui/models/{name}")


async def _serving(services: Services, names: list[str]) -> dict[str, Any]:
    routes = await services.router.routes(INTERNAL_CALLER)
    health = {name: _health(services, routes[name]) for name in names if name in routes}
    return {"health": health, "traffic": services.traffic.recent}


def _health(services: Services, route: Route) -> ModelHealth:
    pool = services.replica_manager.pools.get(route.launch.replica_set)
    if not KINDS[route.kind].runs_replicas:
        return ModelHealth("external")
    if route.is_paused:
        return ModelHealth("paused")
    if not pool or not (pool.count or pool.waiting):
        return ModelHealth("stopped")
    if failure := pool.failure():
        return ModelHealth("failing", failure.message)
    if not pool.ready_count:
        return ModelHealth("starting")
    return ModelHealth(
        "ready", f"{pool.ready_count} of {pool.count} replicas" if pool.count > 1 else ""
    )
