"""Decoding and parsing users' text, and formatting values for display."""

import difflib
import json
import tomllib
from collections.abc import Iterable
from typing import Any

from modelyard.core.errors import Code, ModelyardError


def decode(data: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, normalizing newlines and dropping any byte-order mark."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ModelyardError(
            Code.INVALID_FILE, f"{name} is not UTF-8 text (line {line}).", "Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    """Raise an error if a file's first bytes show that it is a Git LFS pointer."""
    if start.startswith(b"version https://git-lfs"):
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{name} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in its folder, or release the hub id.",
        )


def json_object(data: bytes, name: str) -> dict[str, Any]:
    refuse_lfs_pointer(data, name)
    try:
        value = json.loads(decode(data, name))
    except json.JSONDecodeError as error:
        raise ModelyardError(
            Code.INVALID_FILE,
            f"{name} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}.",
            "Fix it, or save it again.",
        ) from None
    if not isinstance(value, dict):
        raise ModelyardError(
            Code.INVALID_FILE, f"{name} does not contain a JSON object.", "Save it again."
        )
    return value


def format_bytes(count: float) -> str:
    """Format a size in decimal units, such as `145 MB` or `7.7 GB`."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e3:.0f} kB" if count >= 1e3 else f"{count:.0f} bytes"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def as_cell(value: Any) -> Any:
    """Escape a CSV value that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{value}" if is_formula else value


def toml_table(text: str, name: str) -> dict[str, Any]:
    """Parse TOML, or raise an error whose hint names the likely mistake."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if any(quote in text for quote in "“”‘’"):
            hint = "It has curly quotes; use straight ones."
        elif "```" in text:
            hint = "It has a Markdown fence; remove the lines of backticks."
        elif "\u00a0" in text:
            hint = "It has non-breaking spaces; use plain ones."
        elif "\\" in text:
            hint = "Put a path with backslashes in single quotes."
        else:
            hint = 'Each line is key = value, with text in quotes: quant = "q8_0".'
        raise ModelyardError(
            Code.INVALID_FILE, f"{name} is not valid TOML: {error}.", hint
        ) from None


def format_against_limit(value: float, limit: float, digits: int = 3) -> str:
    """Format `value` with enough digits to show which side of `limit` it is on."""
    while digits < 17 and value != limit and f"{value:.{digits}g}" == f"{limit:.{digits}g}":
        digits += 1
    text = f"{value:.{digits}g}"
    return f"{value:,.0f}" if "e+" in text and abs(value) < 1e15 else text


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return "Did you mean X? " with its trailing space, or "" if no known name is close."""
    matches = difflib.get_close_matches(name[:120], [each for each in known if each != name], n=1)
    return f"Did you mean {matches[0]}? " if matches else ""
