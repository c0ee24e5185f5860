"""A batch's results beside their requests, for a preview or a CSV file."""

import heapq
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from modelyard.client.answer_files import answer_row
from modelyard.core.record_files import json_lines
from modelyard.storage.tables.batches import BatchRow, RequestRow

AnswerRow = dict[str, str]  # It has the columns of `modelyard batch run`'s CSV file.


def so_far(session: Session, batch: BatchRow, limit: int, *, errors: bool) -> list[AnswerRow]:
    """Return the first answers, or the first errors, of a batch that has no files yet."""
    columns = RequestRow.custom_id, RequestRow.body, RequestRow.answer
    query = select(*columns).filter_by(batch_id=batch.id).order_by(RequestRow.line).limit(limit)
    query = query.where(RequestRow.status != 200 if errors else RequestRow.status == 200)
    return [
        answer_row({"custom_id": id, "body": body}, {"response": {"body": answer}})
        for id, body, answer in (
            [json.loads(str(text)) for text in row] for row in session.execute(query)
        )
    ]


def from_files(
    requests: Path | None, results: list[Path], limit: int | None = None
) -> Iterator[AnswerRow]:
    """Yield the results in the order of the requests. If those are gone, inputs are left empty."""
    merged = heapq.merge(*(_with_requests(requests, file) for file in results), key=lambda x: x[0])
    return (answer_row(request, result) for _, request, result in islice(merged, limit))


def _with_requests(requests: Path | None, results: Path) -> Iterator[tuple[int, Any, Any]]:
    """Join two files that are in the same order, where `results` may skip some requests."""
    lines = json_lines(requests) if requests else iter(())
    with results.open("rb") as file:
        for result in map(json.loads, file):
            id = result["custom_id"]
            unknown = 0, {"custom_id": id, "body": {"model": ""}}
            yield *next((pair for pair in lines if pair[1]["custom_id"] == id), unknown), result
