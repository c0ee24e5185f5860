"""Merging the results of one or more batches into a JSON Lines or CSV file, in request order."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from modelyard.client.datasets import read_rows
from modelyard.client.datasets.columns import PART_COLUMNS, PROMPT_COLUMNS
from modelyard.client.datasets.records import is_table
from modelyard.client.request_files import custom_id_for
from modelyard.core.files import writing
from modelyard.core.record_files import invalid
from modelyard.core.text import as_cell
from modelyard.schemas.images import abbreviated

_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".tsv", ".parquet")
_RESULTS_FIRST_LINE = re.compile(rb'\W*custom_id\W+input\W+output|\{.*"custom_id".*"response"')
_COLUMNS = ("custom_id", "input", "output", "error", "finish_reason", "release")
_REJECTED = (400, 413)  # Retrying a request with one of these statuses would not help.


class AnswerFile:
    """An index of each request's latest result in `file`, to which batch outputs are appended."""

    def __init__(self, requests: Path, file: Path) -> None:
        self.file, self._requests, self._indexed_bytes = file, requests, 0
        self._index: dict[str, tuple[int, int | None]] = {}  # Byte offset and HTTP status.
        file.touch()

    def take_in(self) -> None:
        """Index the lines that were appended since the last call."""
        with self.file.open("rb") as stream:
            stream.seek(self._indexed_bytes)
            for text in stream:
                result = json.loads(text)
                status = (result["response"] or {}).get("status_code")
                self._index[result["custom_id"]] = self._indexed_bytes, status
                self._indexed_bytes += len(text)

    def counts(self) -> dict[str, int]:
        """Count results by outcome. Only the unanswered ones are worth retrying."""
        statuses = [status for _, status in self._index.values()]
        answered = statuses.count(200)
        refused = sum(status in _REJECTED for status in statuses)
        return {
            "answered": answered,
            "refused": refused,
            "unanswered": len(statuses) - answered - refused,
        }

    def write_unanswered(self, to: Path) -> int:
        """Write the requests that are worth retrying to `to`, and return their number."""
        count = 0
        with self._requests.open("rb") as requests, to.open("wb") as file:
            for text in requests:
                _, status = self._index.get(json.loads(text)["custom_id"], (0, None))
                if status != 200 and status not in _REJECTED:
                    file.write(text)
                    count += 1
        return count

    def write(self, output: Path, source: Path) -> None:
        with writing(output) as file:
            if output.suffix.lower() == ".csv":
                pairs = self._requests_with_results()
                rows = (answer_row(request, json.loads(result)) for request, result in pairs)
                write_csv(file, _join_with_source(rows, source) if is_table(source) else rows)
            else:
                file.writelines(result for _, result in self._requests_with_results())

    def _requests_with_results(self) -> Iterator[tuple[Any, str]]:
        with self._requests.open("rb") as requests, self.file.open("rb") as results:
            for request in map(json.loads, requests):
                if entry := self._index.get(request["custom_id"]):
                    results.seek(entry[0])
                    yield request, results.readline().decode()


def require_usable_output_path(output: Path, source: Path) -> None:
    """Raise an error unless `output` is a new file, an empty one, or earlier results."""
    if output.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise invalid(
            f"Results cannot be written as {output.suffix}.", "Use a .csv or .jsonl file."
        )
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise invalid(f"Cannot write {output}.", "Choose a file in a folder that exists.")
    if output.is_file():
        with output.open("rb") as file:
            start = file.readline(1000)
        if output.resolve() == source.resolve() or (start and not _RESULTS_FIRST_LINE.match(start)):
            raise invalid(f"{output} holds something other than answers.", "Choose a new file.")


def write_csv(file: TextIO, rows: Iterator[dict[str, str]]) -> None:
    first = next(rows, dict.fromkeys(_COLUMNS, ""))
    file.write("\ufeff")  # The byte-order mark tells Excel that this is UTF-8.
    table = csv.writer(file, quoting=csv.QUOTE_ALL)
    table.writerow(map(as_cell, first))
    table.writerows(map(as_cell, row.values()) for row in chain([first], rows))


def _join_with_source(rows: Iterator[dict[str, str]], source: Path) -> Iterator[dict[str, str]]:
    """Yield a row for each of the source's rows, with its extra columns appended."""
    next_row = next(rows, None)
    for given in read_rows(source):
        id = custom_id_for(given)
        if given.prompt and next_row and next_row["custom_id"] == id:
            row, next_row = next_row, next(rows, None)
        else:
            error = "It was not answered." if given.prompt else "It has no prompt."
            row = dict.fromkeys(_COLUMNS, "") | {"custom_id": id, "error": error}
        omitted = "", "custom_id", _column_shown_as_input(given.record)
        yield row | {
            f"given_{name}" if name in _COLUMNS else name: cell
            for name, cell in given.record.items()
            if name not in omitted
        }


def _column_shown_as_input(names: Collection[str]) -> str:
    """Return the table's prompt column, or "" if it has several that a prompt can come from."""
    candidates = {*PROMPT_COLUMNS, *PART_COLUMNS}.intersection(names)
    return candidates.pop() if len(candidates) == 1 else ""


def answer_row(request: Any, result: Any) -> dict[str, str]:
    """Return a request line and its result line as the cells of one row of a table."""
    sent, body = request["body"], (result["response"] or {}).get("body", result)
    prompt = next((sent[k] for k in ("messages", "prompt", "input", "query") if k in sent), "")
    if isinstance(prompt, list) and prompt and isinstance(last := prompt[-1], dict):
        roles = [message.get("role") for message in prompt[:-1] if isinstance(message, dict)]
        prompt = last.get("content", prompt) if roles in ([], ["system"]) else prompt
    items = body.get("choices") or body.get("data") or body.get("results") or ()
    outputs = [_main_output(each) for each in items] or _block_outputs(body)
    cells = (
        request["custom_id"],
        abbreviated(prompt),
        outputs[0] if len(outputs) == 1 else outputs or "",
        (body.get("error") or {}).get("message", ""),
        ", ".join(each["finish_reason"] for each in items if each.get("finish_reason")),
        sent["model"],
    )
    return dict(zip(_COLUMNS, map(_as_text, cells), strict=True))


def _as_text(cell: Any) -> str:
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text.encode(errors="replace").decode()


def _main_output(item: dict[str, Any]) -> Any:
    """Return the main output of one choice or result."""
    if message := item.get("message"):
        return message.get("tool_calls") or message["content"]
    return next(
        (item[key] for key in ("text", "label", "entities", "embedding") if key in item), item
    )


def _block_outputs(body: dict[str, Any]) -> list[Any]:
    """Return the texts and tool calls of a reply from the Messages or the Responses API."""
    items = body.get("content") or body.get("output") or ()
    answers = (item for item in items if item["type"] not in ("thinking", "reasoning"))
    return [part.get("text", part) for item in answers for part in item.get("content") or [item]]
