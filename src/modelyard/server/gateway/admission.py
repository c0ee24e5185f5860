"""Admission, the first step of every inference route: routing, canary assignment and quotas."""

from typing import Any

from fastapi import Request
from pydantic import BaseModel

from modelyard.server.parameters import services_of
from modelyard.serving.reply_ids import new_reply_id
from modelyard.serving.router import Route

USER_HEADER = "x-modelyard-user"  # for a body that has no `user`
BODIES: list[type[BaseModel]] = []


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI request body of a route that parses its own JSON, in a single pass."""
    BODIES.append(model)
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def admit(
    request: Request, name: str, user: str | None = None, *, runs_model: bool = True
) -> Route:
    """Choose the release that serves `name` for this user, and admit the request to it.

    A request that does not run the model says nothing about a canary, and is not compared.
    """
    services, record = services_of(request), request.scope["record"]
    route = primary = await services.router.route(name, request.user)
    if primary.canary:
        route = primary.for_user(user or request.headers.get(USER_HEADER))
    admit_to(request, route.release)
    record.reply_id = new_reply_id(route.id, route.created_at)
    if primary.canary and runs_model:
        comparison = services.traffic.comparisons[primary.canary.release]
        window = comparison.live if route is primary else comparison.canary
        record.on_exit.callback(lambda: window.extend(record.canary_outcomes()))
    return route


def admit_to(request: Request, release: str) -> None:
    """Enforce the caller's quota, and count the request as live traffic until it ends."""
    services, record = services_of(request), request.scope["record"]
    record.release = release
    services.quotas.admit(request.user)
    model = release.partition(":")[0]
    record.on_exit.callback(lambda: services.traffic.recent.add(model, failed=record.failed))
    if not request.user.is_ephemeral:  # a flow's calls belong to the request that it serves
        record.on_exit.enter_context(services.traffic.request())


def record_prompt_tokens(request: Request, tokens: int) -> None:
    """Record the usage of a successful request that generates no tokens."""
    request.scope["record"].set_usage(tokens, 0)
