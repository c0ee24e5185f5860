"""The API that batch workers call, and the lists of workers and units."""

import asyncio

from fastapi import Request
from fastapi.responses import FileResponse

from modelyard.batches import dispatch, files, records, roster
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.core.validation import parse_json
from modelyard.schemas.batches import Unit, Worker
from modelyard.schemas.workers import (
    Acknowledgement,
    Heartbeat,
    WorkReport,
    WorkRequest,
    WorkResponse,
)
from modelyard.server.api.routing import management_router
from modelyard.server.gateway.admission import takes
from modelyard.server.parameters import Admin, Anyone, Limit, Number, Server
from modelyard.storage.tables.batches import BatchRow

router = management_router()


@router.post("/work/offers")
async def assign_work(
    offer: WorkRequest, request: Request, services: Server, caller: Anyone
) -> WorkResponse:
    if offer.version != (version := request.app.state.info.version):
        message = f"The server runs Modelyard {version}, but this worker runs {offer.version}."
        raise ModelyardError(Code.UNSUPPORTED, message, "Install the same version.")
    return await dispatch.assign(services, offer, caller)


@router.get("/work/attempts/{id}/files/{name}", response_class=FileResponse)
async def download_file(id: Number, name: str, services: Server, caller: Anyone) -> FileResponse:
    """Send a file of the attempt's artifact. Range requests are supported."""
    manifest = await services.database.read(lambda s: dispatch.manifest_for(s, id, caller))
    path = await asyncio.to_thread(services.store.fetch, manifest.digest) / name
    if name not in [file.name for file in manifest.files] or not path.exists():
        raise ModelyardError(Code.NOT_FOUND, "The artifact has no such file.", "See its manifest.")
    return FileResponse(path)


@router.post("/work/attempts/{id}/heartbeat")
async def receive_heartbeat(
    id: Number, heartbeat: Heartbeat, services: Server, caller: Anyone
) -> Acknowledgement:
    """Extend the attempt's deadline, and tell the worker whether its result is still needed."""
    settings = services.settings
    return Acknowledgement(
        is_wanted=await services.database.write(
            lambda s: dispatch.record_heartbeat(s, settings, id, heartbeat.progress, caller)
        )
    )


@router.post("/work/attempts/{id}/report", openapi_extra=takes(WorkReport))
async def receive_report(
    id: Number, request: Request, services: Server, caller: Anyone
) -> Acknowledgement:
    await services.database.read(lambda session: dispatch.attempt_of(session, id, caller))
    report = await run_in_lane("body", parse_json, WorkReport, await request.body())
    settings = services.settings
    return Acknowledgement(
        is_wanted=await services.database.write(
            lambda s: dispatch.receive_report(s, settings, id, report, caller)
        )
    )


@router.get("/workers")
async def list_workers(services: Server) -> list[Worker]:
    return await services.database.read(roster.list_workers)


@router.delete("/workers/{id}")
async def remove_worker(id: Number, services: Server, _: Admin) -> Worker:
    """Take an offline or revoked worker off the list, until it asks for work again."""
    return await services.database.write(lambda session: roster.remove_worker(session, id))


@router.get("/batches/{id}/units")
async def list_units(
    id: str, services: Server, caller: Anyone, after: Number = 0, limit: Limit = 100
) -> list[Unit]:
    """List units with their attempts. For the next page, pass the last `number` as `after`."""
    return await services.database.read(
        lambda s: records.units(s, files.find(s, BatchRow, id, caller), after, limit)
    )
