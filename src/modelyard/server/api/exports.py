"""The API for exporting a release: a plan that lists its files, and resumable downloads."""

import re
from typing import Annotated

from fastapi import Header
from fastapi.responses import Response, StreamingResponse

from modelyard.pipeline import export
from modelyard.schemas.export import ExportPlan
from modelyard.server.api.routing import management_router
from modelyard.server.parameters import Server

router = management_router()

_BYTE_RANGE = re.compile(r"bytes=([0-9]{1,18})-([0-9]{0,18})")


@router.get("/releases/{ref}/export")
async def plan_export(ref: str, services: Server) -> ExportPlan:
    """List the exported files with their checksums. Download those that are not in `texts`."""
    return await export.plan_export(services, ref)


@router.get("/releases/{ref}/export/{name}", response_class=StreamingResponse)
async def download_exported_file(
    ref: str, name: str, services: Server, range: Annotated[str, Header()] = ""
) -> Response:
    """Send an exported file, or the one range of it that `Range: bytes=FIRST-[LAST]` asks for."""
    download = await export.find_download(services, ref, name)
    start, stop = 0, (size := download.copy.size)
    headers = {"Accept-Ranges": "bytes"}
    if asked := _BYTE_RANGE.fullmatch(range):  # HTTP lets a server answer any other in full.
        start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
        if start >= stop:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    return StreamingResponse(
        download.blocks(start, stop),
        status_code=206 if asked else 200,
        headers=headers | {"Content-Length": str(stop - start)},
        media_type="application/octet-stream",
    )
