"""A check's result, as it is stored and shown."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel

from modelyard.core.machine import Hardware


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    MEASURED = "measured"  # No limit was set.
    SKIPPED = "skipped"
    ERROR = "error"  # The check could not run, which is never a pass.


class Evidence(BaseModel):
    verdict: Verdict
    summary: str
    hint: str = ""
    metrics: dict[str, float] = {}
    limits: dict[str, float] = {}
    warnings: list[str] = []
    notes: list[str] = []  # Findings that need no action.
    details: dict[str, Any] = {}
    hardware: Hardware | None = None
