"""An ONNX graph's matrices in 8 bits.

Activations are quantized as they arrive, each token by its own scales. ONNX Runtime's usual dynamic
quantization takes one scale for a whole batch, which makes a reply depend on its neighbours.
"""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

BLOCK = 128


def quantize_matrices(model: Any) -> None:
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        weight = stored.get(node.input[1]) if node.op_type == "MatMul" else None
        if weight is None or len(weight.dims) != 2 or min(weight.dims) < BLOCK // 4:
            continue  # a head is small, and the most sensitive
        inputs, outputs = weight.dims
        names = [f"{weight.name}.codes", f"{weight.name}.scales"]
        if names[0] not in stored:
            for name, array in zip(names, _blocks(numpy_helper.to_array(weight)), strict=True):
                stored[name] = numpy_helper.from_array(array, name)
        shape = {"K": inputs, "N": outputs, "bits": 8, "block_size": BLOCK, "accuracy_level": 4}
        given = [node.input[0], *names]
        node.CopyFrom(
            helper.make_node("MatMulNBits", given, node.output, domain="com.microsoft", **shape)
        )
    used = {name for node in graph.node for name in node.input}
    kept = [tensor for name, tensor in stored.items() if name in used]
    graph.ClearField("initializer")
    graph.initializer.extend(kept)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _blocks(matrix: Any) -> tuple[Any, Any]:
    rows = np.pad(matrix.T, [(0, 0), (0, -len(matrix) % BLOCK)])
    blocks = rows.reshape(len(rows), -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-12) / 127
    return (np.rint(blocks / scales) + 128).astype(np.uint8), scales[..., 0].astype(np.float32)
