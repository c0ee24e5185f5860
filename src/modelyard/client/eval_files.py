"""Reading a dataset file as an eval, with one case in each row."""

import json
import re
from pathlib import Path
from typing import Any

from modelyard.client.datasets import read_dataset
from modelyard.client.datasets.answers import expected_answer, reference_reply
from modelyard.client.datasets.columns import EXPECTED_COLUMNS, TASK_COLUMNS
from modelyard.client.datasets.rows import DatasetRow
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.record_files import invalid
from modelyard.core.table_numbers import (
    decimal_mark,
    is_ambiguous,
    plain_number,
    without_zero_fraction,
)
from modelyard.core.validation import parse
from modelyard.schemas.evals import EVAL_LIMITS, MAX_CASES, MAX_EVAL_BYTES, EvalCase, EvalFile
from modelyard.schemas.generation import Message
from modelyard.schemas.images import is_image

# A Python grader gets every other column. Changing this set would change stored files' digests.
_CASE_COLUMNS = {
    *("messages", "prompt", "text", "query", "system", *TASK_COLUMNS, *EXPECTED_COLUMNS),
    *("id", "tags", "grader", "choices", "documents", "tools", "tolerance"),
}


def read_eval_file(file: Path) -> EvalFile:
    """Return the file's cases, or raise an error that names the first bad line."""
    if file.is_file() and file.stat().st_size > MAX_EVAL_BYTES:
        raise ModelyardError(Code.TOO_LARGE, f"{file} is too large. {EVAL_LIMITS}", "Split it.")
    cases: list[EvalCase] = []
    line_of_id: dict[str, int] = {}
    image_bytes = 0
    for row in read_dataset(file, skip_empty=False):
        image_bytes += len(row.prompt) if is_image(row.prompt) else 0
        if image_bytes > MAX_EVAL_BYTES:
            message = f"The images of {file} are too large in base64. {EVAL_LIMITS}"
            raise ModelyardError(Code.TOO_LARGE, message, "Scale them down, or use fewer.")
        if len(cases) == MAX_CASES:
            raise ModelyardError(Code.TOO_LARGE, f"{file} is too long. {EVAL_LIMITS}", "Split it.")
        cases.append(case := _parse_case(row))
        if case.id in line_of_id:
            problem = f"repeats the id {case.id!r:.80} of line {line_of_id[case.id]}"
            raise row.error(problem, "Give each case its own id.")
        if case.id:
            line_of_id[case.id] = row.line
    if not cases:
        raise invalid(
            f"{file} has no cases.", 'Add lines such as {"prompt": ..., "expected": ...}.'
        )
    return EvalFile(name=file.absolute().name, cases=cases)


def basic_case(row: DatasetRow) -> EvalCase:
    """Return a row's input and its expected answer, without reading its other columns."""
    keys: dict[str, Any] = {"prompt": row.prompt}
    if ranking := row.take_ranking():
        keys = {"prompt": ranking[0], "choices": list(map(str, ranking[1]))}
    elif isinstance(row.prompt, list):
        keys = {"prompt": list(map(_with_decoded_arguments, row.prompt))}
    return EvalCase.model_construct(line=row.line, expected=expected_answer(row), **keys)


def _parse_case(row: DatasetRow) -> EvalCase:
    case = basic_case(row)
    _require_one_of_each(row)
    tags, id = row.get("tags") or [], row.get("id")
    expected = reference_reply(row) if case.expected is None else case.expected
    others = {} if is_image(case.prompt) else row.record  # No grader of images reads them.
    keys = {
        "line": row.line,
        "id": "" if id is None else str(id),
        "tags": _split_tags(tags) if isinstance(tags, str) else tags,
        "prompt": case.prompt,
        "expected": _expected_cell(row, expected) if row.delimiter else expected,
        "grader": row.get("grader"),
        "choices": row.take("choices") or case.choices,
        "tools": row.take("tools") or [],
        "tolerance": _number(row, row.get("tolerance")),
        "other": {k: v for k, v in others.items() if k and k.strip().lower() not in _CASE_COLUMNS},
    }
    try:
        case = parse(EvalCase, keys)
        case.model_dump_json()  # This fails on a lone surrogate, which no tokenizer takes.
    except ModelyardError as error:
        raise row.error(f"is not valid: {error.message.rstrip('.')}", error.hint) from None
    except ValueError:
        raise row.error("is not valid Unicode", "Save it as UTF-8.") from None
    return case


def _require_one_of_each(row: DatasetRow) -> None:
    """Refuse a row with two prompts or two answers, since its score would depend on a guess."""
    for names in ([row.used[-1], *row.rivals], row.present(*EXPECTED_COLUMNS)):
        if len(names) > 1:
            hint = "Join them into one column, or rename the one that should not be used."
            raise row.error(f"has both {names[0]} and {names[1]}", hint)


def _with_decoded_arguments(message: Message) -> Message:
    """Decode the arguments of a message's tool calls, as chat templates expect."""
    calls = [
        call | {"function": function | {"arguments": json.loads(function["arguments"])}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def _expected_cell(row: DatasetRow, expected: Any) -> Any:
    """Return the list or the number that a table's expected answer spells, or else its text."""
    if not isinstance(expected, str):
        return expected
    if (names := row.present(*EXPECTED_COLUMNS)) and (
        names == ["entities"] or expected.startswith('["')
    ):
        return row.decoded(names[0])
    if row.get("grader") == "number" or row.get("tolerance"):
        return _number(row, expected)
    if row.get("grader") or row.present("choices"):
        return expected
    # The grader is the eval's default, which is not known yet.
    if decimal_mark(row.delimiter) == "," and is_ambiguous(expected):
        row.notes.append("The `number` grader would read 1.400 as 1.4, and 1,400 as 1400.")
    elif without_zero_fraction(expected) != expected:
        row.notes.append("Only the `number` grader matches an answer such as 4.0 with 4.")
    return expected


def _number(row: DatasetRow, cell: Any) -> Any:
    """Return a number in Python's notation, if its table may use a decimal comma."""
    if decimal_mark(row.delimiter) == "." or not isinstance(cell, str):
        return cell
    if is_ambiguous(cell):
        whole, decimal = plain_number(cell), cell.replace(",", ".")
        problem = f"has the number {cell}, which may be {whole} or {float(decimal):g}"
        raise row.error(problem, f"Write {whole} or {decimal}0.")
    return plain_number(cell)


def _split_tags(text: str) -> list[str]:
    return [tag for part in re.split(r"[,;]", text) if (tag := part.strip(" []'\""))]
