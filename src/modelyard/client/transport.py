"""The client's HTTP layer, which raises every failure as a `ModelyardError`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import httpx2
from pydantic import TypeAdapter, ValidationError

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.names import checked_name

T = TypeVar("T")

# The read timeout is long because a submission may make the server checksum a large folder.
_TIMEOUT = httpx2.Timeout(3600, connect=10)


def http_client(url: str, **options: Any) -> httpx2.Client:
    """Create an HTTP client for `url`. Loopback addresses never go through a proxy."""
    is_loopback = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
    return httpx2.Client(timeout=_TIMEOUT, trust_env=not is_loopback, **options)


def checked_url(url: str) -> str:
    """Validate a server's URL, and strip any trailing slash or `/v1`."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ModelyardError(
            Code.INVALID_SETTINGS,
            f"{url!r} is not a valid server URL.",
            "Write it as http://HOST:PORT.",
        )
    return url.strip().rstrip("/").removesuffix("/v1")


class Transport:
    def __init__(self, url: str, key: str | None) -> None:
        self.url, self.key = url, (key := key and key.strip())
        if key and not (key.isascii() and key.isprintable()):
            message = "The API key contains invalid characters."
            raise ModelyardError(Code.UNAUTHORIZED, message, "Copy it again.")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = http_client(url, base_url=url, headers=headers)

    def call(self, returns: type[T], method: str, path: str, **request: Any) -> T:
        """Send a request and parse its response as `returns`. Query values of None are dropped."""
        if "params" in request:
            request["params"] = {k: v for k, v in request["params"].items() if v is not None}
        try:
            response = self._http.request(method, path, **request)
        except httpx2.HTTPError as error:
            raise self._unreachable(f"does not answer ({type(error).__name__})") from None
        if not response.is_success:
            raise self._error_from(response)
        try:
            if returns is bytes:
                return cast(T, response.content)
            return TypeAdapter(returns).validate_json(response.content or b"null")
        except ValidationError:
            raise self._error_from(response) from None

    def download(
        self,
        path: str,
        file: Path,
        *,
        resume: bool = False,
        on_bytes: Callable[[int], None] = lambda count: None,
    ) -> None:
        """Append a download to `file`. With `resume`, fetch only the bytes that `file` lacks."""
        headers = {"Range": f"bytes={file.stat().st_size}-"} if resume else {}
        try:
            with self._http.stream("GET", path, headers=headers, timeout=120) as response:
                if not response.is_success:
                    response.read()
                    raise self._error_from(response)
                ignored_range = resume and response.status_code != 206  # Some proxies do.
                with file.open("wb" if ignored_range else "ab") as stream:
                    for block in response.iter_bytes():
                        on_bytes(stream.write(block))
        except httpx2.HTTPError as error:
            raise self._unreachable(f"does not answer ({type(error).__name__})") from None

    def close(self) -> None:
        self._http.close()

    def _error_from(self, response: httpx2.Response) -> ModelyardError:
        try:
            body = response.json()
            is_text = isinstance(body["error"], str)  # as the Open Inference Protocol requires
            details = {"code": body["code"], "message": body["error"]} if is_text else body["error"]
            error = ModelyardError.from_json(details)
        except (ValueError, KeyError, TypeError):
            return self._unreachable(f"returned a {response.status_code} that is not Modelyard's")
        error.message = error.message.removesuffix(error.hint).strip()  # /v1 appends the hint.
        return error

    def _unreachable(self, problem: str) -> ModelyardError:
        return ModelyardError(
            Code.UNREACHABLE,
            f"The server at {self.url} {problem}.",
            "Start it with `modelyard serve`, or check its address.",
        )


def part(name: str) -> str:
    """Return `name` if it is safe as a URL path segment, and raise an error otherwise."""
    try:
        return checked_name(name)
    except ValueError as error:
        raise ModelyardError(
            Code.INVALID_REQUEST, f"{name!r:.120} is not a valid name.", f"{error}."
        ) from None
