"""The one reader of prompt and dataset files. docs/datasets.md describes what it accepts."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from modelyard.client.datasets.layouts import PROMPT_HINT, find_prompt
from modelyard.client.datasets.records import is_table, read_records
from modelyard.client.datasets.rows import DatasetRow
from modelyard.client.datasets.uploaded import upload_notices
from modelyard.core.record_files import BadLine
from modelyard.core.text import pluralize

logger = logging.getLogger(__name__)


def read_rows(file: Path) -> Iterator[DatasetRow]:
    """Yield every row with its prompt, which is empty if it has none. This logs nothing."""
    for number, (line, record, delimiter) in enumerate(read_records(file), 1):
        row = DatasetRow(file, line, number, record, delimiter)
        find_prompt(row)
        yield row


def read_dataset(file: Path, *, skip_empty: bool = True) -> Iterator[DatasetRow]:
    """Yield the rows that have a prompt, and then log how they were read, unless that is obvious.

    A row without a prompt is an error, except in a table with `skip_empty`. The log includes what
    the caller takes from a row or notes on it before asking for the next.
    """
    used, unused, notes = dict[str, None](), dict[str, None](), dict[str, None]()
    empty_lines = []
    for row in read_rows(file):
        if row.prompt:
            yield row
            if len(row.used) > 1 or row.unused:
                used |= dict.fromkeys(row.used)
                unused |= dict.fromkeys(row.unused)
            notes |= dict.fromkeys(row.notes)
        elif skip_empty and is_table(file):
            empty_lines.append(row.line)
        else:
            raise BadLine(file, row.line, "holds no prompt", PROMPT_HINT)
    sentences = [f"The prompt is read from {_listed(used)}."] if used else []
    if unused:
        sentences.append(f"Not sent: {_listed(unused)}.")
    sentences += notes
    if empty_lines:
        count = pluralize(len(empty_lines), "row")
        sentences.append(f"No prompt in {count}. The first is on line {empty_lines[0]}.")
    if (notices := upload_notices.get()) is not None:
        notices += sentences
    elif sentences:
        # A suite's report quotes the lines of a case's log that have the word "warning".
        logger.warning("Warning: %s: %s", file.name, " ".join(sentences))


def _listed(names: Iterable[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last
