"""Streams a multipart upload to disk."""

import asyncio
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.batches import FILE_LIMITS, MAX_FILE_BYTES
from modelyard.server.parameters import services_of

_MAX_FIELD_BYTES = 10_000
_FORM_HINT = "Send the parts `file` and `purpose`, as multipart/form-data."


async def receive_upload(request: Request, draft: Path) -> dict[str, str]:
    """Write the part `file` to `draft`, and return its `filename` and the other parts.

    This counts as one request against the caller's rate limit.
    """
    if request.user.is_ephemeral:
        raise ModelyardError(Code.FORBIDDEN, "A flow cannot store files.", "Call its models.")
    services_of(request).quotas.admit(request.user)
    boundary = parse_options_header(request.headers.get("content-type"))[1].get(b"boundary", b"-")
    try:
        with await asyncio.to_thread(draft.open, "wb") as file:
            parser = MultipartParser(boundary, (parts := _FormReceiver(file)).callbacks())
            async for chunk in request.stream():
                await asyncio.to_thread(parser.write, chunk)
    except FormParserError:
        raise ModelyardError(
            Code.INVALID_REQUEST, "The body is not a multipart form.", _FORM_HINT
        ) from None
    except OSError as error:
        raise ModelyardError(
            Code.DOES_NOT_FIT,
            f"The file cannot be stored: {error.strerror}.",
            "Free some disk space.",
        ) from None
    if not parts.has_ended or parts.filename is None:
        raise ModelyardError(
            Code.INVALID_REQUEST, "The body does not contain a complete file.", _FORM_HINT
        )
    return {
        name: value.decode(errors="replace").replace("\0", "")
        for name, value in (parts.fields | {"filename": parts.filename}).items()
    }


class _FormReceiver:
    def __init__(self, file: BinaryIO) -> None:
        self.fields: dict[str, bytes] = {}
        self.filename: bytes | None = None
        self.has_ended = False
        self._file, self._part_name, self._header, self._field_bytes = file, "", b"", 0

    def callbacks(self) -> Any:
        return {
            "on_header_value": self._on_header_value,
            "on_header_end": self._on_header_end,
            "on_part_data": self._on_part_data,
            "on_end": lambda: setattr(self, "has_ended", True),
        }

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header += self._count_field_bytes(data[start:end])

    def _on_header_end(self) -> None:
        (kind, options), self._header = parse_options_header(self._header), b""
        if kind != b"form-data":
            return
        self._part_name = options.get(b"name", b"").decode(errors="replace")
        if self._part_name != "file":
            self.fields[self._part_name] = b""  # The parser reports no data for an empty part.
        elif self.filename is None:
            self.filename = options.get(b"filename", b"upload")[:255]
        else:
            message = "The form has more than one file."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Upload one file at a time.")

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._part_name != "file":
            chunk = self._count_field_bytes(data[start:end])
            self.fields[self._part_name] = self.fields.get(self._part_name, b"") + chunk
        elif self._file.tell() + end - start > MAX_FILE_BYTES:
            raise ModelyardError(Code.TOO_LARGE, FILE_LIMITS, "Split the file.")
        else:
            self._file.write(data[start:end])

    def _count_field_bytes(self, data: bytes) -> bytes:
        self._field_bytes += len(data)
        if self._field_bytes > _MAX_FIELD_BYTES:
            raise ModelyardError(Code.TOO_LARGE, "The form's other parts are too long.", _FORM_HINT)
        return data
