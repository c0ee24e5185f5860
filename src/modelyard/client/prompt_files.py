"""Reading a dataset file as the prompts of a check, a comparison or a screening."""

from pathlib import Path
from typing import Any

from modelyard.client.datasets import read_dataset
from modelyard.core.record_files import invalid
from modelyard.schemas.checks import MAX_PROMPTS
from modelyard.schemas.generation import Prompt
from modelyard.schemas.images import is_image


def read_prompts(file: Path) -> list[Prompt]:
    return [case["prompt"] for case in read_categorized(file)]


def read_categorized(file: Path) -> list[dict[str, Any]]:
    """Return each prompt, with its category if the file gives one."""
    cases, count = [], 0
    for count, row in enumerate(read_dataset(file), 1):
        if count > MAX_PROMPTS:
            continue
        if is_image(row.prompt):
            raise row.error("has an image", "Only evals, suites and batches can send images.")
        if isinstance(row.prompt, list) and any({*m} != {"role", "content"} for m in row.prompt):
            hint = "Only evals, suites and batches can send them. Remove the row."
            raise row.error("has tool calls or their results in its prompt", hint)
        category = " ".join(str(row.get("category", "type") or "").split())[:100]
        cases.append({"prompt": row.prompt} | ({"category": category} if category else {}))
    if not 0 < count <= MAX_PROMPTS:
        raise invalid(f"{file} holds {count:,} prompts.", f"Give from 1 to {MAX_PROMPTS:,}.")
    return cases
