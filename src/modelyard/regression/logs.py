"""Reads warnings and the last lines from a case's log."""

import re
from collections import Counter
from pathlib import Path

_WARNING = re.compile(r"warn|^[\d.]+ W |\[W:", re.IGNORECASE)
_TIMESTAMP = re.compile(r"^[\d\s:.,/T-]{8,}")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")
_MAX_DISTINCT = 100
_TAIL_BYTES = 4000


def folded_warnings(log: Path) -> dict[str, int]:
    """Count warnings, most frequent first. Lines that differ only in numbers count as one."""
    counts, first = Counter[str](), dict[str, str]()
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in filter(_WARNING.search, lines):
            if (kind := _NUMBER.sub("0", line)) in counts or len(counts) < _MAX_DISTINCT:
                counts[kind] += 1
                first.setdefault(kind, " ".join(_TIMESTAMP.sub("", line).split())[:200])
    return {first[kind]: count for kind, count in counts.most_common()}


def tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").replace("\0", "").strip()


def last_line(log: Path) -> str:
    return tail(log).rpartition("\n")[2][-300:]
