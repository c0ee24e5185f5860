"""A bare ONNX file as a subject, whose outputs and inner tensors are compared with a reference."""

import asyncio
import time
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx

from modelyard.checks.baseline.examples import Example
from modelyard.checks.fidelity import outputs
from modelyard.checks.fidelity.base import BaseFidelity
from modelyard.checks.subject import Subject
from modelyard.checks.workloads import TimedRequest, Timing
from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import sha256_of
from modelyard.core.progress import Progress
from modelyard.core.record_files import invalid
from modelyard.engines.onnx.session import cause_of, open_session
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.suites import Fidelity
from modelyard.schemas.tasks import Task

Arrays = dict[str, Any]


class GraphFidelity(BaseFidelity[Evidence]):
    unused_keys = ("max_kl", "prompts")

    def skip_reason(self, context: Any) -> None:
        return None

    async def measure(self, context: Any) -> Evidence:
        graph: GraphSubject = context.subject
        await graph.start()
        return graph.compare_with_reference(context.config)

    def judge(self, context: Any, measurement: Evidence) -> Evidence:
        return measurement

    def headline(self, evidence: Evidence) -> tuple[float | None, str]:
        return evidence.metrics.get("pcc"), "PCC"


class GraphSubject(Subject):
    """An ONNX session in this process. It is its own `process`, with no endpoint, spec or jobs."""

    runs_on_cpu = True

    def __init__(self, file: Path, inputs: Path, progress: Progress) -> None:
        self.progress, self.process, self.overrides = progress, self, {"fidelity": GraphFidelity()}
        self._file, self._inputs = file, _load(inputs)
        weights = sorted(file.parent.glob(f"{file.name}?data"))
        self.facts = {
            "artifact": " ".join(f"sha256:{sha256_of(each):.12}" for each in (file, *weights)),
            "inputs": f"sha256:{sha256_of(inputs):.12}",
        }
        self._session: Any = None

    @property
    def task(self) -> Task:
        return "tensor"

    async def endpoint(self) -> NoReturn:
        message = "This check needs a served model, and the case runs an ONNX file directly."
        raise ModelyardError(Code.UNSUPPORTED, message, "Leave the check out.")

    async def start(self) -> None:
        if not self._session:
            self._session = open_session(self._file, machine.cores())
            self._run(self._session, self._inputs)

    async def stop(self) -> None:
        self._session = None

    def peak_memory(self) -> int:
        return machine.peak_memory()

    async def timed_request(self, tokens: tuple[int, int] = (0, 0)) -> TimedRequest:
        await self.start()

        async def timed() -> Timing:
            started = time.perf_counter()
            await asyncio.to_thread(self._run, self._session, self._inputs)
            return Timing(time.perf_counter() - started)

        return timed

    def compare_with_reference(self, check: Fidelity) -> Evidence:
        """Compare the outputs, and only if they fail the inner tensors, which prevent fusion."""
        expected = _load(Path(check.reference or ""))
        actual = self._run(self._session, self._inputs)
        graph = onnx.load(self._file, load_external_data=False)
        producers = {name: node for node in graph.graph.node for name in node.output}
        if unknown := sorted(expected.keys() - producers.keys() - actual.keys()):
            raise invalid(
                f"The model has no tensor {unknown[0]}.",
                f"Its outputs are: {', '.join(actual):.200}.",
            )
        judged = {
            name: _compare(actual[name], expected[name], check)
            for name in actual
            if name in expected
        }
        if not judged:
            message = "The reference has none of the model's outputs."
            raise invalid(message, f"They are: {', '.join(actual):.200}.")
        worst = min(judged, key=lambda name: _closeness(judged[name]))
        evidence = judged[worst]
        evidence.summary = f"{worst}: {evidence.summary}"
        inner = {
            name: expected[name] for name in producers if name in expected and name not in actual
        }
        if evidence.verdict is Verdict.FAILED and inner:
            evidence.summary += " " + self._first_divergence(graph, inner, producers, check)
        return evidence

    async def examples(self, file: Path, max_tokens: int) -> list[Example]:
        """Return one example for each row of the arrays. `labels` holds the correct classes."""
        await self.start()
        if (labels := (arrays := _load(file)).pop("labels", None)) is None:
            raise invalid(
                f"{file} has no array named labels.", "Save it beside the model's inputs."
            )

        async def answer(row: int) -> str:
            inputs = {name: array[row : row + 1] for name, array in arrays.items()}
            first, *_ = self._run(self._session, inputs).values()
            return str(first.argmax())

        digest = sha256_of(file)
        return [
            Example(f"row {row}", digest, str(label), partial(answer, row))
            for row, label in enumerate(labels)
        ]

    def _first_divergence(
        self, graph: Any, expected: Arrays, producers: dict[str, Any], check: Fidelity
    ) -> str:
        graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in expected)
        session = open_session(self._file, machine.cores(), graph.SerializeToString())
        seen = self._run(session, self._inputs)
        default_limits = check.model_copy(update={"max_error": None})
        for name in expected:
            if (
                found := _compare(seen[name], expected[name], default_limits)
            ).verdict is Verdict.FAILED:
                return f"It first diverges at {name} ({producers[name].op_type}): {found.summary}"
        return f"None of its {len(expected)} inner tensors diverges."

    def _run(self, session: Any, inputs: Arrays) -> Arrays:
        if (needed := sorted(port.name for port in session.get_inputs())) != sorted(inputs):
            raise invalid(
                f"The model's inputs are: {', '.join(needed)}.",
                "Save an array under each name, and no other.",
            )
        try:
            arrays = session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            message = f"The model cannot take these inputs: {cause_of(error)}."
            raise invalid(message, "Check their shapes and types.") from None
        return {port.name: array for port, array in zip(session.get_outputs(), arrays, strict=True)}


def _closeness(evidence: Evidence) -> tuple[bool, float]:
    return evidence.verdict is Verdict.PASSED, evidence.metrics.get("pcc", 0)


def _compare(actual: Any, expected: Any, check: Fidelity) -> Evidence:
    ours, theirs = (np.asarray(each, np.float64) for each in (actual, expected))
    if ours.shape == theirs.shape:
        ours, theirs = ours.ravel(), theirs.ravel()
    comparison = outputs.compare(ours, ours, theirs, labels=0, texts=1)  # type: ignore[arg-type]
    # A constant has no correlation, so its error alone decides.
    if not comparison.problem and not theirs.std():
        comparison.pcc = 1
    return outputs.conclude(comparison, check)


def _load(file: Path) -> Arrays:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        why = getattr(error, "strerror", None) or "it is not an .npz of plain arrays"
        raise invalid(
            f"Cannot read {file}: {why}.", "Write it with numpy.savez, each array by its name."
        ) from None
