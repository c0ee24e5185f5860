"""The work of `batch run`.

The command keeps no local state. It finds the batches to resume by a digest of its requests and
output path, which it stores in each batch's metadata.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelyard.cli.connection import Connection
from modelyard.cli.output import tell
from modelyard.cli.render.batches import follow_batch, print_requests_by_worker
from modelyard.client.answer_files import AnswerFile, require_usable_output_path
from modelyard.client.request_files import require_within_limit, write_requests
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import sha256_of
from modelyard.core.validation import require_known
from modelyard.schemas.batches import ENDED, Batch
from modelyard.serving.protocol.registry import REQUESTS

_CANCELLABLE = ("validating", "in_progress")
_MAX_ERRORS_SHOWN = 5


def run_batch(
    source: Path,
    output: Path,
    model: str | None,
    overrides: Mapping[str, Any],
    worker_mode: str,
    window: str,
) -> dict[str, Any]:
    """Resume earlier batches, submit the remaining requests, and write the results to `output`."""
    require_within_limit(source)
    require_usable_output_path(output, source)
    with Connection() as connection, tempfile.TemporaryDirectory() as scratch:
        requests = Path(scratch, "requests.jsonl")
        remaining = Path(scratch, source.absolute().with_suffix(".jsonl").name + ".left")
        endpoint = write_requests(
            source, requests, model, overrides, connection.client.serving, list(REQUESTS)
        )
        require_known(REQUESTS[endpoint], overrides)
        run_id = digest_of(sha256_of(requests), str(output.resolve()))
        answers = AnswerFile(requests, Path(scratch, "answers"))
        earlier = connection.call(
            lambda client: [b for b in client.batches.all() if b.metadata.get("run") == run_id]
        )
        batches = [batch for batch in reversed(earlier) if batch.status != "failed"]
        is_resuming = False
        for batch in batches:
            tell(f"Resuming from {batch.id}.")
            if batch.status in _CANCELLABLE and batch.metadata.get("workers") != worker_mode:
                tell(
                    "It used different worker options, so the remaining requests go in a new batch."
                )
                connection.client.batches.cancel(batch.id)
            elif batch.status not in ENDED:
                is_resuming = True
            _collect_results(connection, batch, answers)
        if not is_resuming and answers.write_unanswered(remaining):
            metadata = {"run": run_id, "name": source.name[:512], "workers": worker_mode}
            batch = connection.client.batches.create(
                remaining, endpoint, window=window, metadata=metadata
            )
            batches.append(batch)
            _collect_results(connection, batch, answers)
        answers.write(output, source)
    return {"output": str(output), "batches": [batch.id for batch in batches], **answers.counts()}


def _collect_results(connection: Connection, batch: Batch, answers: AnswerFile) -> None:
    """Wait for the batch to end, and add its results to `answers`."""
    batch = follow_batch(connection, batch)
    errors = [e.message for e in batch.errors.data[:_MAX_ERRORS_SHOWN]] if batch.errors else []
    if batch.status == "failed":
        raise ModelyardError(Code.INVALID_FILE, f"{batch.id} failed. {' '.join(errors)}")
    for message in errors:
        tell(message)
    if batch.metadata.get("workers") != "false":
        print_requests_by_worker(connection.client.batches.units(batch.id))
    for id in filter(None, (batch.output_file_id, batch.error_file_id)):
        try:
            connection.client.batches.download(id, answers.file)
        except ModelyardError as error:
            # If the file was deleted or has expired, its requests are submitted again.
            if not error.is_a(Code.NOT_FOUND):
                raise
    answers.take_in()
