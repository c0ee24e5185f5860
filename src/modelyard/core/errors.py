"""The project's one error type. Its code determines the HTTP status and the exit status."""

import errno
from enum import Enum
from typing import Any, Self

CHECK_FAILED, WRONG_INPUT, MACHINE_FAILED = 1, 2, 3


class Code(Enum):
    """Every error code, as (name on the wire, HTTP status, exit status)."""

    FLOW_FAILED = "flow_failed", 500, CHECK_FAILED
    CHECK_FAILED = "check_failed", 422, CHECK_FAILED

    INVALID_REQUEST = "invalid_request", 400, WRONG_INPUT
    INVALID_SPEC = "invalid_spec", 400, WRONG_INPUT
    INVALID_SETTINGS = "invalid_settings", 400, WRONG_INPUT
    INVALID_FILE = "invalid_file", 400, WRONG_INPUT
    INVALID_CHECKPOINT = "invalid_checkpoint", 400, WRONG_INPUT
    UNSUPPORTED = "unsupported", 400, WRONG_INPUT
    TOOL_MISSING = "tool_missing", 400, WRONG_INPUT
    CONTEXT_EXCEEDED = "context_length_exceeded", 400, WRONG_INPUT
    UNAUTHORIZED = "invalid_api_key", 401, WRONG_INPUT
    FORBIDDEN = "forbidden", 403, WRONG_INPUT
    NOT_FOUND = "not_found", 404, WRONG_INPUT
    SOURCE_NOT_FOUND = "source_not_found", 404, WRONG_INPUT
    MODEL_NOT_FOUND = "model_not_found", 404, WRONG_INPUT
    CONFLICT = "conflict", 409, WRONG_INPUT
    TOO_LARGE = "too_large", 413, WRONG_INPUT

    OVERLOADED = "overloaded", 429, MACHINE_FAILED
    RATE_LIMITED = "rate_limit_exceeded", 429, MACHINE_FAILED
    CLIENT_LEFT = "client_left", 499, MACHINE_FAILED
    INTERNAL = "internal_error", 500, MACHINE_FAILED
    JOB_FAILED = "job_failed", 500, MACHINE_FAILED
    CANCELLED = "cancelled", 500, MACHINE_FAILED
    ENGINE_FAILED = "engine_failed", 502, MACHINE_FAILED
    NETWORK_FAILED = "network_failed", 502, MACHINE_FAILED
    UNAVAILABLE = "unavailable", 503, MACHINE_FAILED
    UNREACHABLE = "server_unreachable", 503, MACHINE_FAILED
    DOES_NOT_FIT = "does_not_fit", 507, MACHINE_FAILED

    def __init__(self, text: str, http_status: int, exit_status: int) -> None:
        self.text = text
        self.http_status = http_status
        self.exit_status = exit_status


_BY_TEXT = {code.text: code for code in Code}


class ModelyardError(Exception):
    """An error with a `message`, a `hint` on how to fix it, and a stable `code`.

    `param` names the request's field that is at fault, if there is one.
    """

    retry_after = 1  # In seconds, for errors that are worth retrying.

    def __init__(
        self, code: Code | str, message: str, hint: str = "", *, param: str | None = None
    ) -> None:
        super().__init__(code, message, hint)
        # A newer server may send a code that this version does not know.
        known = code if isinstance(code, Code) else _BY_TEXT.get(code, Code.INTERNAL)
        self.code = code.text if isinstance(code, Code) else code
        self.message = message
        self.hint = hint
        self.param = param
        self.http_status = known.http_status
        self.exit_status = known.exit_status

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()

    def is_a(self, *codes: Code) -> bool:
        return any(self.code == code.text for code in codes)

    def to_json(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message, "hint": self.hint}

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(body["code"], body["message"], body.get("hint") or "")


class OverloadedError(ModelyardError):
    """A model that a flow called has a full queue. Retry after `retry_after` seconds."""


def as_known_error(error: Exception) -> ModelyardError | None:
    """Return the user-facing form of `error`, or None if it is a bug. A full disk is not a bug."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        hint = "Free some space, for example with `modelyard gc`, and retry."
        return ModelyardError(Code.DOES_NOT_FIT, "The disk is full.", hint)
    return error if isinstance(error, ModelyardError) else None
