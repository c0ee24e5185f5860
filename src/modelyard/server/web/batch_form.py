"""Starts a batch from a file that a browser uploads, as `modelyard batch run` would."""

import asyncio
from pathlib import Path

from fastapi import Request
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from modelyard.batches import files, lifecycle
from modelyard.client.request_files import write_requests
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.core.validation import parse
from modelyard.pipeline.services import Services
from modelyard.schemas.batches import FILE_SECONDS, BatchRequest
from modelyard.schemas.keys import Caller
from modelyard.schemas.tasks import ROUTES
from modelyard.server.gateway.uploads import receive_upload
from modelyard.server.web.uploaded_files import read_upload
from modelyard.serving.protocol.registry import REQUESTS
from modelyard.serving.router import Route, not_serving

_MAX_METADATA_CHARACTERS = 512


class BatchForm(BaseModel):
    filename: str
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    workers: str = "false"


async def usable_routes(services: Services, caller: Caller) -> dict[str, Route]:
    routes = (await services.router.routes(caller)).items()
    return {
        name: route for name, route in routes if route.cleared and ROUTES[route.task] in REQUESTS
    }


async def submit(request: Request, services: Services, caller: Caller, sent: dict[str, str]) -> str:
    """Create the batch and return its id. The fields go into `sent`, to be shown after an error."""
    store, routes = services.store.files, await usable_routes(services, caller)
    upload, requests = store.draft(), store.draft()
    try:
        sent |= await receive_upload(request, upload)
        form = parse(BatchForm, {k: v for k, v in sent.items() if v}, Code.INVALID_REQUEST)
        endpoint, notices = await run_in_lane(
            "batch file", _convert, upload, requests, form, routes
        )
        name = f"{form.filename}.requests.jsonl"
        metadata = {"name": form.filename, "workers": form.workers, "notice": " ".join(notices)}
        shortened = {k: v[:_MAX_METADATA_CHARACTERS] for k, v in metadata.items() if v}
        keys = {"input_file_id": "", "endpoint": endpoint, "metadata": shortened}
        batch = parse(BatchRequest, keys, Code.INVALID_REQUEST)
        file = await asyncio.to_thread(
            files.save, store, requests, caller.name, name, "batch", FILE_SECONDS
        )
    finally:
        upload.unlink(missing_ok=True)
        requests.unlink(missing_ok=True)

    def create(session: Session) -> str:
        session.add(file)
        batch.input_file_id = file.name
        return lifecycle.create(session, batch, caller, is_retry=False).name

    return await services.database.write(create)


def _convert(
    upload: Path, requests: Path, form: BatchForm, routes: dict[str, Route]
) -> tuple[str, list[str]]:
    """Write the upload as batch requests. Return their endpoint, and notices about the file."""

    def resolve(name: str) -> tuple[str, str]:
        if name not in routes:
            raise not_serving(name, routes)
        return routes[name].release, routes[name].task

    def write(source: Path) -> str:
        keys = form.model_dump(include={"max_tokens"}, exclude_none=True)
        endpoint = write_requests(source, requests, form.model, keys, resolve, list(REQUESTS))
        if keys.keys() - REQUESTS[endpoint].model_fields.keys():
            message = f"A request to {endpoint} does not take max_tokens."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Leave “Max tokens” empty.")
        return endpoint

    with upload.open("rb") as content:
        return read_upload(content, form.filename, write)
