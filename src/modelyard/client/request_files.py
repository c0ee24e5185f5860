"""Converting a user's file of requests or prompts to batch input, one record at a time."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from modelyard.client.datasets import read_dataset
from modelyard.client.datasets.records import read_records
from modelyard.client.datasets.rows import DatasetRow
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.record_files import invalid
from modelyard.schemas import batches
from modelyard.schemas.batch_lines import LineRules
from modelyard.schemas.images import INPUT_HINT, input_mismatch
from modelyard.schemas.tasks import ROUTES, Task

ResolveRef = Callable[[str], tuple[str, Any]]  # Maps a ref to its release and task.
_MAX_REPORTED_ERRORS = 5


def require_within_limit(file: Path) -> None:
    if file.is_file() and file.stat().st_size > batches.MAX_FILE_BYTES:
        raise ModelyardError(
            Code.TOO_LARGE, f"{file} is too large. {batches.FILE_LIMITS}", "Split it."
        )


def write_requests(
    source: Path,
    to: Path,
    model: str | None,
    keys: Mapping[str, Any],
    resolve: ResolveRef,
    endpoints: Sequence[str],
) -> str:
    """Write `source` to `to` as validated batch requests, and return their endpoint.

    Each request is pinned to a release, and `keys` are defaults for its body.
    """
    resolve = cache(resolve)
    if not (start := next(read_records(source), None)):
        raise invalid(f"{source}: It holds no request.", "Nothing was sent.")
    are_requests = _is_request(first := start[1])
    endpoint = _choose_endpoint(first if are_requests else {}, model, resolve, source, endpoints)
    records: Iterator[tuple[int, Any]]
    if are_requests:
        records = ((line, record) for line, record, _ in read_records(source))
    else:
        task = resolve(str(model))[1]
        records = ((row.line, _build_request(row, task)) for row in read_dataset(source))
    rules, errors, written = LineRules(endpoint), list[str](), 0
    with to.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for line, record in records:
            if isinstance(record, dict) and isinstance(body := record.get("body"), dict):
                name = model or body.get("model")
                record["body"] = {
                    **keys,
                    **body,
                    "model": resolve(name)[0] if isinstance(name, str) else None,
                }
            if error := rules.check(line, record):
                errors.append(error.message)
                if rules.is_past_limit or len(errors) == _MAX_REPORTED_ERRORS:
                    break
            text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
            written += file.write(f"{text}\n")
            if written > batches.MAX_FILE_BYTES:  # A small file may name many images.
                break
    if errors or not to.stat().st_size:
        raise invalid(
            f"{source}: {' '.join(errors) or 'It holds no request.'}", "Nothing was sent."
        )
    if to.stat().st_size > batches.MAX_FILE_BYTES:
        raise ModelyardError(
            Code.TOO_LARGE,
            f"{source} is too large once converted to requests. {batches.FILE_LIMITS}",
            "Split it.",
        )
    return endpoint


def custom_id_for(row: DatasetRow) -> str:
    """Return a row's own ID, or else its position in the file."""
    return str(row.number if (id := row.get("custom_id", "id")) is None else id)


def _is_request(record: Any) -> bool:
    """Return whether a record is a request line. A dataset may have text under `body` too."""
    has_body = isinstance(record, dict) and "body" in record
    return has_body and (not isinstance(record["body"], str) or "method" in record)


def _choose_endpoint(
    first: dict[str, Any],
    model: str | None,
    resolve: ResolveRef,
    source: Path,
    known: Sequence[str],
) -> str:
    if not (url := first.get("url")):
        body = first.get("body")
        if not (name := model or (isinstance(body, dict) and body.get("model"))):
            raise ModelyardError(Code.INVALID_REQUEST, f"{source} names no model.", "Give --model.")
        url = ROUTES[resolve(str(name))[1]]
    if url not in known:
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"Batches do not support {url!s:.80}.",
            f"The supported endpoints are {', '.join(known)}.",
        )
    return str(url)


def _build_request(row: DatasetRow, task: Task) -> dict[str, Any]:
    if problem := input_mismatch(row.prompt, task):
        raise row.error(problem, INPUT_HINT)
    endpoint = ROUTES[task]
    body: dict[str, Any]
    if endpoint == ROUTES["rerank"]:
        if not (ranking := row.take_ranking()):
            hint = "Give both, with the documents as a JSON list."
            raise row.error("lacks a query or its documents", hint)
        body = {"query": ranking[0], "documents": ranking[1]}
    elif endpoint == ROUTES["chat"]:
        is_text = isinstance(row.prompt, str)
        body = {"messages": [{"role": "user", "content": row.prompt}] if is_text else row.prompt}
        if _offers_tools(row):
            body["tools"] = row.take("tools")
    else:
        body = {"prompt" if endpoint == ROUTES["completion"] else "input": row.text_prompt()}
    return {"custom_id": custom_id_for(row), "method": "POST", "url": endpoint, "body": body}


def _offers_tools(row: DatasetRow) -> bool:
    """Return whether `tools` is in OpenAI's format, rather than a column of the user's own."""
    tools = row.get_list("tools")
    return bool(tools) and all(isinstance(tool, dict) and "function" in tool for tool in tools)
