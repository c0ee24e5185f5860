"""The playground, the voting page and the leaderboard."""

from collections import Counter
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from modelyard.pipeline import records
from modelyard.pipeline.services import Services
from modelyard.schemas.keys import Caller
from modelyard.schemas.tasks import ROUTES
from modelyard.server.api.arena import show_board
from modelyard.server.parameters import Anyone, Server
from modelyard.server.web import charts
from modelyard.server.web.rendering import page, redirect

router = APIRouter(prefix="/ui")

_MAX_MODEL_CHOICES = 200


@router.get("/playground")
async def show_playground(
    request: Request, services: Server, caller: Anyone, model: str = ""
) -> Response:
    routes = await services.router.routes(caller)
    names = sorted(routes, key=lambda name: (routes[name].model, ":" in name, -routes[name].id))
    if not (name := model or next(iter(names), "")):
        return page(request.scope, "playground", route=None)
    route = await services.router.route(name, caller)
    url = ROUTES[route.task].format(model=name)
    return page(request.scope, "playground", route=route, name=name, names=names, url=url)


@router.get("/vote")
async def show_vote(
    request: Request, services: Server, caller: Anyone, model: str = ""
) -> Response:
    models = await _models_with_battles(services, caller)
    return page(request.scope, "vote", models=models, chosen=model or next(iter(models), ""))


@router.get("/arena")
async def choose_leaderboard(
    request: Request, services: Server, caller: Anyone, model: str = ""
) -> Response:
    """Redirect to the model's leaderboard. The default is the model with the most routes."""
    if model:
        return redirect(f"/ui/arena/{quote(model, safe='')}")
    route_counts = Counter(route.model for route in (await services.router.routes(caller)).values())
    names = await services.database.read(lambda s: records.model_names(s, _MAX_MODEL_CHOICES))
    if not names:
        return page(request.scope, "board", board=None)
    return redirect(f"/ui/arena/{max(names, key=route_counts.__getitem__)}")


@router.get("/arena/{model}")
async def show_leaderboard(
    model: str, request: Request, services: Server, caller: Anyone
) -> Response:
    board = await show_board(model, services)
    names = sorted(
        {model, *await services.database.read(lambda s: records.model_names(s, _MAX_MODEL_CHOICES))}
    )
    ratings = [entry.rating for entry in board.entries if entry.rating]
    axis = charts.axis((end for r in ratings for end in (r.low, r.high)), from_zero=False)
    groups = max((rating.group for rating in ratings), default=0)
    can_vote = model in await _models_with_battles(services, caller)
    values = {"names": names, "axis": axis, "groups": groups, "can_vote": can_vote}
    return page(request.scope, "board", board=board, **values)


async def _models_with_battles(services: Services, caller: Caller) -> list[str]:
    routes = (await services.router.routes(caller)).values()
    chat_releases = {
        route.release: route.model for route in routes if route.cleared and route.task == "chat"
    }
    return sorted(name for name, count in Counter(chat_releases.values()).items() if count > 1)
