"""The registry of graders, and the rule that gives each case its grader."""

import time
from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from modelyard.checks.eval.graders.base import Grader
from modelyard.checks.eval.graders.encoders import Entities, Label, Ranking
from modelyard.checks.eval.graders.models import Pairwise, Rubric, Similarity
from modelyard.checks.eval.graders.multiple_choice import MultipleChoice
from modelyard.checks.eval.graders.python import PythonFunction
from modelyard.checks.eval.graders.structured import JsonSchema, ToolCalls
from modelyard.checks.eval.graders.text import Contains, Exact, Number, Refusal, Regex, Starts
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.record_files import BadLine
from modelyard.core.text import did_you_mean
from modelyard.schemas.evals import EvalCase, EvalFile
from modelyard.schemas.images import INPUT_HINT, input_mismatch
from modelyard.schemas.tasks import CLASSIFYING, GENERATING, Task
from modelyard.serving.protocol.openai import ToolOffer

_TOOLS = TypeAdapter(list[ToolOffer])
_MAX_VALIDATION_SECONDS = 30  # Of CPU time. A pattern can take seconds to compile.

# The first grader for a task is its default.
GRADERS: dict[str, type[Grader]] = {
    grader.name: grader
    for grader in (
        *(Contains, Exact, Starts, Regex, Number, Refusal, JsonSchema, ToolCalls, MultipleChoice),
        *(Similarity, Rubric, Pairwise, PythonFunction, Label, Entities, Ranking),
    )
}


def resolve_cases(
    file: EvalFile, default: str | None, task: Task, labels: Sequence[str]
) -> list[EvalCase]:
    """Return the cases, each with its grader's name and with `expected` in that grader's form."""
    known = [name for name, grader in GRADERS.items() if task in grader.tasks]
    if not known:
        message = f"A model with the task {task} cannot be given an eval."
        raise ModelyardError(Code.INVALID_SPEC, message, "Evaluate the models that it calls.")
    choose_from = f"The graders for the task {task} are: {', '.join(known)}."

    def known_name(name: str) -> str | None:
        # A classifier's output is one label, on which these three mean the same.
        is_label = task in CLASSIFYING and name in ("exact", "starts", "contains")
        return "label" if is_label else name if name in known else None

    if default and not known_name(default):
        message = f"'checks.eval.grader' cannot be {default!r:.60}."
        raise ModelyardError(Code.INVALID_SPEC, message, did_you_mean(default, known) + choose_from)
    resolved, deadline = [], time.thread_time() + _MAX_VALIDATION_SECONDS
    for case in file.cases:
        if time.thread_time() > deadline:
            message = f"The patterns and schemas of {file.name} take too long to compile."
            raise ModelyardError(Code.TOO_LARGE, message, "Simplify them, or split the file.")
        if problem := input_mismatch(case.prompt, task):
            raise BadLine(file.name, case.line, problem, INPUT_HINT)
        implied = _implied_grader(case, default) if task in GENERATING else default
        if not (name := known_name(wanted := case.grader or implied or known[0])):
            hint = did_you_mean(wanted, known) + choose_from
            raise BadLine(file.name, case.line, f"names the grader {wanted!r:.60}", hint)
        try:
            _require_used(case, GRADERS[name])
            expected = GRADERS[name].read_expected(case, labels)
        except ValueError as error:
            hint = f"Its grader is {name}. Fix the line, or name another grader."
            if case.expected is None and case.other:
                columns = ", ".join(f"`{column}`" for column in case.other)
                hint = f"If the answer is under {columns:.200}, rename that to `expected`. {hint}"
            raise BadLine(file.name, case.line, str(error), hint) from None
        resolved.append(case.model_copy(update={"grader": name, "expected": expected}))
    return resolved


def _implied_grader(case: EvalCase, default: str | None) -> str | None:
    return "multiple_choice" if case.choices else default or ("tool_call" if case.tools else None)


def _require_used(case: EvalCase, grader: type[Grader]) -> None:
    if case.choices and grader not in (MultipleChoice, Ranking):
        raise ValueError("has choices or documents, which its grader would ignore")
    try:
        _TOOLS.validate_python(case.tools)
    except ValidationError:
        raise ValueError("has `tools` that are not in OpenAI's format") from None
    if case.tools and grader.response_type != "text":
        raise ValueError("has tools, which its grader would ignore")
    if case.tolerance is not None and "tolerance" not in grader.keys:
        raise ValueError("has a tolerance, which its grader would ignore")
