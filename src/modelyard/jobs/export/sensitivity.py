"""Choosing the layers that stay in f32, by the output error that quantizing each one causes.

A layer here is the MatMuls that share an input, and it goes by that input's name.
"""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from tokenizers import Tokenizer

from modelyard.core import machine
from modelyard.engines.onnx.inputs import build_inputs
from modelyard.engines.onnx.session import open_session
from modelyard.packaging.int8 import ChannelStatistics, find_matmul_inputs, quantize_matrices
from modelyard.schemas.encoding import EncoderRow

_MAX_F32_SHARE = 0.25  # Of the quantizable weights, and so of the multiplications.
_MAX_TOKENS = 32
# These differ from the verification texts. They are model-written, and some names are ambiguous
# on purpose, because rounding matters most where a model is unsure.
_TEXTS = (
    "Marlow Vance left Harbor Lights in 1974 and recorded Blue Meridian for Castle, a Dutch label.",
    "The Ostrava Rovers lost the Danube Cup final to St. Brendan's at Kessler Park on Easter Day.",
    "Under the Treaty of Arlen, the Third Army withdrew from Upper Tessaly to Fort Okoro in May.",
    "Zentra said its Orion X2 phone, sold through Bell & Hart, was a dull and costly failure.",
    "I loved Winter in Kasama, although the Herald called it the worst Anglo-Irish film in years.",
    "Which line runs from Victoria to Mount Adair, and does the Northern Council still own it?",
    "Dr. Imani Rao of Wexford College studies how the Hale virus spreads among Andean farmers.",
    "After Phoenix closed, Jordan wrote for Morning Star and joined the Reform League of Georgia.",
)


def count_weights(model: Any) -> dict[str, int]:
    """Return the number of weights in each quantizable layer."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    layers = find_matmul_inputs(model).items()
    return {name: sum(sizes[node.input[1]] for node in nodes) for name, nodes in layers}


def choose_sensitive(errors: Mapping[str, float], weights: Mapping[str, int]) -> list[str]:
    """Return the layers with the most error per weight, of those above average, up to a budget."""
    total_error, total_weights = sum(errors.values()), sum(weights.values())
    chosen, budget = [], _MAX_F32_SHARE * total_weights
    for name in sorted(errors, key=lambda name: -errors[name] / weights[name]):
        if weights[name] <= budget and errors[name] * total_weights > total_error * weights[name]:
            chosen.append(name)
            budget -= weights[name]
    return chosen


def measure_errors(
    model: Any,
    statistics: Mapping[str, ChannelStatistics],
    tokenizer: Tokenizer,
    context: int,
    work: Path,
) -> dict[str, float]:
    """Quantize one layer at a time, and return the square of the outputs' mean error for each.

    Independent errors add as squares. A mean of squares would be decided by one or two tokens.
    """
    texts = [tokenizer.encode(text).ids for text in _TEXTS]
    length = min(context, _MAX_TOKENS, *map(len, texts))  # With equal lengths, nothing is padded.
    rows = [EncoderRow(ids[: length - 1] + ids[-1:], [0] * length) for ids in texts]
    inputs = build_inputs(rows, 0, (port.name for port in model.graph.input))
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        file = Path(scratch, "probe.onnx")
        onnx.save(_switchable(model, statistics), file, save_as_external_data=True)
        session = open_session(file, machine.cores(), may_saturate=False)

        def run(quantized: str | None) -> Any:
            switches = {_switch(name): np.array(name == quantized) for name in statistics}
            return session.run(None, inputs | switches)[0]

        expected = run(None)
        return {name: float(np.abs(run(name) - expected).mean()) ** 2 for name in statistics}


def _switchable(model: Any, statistics: Mapping[str, ChannelStatistics]) -> Any:
    """Return a copy of the graph in which a boolean input chooses each layer's int8 or f32 form."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    quantize_matrices(probe, statistics, rotate=True)
    graph, layers = probe.graph, find_matmul_inputs(model)
    present = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(t for t in model.graph.initializer if t.name not in present)
    matmuls = {node.output[0]: node for name in statistics for node in layers[name]}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if matmul := matmuls.get(y := node.output[0]):
            # An int8 form ends with its product and a rescaling, which only its branch should run.
            int8, f32 = _branch(nodes[-2:], f"{y}.int8"), _branch([matmul], f"{y}.f32")
            switch = _switch(matmul.input[0])
            nodes[-2:] = [helper.make_node("If", [switch], [y], then_branch=int8, else_branch=f32)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.input.extend(
        helper.make_tensor_value_info(_switch(name), TensorProto.BOOL, []) for name in statistics
    )
    return probe


def _branch(nodes: list[Any], output: str) -> Any:
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
    branch = helper.make_graph(nodes, output, [], [result])
    branch.node[-1].output[0] = output
    return branch


def _switch(layer: str) -> str:
    return f"{layer}.is_int8"
