"""Inspects a generative checkpoint that no converter takes, by asking transformers about it."""

import json
import os
import subprocess
import sys
from functools import lru_cache

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.telemetry import NO_TELEMETRY
from modelyard.packaging.config import without_code_references
from modelyard.packaging.dequantize import without_quantization
from modelyard.packaging.sources.base import Source
from modelyard.schemas.checkpoint import Shape
from modelyard.schemas.layout import CONFIG

_PROBE, _PROBE_SECONDS = "modelyard.engines.transformers.probe", 120


def shape_in_transformers(source: Source) -> Shape:
    """Return the model's sizes, or raise if transformers cannot generate text with it."""
    config = without_quantization(source.read_json(CONFIG))
    return run_probe(json.dumps(without_code_references(config)))


@lru_cache(maxsize=32)
def run_probe(config: str) -> Shape:
    """This takes a few seconds. It is a process of its own, since the server imports no torch."""
    try:
        output = subprocess.run(
            [sys.executable, "-P", "-m", _PROBE],
            input=config,
            env=os.environ | NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
            check=True,
        ).stdout
    except subprocess.SubprocessError:
        message = "transformers crashed or timed out while it read the checkpoint's config."
        raise ModelyardError(Code.UNAVAILABLE, message, "Check config.json, and retry.") from None
    result = json.loads(output.splitlines()[-1])
    if "error" in result:
        raise ModelyardError.from_json(result["error"])
    return Shape.model_validate(result["shape"])
