"""A GGUF file's tensors as OpenVINO constants. No weight changes its value on the way."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import openvino as ov
import openvino.opset13 as op
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from modelyard.packaging.gguf.header import mapped, read_header

Node = Any
Rows = NDArray[np.intp] | slice
ALL = slice(None)
_FLOATS = {Type.F32: ov.Type.f32, Type.F16: ov.Type.f16, Type.BF16: ov.Type.bf16}


class Weights:
    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream:
            self.header = read_header(stream, file.name)
        self._file, self._tensors = file, {info.name: info for info in self.header.tensors}
        self._embeddings = self._stored("token_embd.weight")
        self.vocabulary = len(self._embeddings)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def embed(self, ids: list[int]) -> NDArray[np.float32]:
        """Looked up in the file, so that the table takes memory only for the rows in use."""
        return gguf.dequantize(self._embeddings[ids], self._tensors["token_embd.weight"].type)

    def vector(self, name: str) -> NDArray[np.float32]:
        return gguf.dequantize(np.array(self._stored(name)), self._tensors[name].type).ravel()

    def matrix(self, name: str, rows: Rows = ALL) -> Node:
        """In the one form that the processor's kernels expand as they go: (code - zero) * scale."""
        stored, info = self._stored(name)[rows], self._tensors[name]
        shape = [len(stored), info.shape[0]]
        if info.type in _FLOATS:
            return _widened(stored, _FLOATS[info.type], shape)
        group, block_bytes = gguf.GGML_QUANT_SIZES[info.type]
        blocks = stored.reshape(len(stored), -1, block_bytes)
        scales = blocks[..., :2].copy().view(np.float16).astype(np.float32)
        if info.type is Type.Q8_0:
            type, zero, codes = ov.Type.u8, 128, blocks[..., 2:] ^ 0x80
        else:  # GGUF pairs each code with the sixteenth after it, and OpenVINO with the next
            apart = np.concatenate([blocks[..., 2:] & 0xF, blocks[..., 2:] >> 4], axis=-1)
            type, zero, codes = ov.Type.u4, 8, apart[..., ::2] | apart[..., 1::2] << 4
        widened = _widened(codes, type, [*blocks.shape[:2], group])
        centred = op.subtract(widened, _widened(np.array([zero], np.uint8), type, [1, 1, 1]))
        return op.reshape(op.multiply(centred, op.constant(scales)), op.constant(shape), False)

    def _stored(self, name: str) -> NDArray[np.uint8]:
        return mapped(self._file, self.header, self._tensors[name])


def _widened(stored: Any, type: ov.Type, shape: list[int]) -> Node:
    tensor = ov.Tensor(type, shape)
    tensor.data.view(np.uint8).ravel()[:] = stored.ravel()
    return op.convert(ov.op.Constant(tensor, shared_memory=True), ov.Type.f32)
