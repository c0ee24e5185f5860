"""A user's file of prompts: text, JSON, JSON Lines or CSV, as they saved it."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from modelyard.domain.checks import MAX_PROMPTS
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.generation import Prompt
from modelyard.files import read_text

_COLUMNS = ("messages", "prompt", "text", "instruction", "question")
_SHAPES = (
    f"Give each prompt as text, as a list of messages, or under one of: {', '.join(_COLUMNS)}."
)


def read_prompts(file: Path) -> list[Prompt]:
    return [case["prompt"] for case in read_suite(file)]


def read_suite(file: Path) -> list[dict[str, Any]]:
    """Each prompt, with its category if the file gives one."""
    text, suffix = read_text(file), file.suffix.lower()
    if "\0" in text:
        raise _invalid(f"{file} is not a text file.", "Save it as text, CSV or JSON Lines.")
    if suffix in (".csv", ".tsv"):
        records = _csv_records(text, file)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        records = _json_records(text, file)
    else:
        records = [(f"line {n}", line.strip()) for n, line in _lines(text)]
    prompts = [
        {"prompt": _prompt(record, f"{file}, {where},"), **_category(record)}
        for where, record in records
    ]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise _invalid(
            f"{file} holds {len(prompts):,} prompts.", f"Give from 1 to {MAX_PROMPTS:,}."
        )
    return prompts


def _lines(text: str) -> list[tuple[int, str]]:
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json_records(text: str, file: Path) -> list[tuple[str, Any]]:
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and text.strip():
            raise _not_json(file, error.lineno, error) from None
    else:
        is_list = isinstance(whole, list) and not _is_chat(whole)
        return [(f"item {n}", item) for n, item in enumerate(whole if is_list else [whole], 1)]
    records = []
    for number, line in _lines(text):
        try:
            records.append((f"line {number}", json.loads(line)))
        except json.JSONDecodeError as error:
            raise _not_json(file, number, error) from None
    return records


def _csv_records(text: str, file: Path) -> list[tuple[str, Any]]:
    """The header is the first row that names a column of prompts, whatever stands above it."""
    lines = [(number, line.strip()) for number, line in _lines(text)]
    if lines and lines[0][1].lower() in _COLUMNS and '"' not in text:  # one column, never quoted
        return [(f"line {number}", line) for number, line in lines[1:]]
    failure = None
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True
        )
        try:
            for row in reader:
                names = [cell.strip().lower() for cell in row]
                if column := next((name for name in _COLUMNS[1:] if name in names), None):
                    return _cells(reader, names, names.index(column))
        except csv.Error as error:
            failure = failure or f"{file}, line {reader.line_num}, is not valid CSV: {error}."
    raise _invalid(
        failure or f"{file} has no column named prompt.",
        "Head one column prompt, and quote cells that hold separators.",
    )


def _cells(reader: Any, names: list[str], place: int) -> list[tuple[str, Any]]:
    cells = []
    for row in reader:
        if any(cell.strip() for cell in row[len(names) :]):
            raise csv.Error("it has more cells than the header")
        if row[place:] and row[place].strip():
            category = _category(dict(zip(names, row, strict=False)))
            cells.append((f"line {reader.line_num}", {"prompt": row[place].strip(), **category}))
    return cells


def _category(record: Any) -> dict[str, str]:
    named = {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    given = (" ".join(str(named.get(key) or "").split()) for key in ("category", "type"))
    return next(({"category": text[:100]} for text in given if text), {})


def _prompt(record: Any, where: str) -> Prompt:
    if isinstance(record, dict):
        named = {key.strip().lower(): value for key, value in record.items()}
        record = next((named[key] for key in _COLUMNS if named.get(key)), None)
    if isinstance(record, str) and record.strip():
        return record
    if isinstance(record, list) and _is_chat(record):
        messages = [{"role": m["role"], "content": m["content"]} for m in record]
        while (
            messages and messages[-1]["role"] == "assistant"
        ):  # training data ends with the answer
            messages.pop()
        if messages:
            return messages
    raise _invalid(f"{where} holds no prompt.", _SHAPES)


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and all(
        isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))
        for item in items
    )


def _not_json(file: Path, line: int, error: json.JSONDecodeError) -> ModelyardError:
    return _invalid(f"{file}, line {line}, is not valid JSON: {error.msg}.", "Mend that line.")


def _invalid(message: str, hint: str) -> ModelyardError:
    return ModelyardError(Code.INVALID_FILE, message, hint)
