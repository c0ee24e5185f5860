"""The page for batch workers."""

from fastapi import APIRouter, Request, Response

from modelyard.batches import roster
from modelyard.server.api.work import remove_worker
from modelyard.server.parameters import Admin, Number, Server
from modelyard.server.web.rendering import page, redirect

router = APIRouter(prefix="/ui/workers")


@router.get("")
async def list_workers(request: Request, services: Server) -> Response:
    return page(request.scope, "workers", workers=await services.database.read(roster.list_workers))


@router.post("/{id}/remove")
async def remove(id: Number, services: Server, caller: Admin) -> Response:
    await remove_worker(id, services, caller)
    return redirect("/ui/workers")
