"""`/v1/files` and `/v1/batches`."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse
from sqlalchemy.orm import Session

from modelyard.batches import files, lifecycle, records
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.validation import parse, parse_json
from modelyard.schemas.batches import Batch, BatchRequest, Expiry, StoredFile
from modelyard.server.gateway.admission import takes
from modelyard.server.gateway.uploads import receive_upload
from modelyard.server.parameters import Anyone, Server
from modelyard.serving.protocol.base import Json
from modelyard.serving.protocol.registry import REQUESTS
from modelyard.storage.tables.batches import BatchRow, FileRow

router = APIRouter(prefix="/v1")


@router.post("/files")
async def create_file(request: Request, services: Server, caller: Anyone) -> StoredFile:
    """Upload a batch input file as multipart form data, with the parts `file` and `purpose`."""
    store = services.store.files
    draft = store.draft()
    try:
        fields = await receive_upload(request, draft)
        if fields.get("purpose") != "batch":
            raise ModelyardError(
                Code.UNSUPPORTED, "Only batch input files can be uploaded.", "Set purpose to batch."
            )
        expiry = {
            key: value
            for key in Expiry.model_fields
            if (value := fields.get(f"expires_after[{key}]"))
        }
        seconds = parse(Expiry, expiry, Code.INVALID_REQUEST).seconds
        row = await asyncio.to_thread(
            files.save, store, draft, caller.name, fields["filename"], "batch", seconds
        )
    finally:
        draft.unlink(missing_ok=True)
    await services.database.write(lambda session: session.add(row))
    return files.to_stored_file(row)


@router.get("/files")
async def list_files(
    services: Server,
    caller: Anyone,
    purpose: str | None = None,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Json:
    def read(session: Session) -> Json:
        query = files.owned(FileRow, caller).filter_by(**{"purpose": purpose} if purpose else {})
        last = files.find(session, FileRow, after, caller) if after else None
        rows, has_more = files.page(
            session, query, FileRow, last, limit, oldest_first=order == "asc"
        )
        return _page(list(map(files.to_stored_file, rows)), has_more)

    return await services.database.read(read)


@router.get("/files/{id}")
async def show_file(id: str, services: Server, caller: Anyone) -> StoredFile:
    return await services.database.read(
        lambda s: files.to_stored_file(files.find(s, FileRow, id, caller))
    )


@router.get("/files/{id}/content", response_class=FileResponse)
async def read_file(id: str, services: Server, caller: Anyone) -> FileResponse:
    stored = await show_file(id, services, caller)
    path = await asyncio.to_thread(services.store.files.fetch, stored.id)
    if not path.is_file():
        message = f"The content of {stored.id} is missing from the store."
        raise ModelyardError(Code.NOT_FOUND, message, "Upload it, or run its batch, again.")
    return FileResponse(path, media_type="application/octet-stream", filename=stored.filename)


@router.delete("/files/{id}")
async def delete_file(id: str, services: Server, caller: Anyone) -> Json:
    await services.database.write(lambda s: s.delete(files.find(s, FileRow, id, caller)))
    await asyncio.to_thread(services.store.files.remove, id)
    return {"id": id, "object": "file", "deleted": True}


@router.post("/batches", openapi_extra=takes(BatchRequest), response_model_exclude_none=True)
async def create_batch(request: Request, services: Server, caller: Anyone) -> Batch:
    body = parse_json(BatchRequest, await request.body())
    if body.endpoint not in REQUESTS:
        message = f"A batch cannot call {body.endpoint!r:.80}."
        raise ModelyardError(Code.INVALID_REQUEST, message, f"Use one of {', '.join(REQUESTS)}.")
    services.quotas.admit(caller)
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    return await services.database.write(
        lambda session: records.to_batch(lifecycle.create(session, body, caller, is_retry=is_retry))
    )


@router.get("/batches")
async def list_batches(
    services: Server,
    caller: Anyone,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Json:
    def read(session: Session) -> Json:
        last = files.find(session, BatchRow, after, caller) if after else None
        rows, has_more = files.page(session, files.owned(BatchRow, caller), BatchRow, last, limit)
        return _page(list(map(records.to_batch, rows)), has_more)

    return await services.database.read(read)


@router.get("/batches/{id}", response_model_exclude_none=True)
async def show_batch(id: str, services: Server, caller: Anyone) -> Batch:
    return await services.database.read(
        lambda s: records.to_batch(files.find(s, BatchRow, id, caller))
    )


@router.post("/batches/{id}/cancel", response_model_exclude_none=True)
async def cancel_batch(id: str, services: Server, caller: Anyone) -> Batch:
    """Cancel a batch. Requests that have finished keep their results."""
    return await services.database.write(
        lambda session: records.to_batch(
            lifecycle.cancel(files.find(session, BatchRow, id, caller))
        )
    )


def _page(items: Sequence[Batch | StoredFile], has_more: bool) -> Json:
    data = [item.model_dump(exclude_none=True) for item in items]
    cursors = {"first_id": items[0].id if items else "", "last_id": items[-1].id if items else ""}
    return {"object": "list", "data": data, **cursors, "has_more": has_more}
