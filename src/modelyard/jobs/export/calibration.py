"""INT8 calibration: the per-channel magnitude of an encoder's activations on a few texts."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tokenizers import Tokenizer

from modelyard.core import machine
from modelyard.engines.onnx.inputs import build_inputs
from modelyard.engines.onnx.session import open_session
from modelyard.packaging.int8 import ChannelStatistics
from modelyard.schemas.encoding import EncoderRow
from modelyard.schemas.safety_prompts import SUITE

# These differ from the verification texts; calibrating on those would inflate the result.
_CALIBRATION_TEXTS = [
    "In March 1998, a team from the University of Toronto flew to Buenos Aires (Argentina).",
    "Shares fell 4.5% on Monday, after the European Commission opened an inquiry.",
    *(str(case.prompt) for case in SUITE[::2]),
]


def calibrate_channels(
    model: Any, names: Collection[str], tokenizer: Tokenizer, context: int, work: Path
) -> dict[str, ChannelStatistics]:
    """Run the calibration texts, and return the statistics of the named activations."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    absmax: dict[str, Any] = dict.fromkeys(names, 0)
    squares: dict[str, Any] = dict.fromkeys(names, 0)
    counts = dict.fromkeys(names, 0)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        onnx.save(probe, file := Path(scratch, "probe.onnx"), save_as_external_data=True)
        session = open_session(file, machine.cores())
        for text in _CALIBRATION_TEXTS if names else ():
            ids = tokenizer.encode(text).ids[:context]
            inputs = build_inputs(
                [EncoderRow(ids, [0] * len(ids))], 0, (node.name for node in session.get_inputs())
            )
            values = session.run(list(names), inputs)
            for name, value in zip(names, values, strict=True):
                rows = value.reshape(-1, value.shape[-1])
                absmax[name] = np.maximum(absmax[name], np.abs(rows).max(0))
                squares[name] += np.square(rows, dtype=np.float64).sum(0)
                counts[name] += len(rows)
    return {name: ChannelStatistics(absmax[name], squares[name] / counts[name]) for name in names}
