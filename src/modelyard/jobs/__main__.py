"""The entry point of a job: read its spec, run it with progress reports, and write its outcome."""

import json
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError, as_known_error
from modelyard.core.interpreter import collect_garbage_rarely
from modelyard.core.processes import enable_stack_dumps
from modelyard.jobs.specs import JOB_SPECS, JobOutcome, JobPaths, JobProgress
from modelyard.schemas.release import Problem
from modelyard.storage.stores import store_at


class _ProgressPrinter:
    def __init__(self) -> None:
        self._last = 0.0

    def __call__(self, share: float, detail: str) -> None:
        if time.monotonic() - self._last > 0.1:
            self._last = time.monotonic()
            print(JobProgress(progress=share, detail=detail).model_dump_json(), flush=True)


def main(kind: str, input: str, output: str) -> int:
    collect_garbage_rarely()
    enable_stack_dumps()
    store = store_at(Path(), input.rpartition("work/")[0] if input.startswith("s3://") else None)
    payload = json.loads(store.read_work(Path(input)) or b"")
    job = JOB_SPECS[kind].model_validate(payload["order"])
    paths = JobPaths(**payload["place"])
    paths.store, paths.work = paths.store.absolute(), paths.work.absolute()
    paths.work.mkdir(parents=True, exist_ok=True)
    outcome: JobOutcome[Any] = JobOutcome[job.result]()  # type: ignore[name-defined]
    try:
        outcome.result = import_module(f"modelyard.jobs.{kind}").run(job, paths, _ProgressPrinter())
    except Exception as error:
        outcome.error = Problem.of(_as_job_error(kind, error))
    outcome.peak_memory = machine.peak_memory()
    store.write_work(Path(output), outcome.model_dump_json())
    return 1 if outcome.error else 0


def _as_job_error(kind: str, error: Exception) -> ModelyardError:
    if known := as_known_error(error):
        return known
    traceback.print_exc()
    first_line = str(error).strip().partition("\n")[0]
    return ModelyardError(
        Code.JOB_FAILED,
        f"The {kind} job failed: {type(error).__name__}: {first_line:.300}",
        "`modelyard logs` has the traceback.",
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
