"""Escaping text for Markdown and JUnit reports."""

import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, indent, tostring

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_JUNIT_COUNTS = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}


def escape_markdown(text: str) -> str:
    """Return one line of Markdown that has no markup, links or mentions."""
    line = " ".join(_NOT_IN_XML.sub("\ufffd", text).split())
    return re.sub(r"(@|://|www\.)", "\\1\u2060", re.sub(r"([\\`*_\[\]<>|~&$#!])", r"\\\1", line))


def markdown_table(header: Sequence[str | None], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a table, and a blank one. Cells are escaped, and long ones are cut."""

    def line(cells: Sequence[str | None]) -> str:
        return "| " + " | ".join(escape_markdown((cell or "")[:400]) for cell in cells) + " |"

    return [line(header), "|---" * len(header) + "|", *map(line, rows), ""]


def code_block(code: str, language: str) -> str:
    """Return a Markdown code block whose fence is longer than any run of backticks in the code."""
    fence = max(["``", *re.findall("`+", code)], key=len) + "`"
    return f"{fence}{language}\n{code}\n{fence}"


def junit_document(root: Element) -> str:
    """Fill in the counts of a `testsuites` element and of its suites, and serialize it."""
    for element in (root, *root):
        for name, tag in _JUNIT_COUNTS.items():
            if element is not root or name != "skipped":
                element.set(name, str(len(list(element.iter(tag)))))
    indent(root)
    text = _NOT_IN_XML.sub("\ufffd", tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
