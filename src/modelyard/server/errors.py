"""Turns errors into HTTP responses, in the shape that each route's clients expect."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Scope

from modelyard.core.errors import Code, ModelyardError, as_known_error
from modelyard.core.validation import explain
from modelyard.server.web import advice
from modelyard.server.web.rendering import error_page
from modelyard.serving.protocol.base import error_body
from modelyard.serving.protocol.registry import dialect_of


def error_response(error: ModelyardError, scope: Scope, status: int | None = None) -> Response:
    path, status = scope["path"], status or error.http_status
    if record := scope.get("record"):
        record.error = error.code
    if path.startswith("/ui/"):
        return error_page(error, scope, status)
    if scope.get("is_from_page"):
        error = advice.adapt(error, scope.get("user"))
    headers = {}
    if status in (429, 503):
        headers["Retry-After"] = str(error.retry_after)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if kind := dialect_of(path, Headers(scope=scope)):
        body = kind.render_error(error)
    elif path.startswith("/v2"):  # the Open Inference Protocol requires a string
        body = {"error": str(error), "code": error.code}
    else:
        body = error_body(error, hint_in_message=path.startswith("/v1/"))
    return JSONResponse(body, status, headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(ModelyardError)
    async def on_known_error(request: Request, error: ModelyardError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(RequestValidationError)
    async def on_invalid_request(request: Request, error: RequestValidationError) -> Response:
        problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()]
        body = request.scope["route"].body_field
        model = body.field_info.annotation if body else None
        known = model if isinstance(model, type) and issubclass(model, BaseModel) else BaseModel
        return await on_known_error(request, explain(known, problems, Code.INVALID_REQUEST))

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        code = Code.NOT_FOUND if error.status_code == 404 else Code.INVALID_REQUEST
        message = f"{request.method} {request.url.path:.200}: {error.detail}."
        problem = ModelyardError(code, message, "/openapi.json lists the routes.")
        response = error_response(problem, request.scope, error.status_code)
        response.headers.update(error.headers or {})  # such as a 405's Allow
        return response

    @app.exception_handler(ClientDisconnect)
    async def on_disconnect(request: Request, error: ClientDisconnect) -> Response:
        problem = ModelyardError(Code.CLIENT_LEFT, "The client disconnected.")
        return await on_known_error(request, problem)

    @app.exception_handler(OSError)
    async def on_os_error(request: Request, error: OSError) -> Response:
        if not (known := as_known_error(error)):
            raise error
        return await on_known_error(request, known)

    @app.exception_handler(Exception)
    async def on_unexpected_error(request: Request, error: Exception) -> Response:
        problem = ModelyardError(
            Code.INTERNAL,
            f"The server hit an internal error: {type(error).__name__}.",
            "Its log has the traceback.",
        )
        return error_response(problem, request.scope)
