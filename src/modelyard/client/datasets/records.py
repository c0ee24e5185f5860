"""Splitting a dataset into records: plain text, JSON, JSON Lines, CSV or a folder of images."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelyard.client.datasets import columns
from modelyard.client.datasets.chats import is_chat
from modelyard.client.datasets.images import folder_records
from modelyard.core import record_files
from modelyard.core.files import read_bytes
from modelyard.core.record_files import invalid
from modelyard.core.text import json_object

_READ_COLUMNS = (
    *(*columns.PROMPT_COLUMNS, *columns.PART_COLUMNS),
    *(*columns.SYSTEM_COLUMNS, *columns.EXPECTED_COLUMNS),
)


def is_table(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv")


def read_records(file: Path) -> Iterator[tuple[int, Any, str]]:
    """Iterate over each record's line number, value and delimiter, which only a table has."""
    if file.is_dir() and (images := list(folder_records(file))):
        return ((number, record, "") for number, record in enumerate(images, 1))
    if is_table(file):
        return _table_records(file)
    return ((line, record, "") for line, record in _json_or_text_records(file))


def _json_or_text_records(file: Path) -> Iterator[tuple[int, Any]]:
    """Choose the format from the file's suffix and first lines."""
    non_blank = (
        line.strip() for line in record_files.read_lines(file, split_long=True) if line.strip()
    )
    first, second = next(non_blank, ""), next(non_blank, "")
    value = _try_parse_json(first)
    is_json_lines = isinstance(value, dict) or (value is not None and second)
    if file.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not isinstance(value, dict):
        return _text_records(file)
    if first == "{":  # This is one record, pretty-printed.
        return iter([(1, json_object(read_bytes(file, 16_000_000), str(file)))])
    if first.startswith("[") and not is_json_lines and not is_chat(value):
        return record_files.json_list(file)
    return record_files.json_lines(file)


def _try_parse_json(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _text_records(file: Path) -> Iterator[tuple[int, str]]:
    return (
        (n, line.strip()) for n, line in enumerate(record_files.read_lines(file), 1) if line.strip()
    )


def _table_records(file: Path) -> Iterator[tuple[int, Any, str]]:
    """Iterate over a table's rows. The header is the first row that names a prompt column."""
    header = next(lines := _text_records(file), (0, ""))[1].lower()
    if header in columns.PROMPT_COLUMNS and all(line[0] != '"' for _, line in _text_records(file)):
        # There is one column and nothing is quoted, so commas are part of the prompt.
        return ((number, {header: line}, ",") for number, line in lines)
    table = record_files.csv_rows(file, lambda names: bool({*names} & {*columns.PROMPT_COLUMNS}))
    table = table or record_files.csv_rows(
        file, lambda names: bool({*names} & {*columns.IMAGE_COLUMNS})
    )
    if not table:
        raise invalid(f"{file} has no column named prompt.", "Add a header row that names one.")
    names, rows, delimiter = table
    if repeated := next((name for name in _READ_COLUMNS if names.count(name) > 1), None):
        raise invalid(f"{file} has two columns named {repeated}.", "Rename or remove one of them.")
    return ((n, dict(zip(names, map(str.strip, row), strict=True)), delimiter) for n, row in rows)
