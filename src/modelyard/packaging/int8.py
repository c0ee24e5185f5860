"""INT8 quantization of an ONNX graph's MatMul weights.

Activations are quantized dynamically, with one scale per token. ONNX Runtime's dynamic quantization
uses one scale per batch, which makes a result depend on the rest of its batch. Outlier channels
would dominate a token's scale, so part of each channel's magnitude is first migrated into the
weights (SmoothQuant, Xiao et al. 2023). That leaves the outliers whose channel differs from token
to token, as after a GELU. A Hadamard rotation spreads those over a block of channels, and the
weights are rotated alike, so that the product is unchanged (QuaRot, Ashkboos et al. 2024).
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

# A matrix with a smaller dimension than this is a task head: small, and the most sensitive.
_MIN_DIMENSION = 32
# A rotation costs this many float multiplications a channel. Larger blocks gain little accuracy.
_ROTATION_BLOCK = 64
# Without VNNI, x86 adds each two neighbouring products in 16 bits, and saturates. Activations are
# coded from 0 to twice this, and pairs of weights are limited to match, so that no sum overflows.
_ACTIVATION_PEAK = 110
_MAX_PAIR_SUM = np.iinfo(np.int16).max // (2 * _ACTIVATION_PEAK) - 1  # Rounding can add one.


class ChannelStatistics(NamedTuple):
    """An activation's magnitude in each channel, over the calibration tokens."""

    absmax: Any
    mean_square: Any


def find_matmul_inputs(model: Any) -> dict[str, list[Any]]:
    """Map each activation that feeds a quantizable MatMul to the nodes that consume it."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    consumers = defaultdict(list)
    for node in model.graph.node:
        shape = shapes.get(node.input[1], ()) if node.op_type == "MatMul" else ()
        if len(shape) == 2 and min(shape) >= _MIN_DIMENSION:
            consumers[node.input[0]].append(node)
    return consumers


def quantize_matrices(
    model: Any, statistics: Mapping[str, ChannelStatistics], *, rotate: bool
) -> None:
    """Rewrite the graph in place, quantizing each MatMul whose input is in `statistics`.

    Without `rotate`, it rebuilds the artifacts of earlier releases, whose sums can saturate. The
    generated tensor names are part of an artifact's bytes.
    """
    graph, replacements = model.graph, {}
    initializers = {tensor.name: tensor for tensor in graph.initializer}

    def constant(name: str, value: Any) -> str:
        initializers[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    one = constant("int8.one", np.float32(1))
    zero_point = constant("int8.zero", np.uint8(_ACTIVATION_PEAK if rotate else 128))
    last_axis = constant("int8.last", [-1])
    epsilon = constant("int8.tiny", np.float32(1e-12))
    step = constant("int8.step", np.float32(1 / (_ACTIVATION_PEAK if rotate else 127)))
    for x, nodes in find_matmul_inputs(model).items():
        if x not in statistics:
            continue
        matrices = [numpy_helper.to_array(initializers[node.input[1]]) for node in nodes]
        smoothing = (_smooth_by_rms if rotate else _smooth_by_absmax)(statistics[x], matrices)
        matrices = [matrix * smoothing[:, None] for matrix in matrices]
        even, evener = f"{x}.even", constant(f"{x}.evener", np.float32(1 / smoothing))
        quantize_input = [_node("Mul", [x, evener], even)]
        if rotate:
            block = math.gcd(len(smoothing), _ROTATION_BLOCK)
            rotation = _hadamard(block)
            matrices = [np.vstack(rotation.T @ m.reshape(-1, block, m.shape[1])) for m in matrices]
            in_blocks = constant(f"int8.blocks{block}", [-1, block])
            hadamard = constant(f"int8.hadamard{block}", rotation)
            quantize_input += [
                _node("Reshape", [even, in_blocks], f"{x}.blocks"),
                _node("MatMul", [f"{x}.blocks", hadamard], f"{x}.mixed"),
                _node("Shape", [x], f"{x}.shape"),
                _node("Reshape", [f"{x}.mixed", f"{x}.shape"], f"{x}.rotated"),
            ]
            even = f"{x}.rotated"
        quantize_input += [
            _node("Abs", [even], f"{x}.size"),
            _node("ReduceMax", [f"{x}.size", last_axis], f"{x}.peak"),
            _node("Max", [f"{x}.peak", epsilon], f"{x}.reach"),
            _node("Mul", [f"{x}.reach", step], f"{x}.scale"),
            _node("Div", [even, f"{x}.scale"], f"{x}.scaled"),
            _node("QuantizeLinear", [f"{x}.scaled", one, zero_point], f"{x}.codes"),
        ]
        for node, matrix in zip(nodes, matrices, strict=True):
            y = node.output[0]
            scales = np.float32(np.maximum(np.abs(matrix).max(0), 1e-12) / 127)
            if rotate:
                pair_sums = np.add.reduceat(matrix, range(0, len(matrix), 2))
                scales = np.maximum(scales, np.abs(pair_sums).max(0) / _MAX_PAIR_SUM)
            quantized = constant(f"{y}.weights", np.rint(matrix / scales).astype(np.int8))
            inputs = [f"{x}.codes", quantized, one, constant(f"{y}.scales", scales), zero_point]
            replacements[y] = [
                *quantize_input,
                _node("MatMulIntegerToFloat", inputs, f"{y}.unscaled", domain="com.microsoft"),
                _node("Mul", [f"{y}.unscaled", f"{x}.scale"], y),
            ]
            quantize_input = []  # the activation is quantized once, before its first consumer
    nodes = [new for node in graph.node for new in replacements.get(node.output[0], [node])]
    used = {name for node in nodes for name in node.input}
    for field, items in (
        ("node", nodes),
        ("initializer", [initializers[n] for n in initializers if n in used]),
    ):
        graph.ClearField(field)
        getattr(graph, field).extend(items)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _smooth_by_absmax(channels: ChannelStatistics, matrices: list[Any]) -> Any:
    weight_absmax = np.max([np.abs(matrix).max(1) for matrix in matrices], 0)
    return np.sqrt(np.maximum(channels.absmax, 1e-4) / np.maximum(weight_absmax, 1e-4))


def _smooth_by_rms(channels: ChannelStatistics, matrices: list[Any]) -> Any:
    """Balance root mean squares, which decide the rounding error once channels are mixed.

    The mean over channels is added, since one that was quiet in calibration may not stay so.
    """
    activations = channels.mean_square + channels.mean_square.mean()
    weights = np.square(np.hstack(matrices)).mean(1)
    return np.float32((np.maximum(activations, 1e-8) / np.maximum(weights, 1e-8)) ** 0.25)


def _hadamard(size: int) -> Any:
    """Return an orthogonal matrix whose entries have equal magnitude. `size` is a power of two.

    Its rows have random signs, or channels of one sign would add up to a new outlier.
    """
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))  # NumPy never changes this stream.
    return np.float32(signs * matrix / math.sqrt(size))


def _node(op_type: str, inputs: list[str], output: str, **attributes: Any) -> Any:
    return helper.make_node(op_type, inputs, [output], **attributes)
