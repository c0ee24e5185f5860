"""The model card of an exported release, in the Hugging Face Hub's format.

A card may be published, so it leaves out the source's full path and the checks' sample replies.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from modelyard.checks.report import ReleaseReport
from modelyard.core.markup import escape_markdown, markdown_table
from modelyard.packaging.exports.base import Bundle
from modelyard.schemas.checkpoint import Checkpoint, File, Inputs
from modelyard.schemas.release import Release

MODEL_CARD = "README.md"

_PIPELINE_TAGS = {
    "chat": "text-generation",
    "completion": "text-generation",
    "entities": "token-classification",
    "classify": "text-classification",
    "classify_image": "image-classification",
    "rerank": "text-ranking",
    "embed": "feature-extraction",
}


def write_model_card(
    release: Release, inputs: Inputs, bundle: Bundle, files: Sequence[File], warnings: Sequence[str]
) -> str:
    report = ReleaseReport(release)
    licenses = [inputs.checkpoint.license, bundle.license, *(p.license for p in inputs.lineage)]
    license = next(filter(None, licenses), "")
    rows = ((row.name, row.measured, row.limit, row.verdict) for row in report.rows())
    lines = [
        f"---\n{yaml.safe_dump(_front_matter(release, inputs, bundle, license))}---\n",
        f"# {escape_markdown(release.id)}\n",
        *_bullets(_facts(release, inputs, license)),
        f"## How to run it\n\n{bundle.usage}\n",
        *(["## Limits of this export\n", *_bullets(warnings)] if warnings else []),
        "## Evidence\n",
        "These checks ran on the release in Modelyard, and not on the exported copy.\n",
        *markdown_table(("", "Measured", "Limit", "Verdict"), rows),
        *_bullets([*report.warnings(), *report.notes()]),
        "## Files\n",
        *markdown_table(
            ("File", "Bytes", "SHA-256"), ((f.name, f"{f.bytes:,}", f.sha256) for f in files)
        ),
    ]
    return "\n".join(lines)


def _front_matter(release: Release, inputs: Inputs, bundle: Bundle, license: str) -> dict[str, Any]:
    on_hub = [part.location for part in reversed(inputs.lineage) if part.origin == "hub"]
    fields = {
        "license": license,
        "base_model": next(iter(on_hub), None),
        "library_name": bundle.library,
        "pipeline_tag": _PIPELINE_TAGS.get(release.task or ""),
        "tags": ["modelyard"],
    }
    return {key: value for key, value in fields.items() if value}


def _facts(release: Release, inputs: Inputs, license: str) -> Iterator[str]:
    assert release.artifact
    checkpoint, original = inputs.checkpoint, inputs.original
    yield f"Source: {_describe(checkpoint)}"
    if checkpoint.base:
        yield f"Base model: {_describe(checkpoint.base)}"
    if original and original != checkpoint:
        yield f"Original checkpoint: {_describe(original)}"
    yield f"License: {license or 'not known; see the source'}"
    method = f", by {release.artifact.method}" if release.artifact.method else ""
    yield f"Quantization: {release.artifact.quant}{method}"
    yield f"Artifact: {release.artifact.digest}"
    yield f"Released: {release.created_at:%Y-%m-%d}"


def _describe(checkpoint: Checkpoint) -> str:
    if checkpoint.origin == "hub":
        return f"{checkpoint.location}, at commit {checkpoint.commit}"
    folder = re.split(r"[/\\]", checkpoint.location)[-1]  # The submitter may have used Windows.
    return f"the local folder {folder}"


def _bullets(texts: Iterable[str]) -> list[str]:
    lines = [f"- {escape_markdown(text)}" for text in texts]
    return [*lines, ""] if lines else []
