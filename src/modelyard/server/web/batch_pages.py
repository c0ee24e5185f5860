"""The pages for batches: starting one, its progress, its answers and its attempts."""

import asyncio
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.background import BackgroundTask

from modelyard.batches import answers, files, records
from modelyard.batches.progress import progress_of
from modelyard.client.answer_files import write_csv
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.pipeline.services import Services
from modelyard.schemas.keys import Caller
from modelyard.server.gateway.batches import cancel_batch
from modelyard.server.parameters import Anyone, Number, Server
from modelyard.server.web import batch_form
from modelyard.server.web.rendering import page, redirect
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import AttemptRow, BatchRow, FileRow, UnitRow

router = APIRouter(prefix="/ui/batches")

_PAGE_SIZE = 50
_PREVIEW_ROWS = 10


@router.get("")
async def list_batches(
    request: Request, services: Server, caller: Anyone, after: str | None = None
) -> Response:
    return await _list_page(request, services, caller, after)


@router.post("")
async def start_batch(request: Request, services: Server, caller: Anyone) -> Response:
    form: dict[str, str] = {}
    try:
        return redirect(f"/ui/batches/{await batch_form.submit(request, services, caller, form)}")
    except ModelyardError as error:
        return await _list_page(request, services, caller, form=form, error=error)


@router.get("/{id}")
async def show_batch(
    id: str, request: Request, services: Server, caller: Anyone, after: Number = 0
) -> Response:
    def read(session: Session) -> dict[str, Any]:
        row = files.find(session, BatchRow, id, caller)
        units = records.units(session, row, after, _PAGE_SIZE + 1)
        values = {
            "progress": (progress := progress_of(session, row)),
            "units": units[:_PAGE_SIZE],
            "more": len(units) > _PAGE_SIZE,
            "stored": _stored_files(session, row),
        }
        if progress.has_ended:  # Its preview comes from its files.
            return values
        return values | {
            "answers": answers.so_far(session, row, _PREVIEW_ROWS, errors=False),
            "errors": answers.so_far(session, row, _PREVIEW_ROWS, errors=True),
        }

    def preview(stored: dict[str, str]) -> dict[str, Any]:
        paths = _fetch(services, stored)
        return {
            kind: list(answers.from_files(paths.get("input"), [paths[kind]], _PREVIEW_ROWS))
            if kind in paths
            else []
            for kind in ("answers", "errors")
        }

    values = await services.database.read(read)
    if values["progress"].has_ended:
        values |= await run_in_lane("batch file", preview, values["stored"])
    return page(request.scope, "batch", **values)


@router.get("/{id}/answers.csv")
async def download_csv(id: str, services: Server, caller: Anyone) -> Response:
    """Send one row for each request, with its input and its answer or its error."""

    def read(session: Session) -> dict[str, str]:
        stored = _stored_files(session, row := files.find(session, BatchRow, id, caller))
        written = {row.output_file, row.error_file} - {None}
        if not (written and written <= set(stored.values())):
            hint = "A batch has results once it ends, until its files are deleted or expire."
            raise ModelyardError(Code.NOT_FOUND, "The batch's results are not available.", hint)
        return stored

    def write(stored: dict[str, str], draft: Path) -> None:
        paths = _fetch(services, stored)
        with draft.open("w", encoding="utf-8", newline="") as file:
            write_csv(file, answers.from_files(paths.pop("input", None), list(paths.values())))

    stored = await services.database.read(read)
    draft = await asyncio.to_thread(services.store.files.draft)
    await run_in_lane("batch file", write, stored, draft)
    return FileResponse(draft, filename=f"{id}.csv", background=BackgroundTask(draft.unlink))


@router.post("/{id}/cancel")
async def cancel(id: str, services: Server, caller: Anyone) -> Response:
    return redirect(f"/ui/batches/{(await cancel_batch(id, services, caller)).id}")


@router.get("/{id}/attempts/{number}")
async def show_attempt(
    id: str, number: Number, request: Request, services: Server, caller: Anyone
) -> Response:
    def read(session: Session) -> Any:
        query = select(AttemptRow).filter_by(id=number).join(UnitRow)
        batch = files.find(session, BatchRow, id, caller)
        if not (row := session.scalar(query.filter_by(batch_id=batch.id))):
            raise ModelyardError(
                Code.NOT_FOUND,
                "The batch has no such attempt.",
                "The batch's page lists its attempts.",
            )
        return records.to_attempt(row)

    return page(request.scope, "attempt", attempt=await services.database.read(read))


async def _list_page(
    request: Request,
    services: Services,
    caller: Caller,
    after: str | None = None,
    form: dict[str, str] | None = None,
    error: ModelyardError | None = None,
) -> Response:
    def read(session: Session) -> dict[str, Any]:
        last = files.find(session, BatchRow, after, caller) if after else None
        rows, more = files.page(session, files.owned(BatchRow, caller), BatchRow, last, _PAGE_SIZE)
        return {"batches": [progress_of(session, row) for row in rows], "more": more}

    values = await services.database.read(read) | {"form": form or {}, "error": error}
    names = sorted(await batch_form.usable_routes(services, caller), key=lambda n: (":" in n, n))
    return page(
        request.scope, "batches", error.http_status if error else 200, names=names, **values
    )


def _stored_files(session: Session, row: BatchRow) -> dict[str, str]:
    """Return the ids of the batch's files that have not been deleted or expired, by kind."""
    ids = {"input": row.asked.input_file_id, "answers": row.output_file, "errors": row.error_file}
    query = select(FileRow.name).where(FileRow.name.in_(ids.values()), FileRow.expires_at > now())
    stored = set(session.scalars(query))
    return {kind: id for kind, id in ids.items() if id and id in stored}


def _fetch(services: Services, stored: dict[str, str]) -> dict[str, Path]:
    return {kind: services.store.files.fetch(id) for kind, id in stored.items()}
