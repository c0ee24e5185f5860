"""Lossless loading of a GGUF file's tensors as OpenVINO constants."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import openvino as ov
import openvino.opset13 as op
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from modelyard.engines.openvino.scratch import ScratchFile
from modelyard.packaging.gguf.header import mapped, read_header

Node = Any
Rows = NDArray[np.intp] | slice
ALL_ROWS = slice(None)
_FLOAT_TYPES = {Type.F32: ov.Type.f32, Type.F16: ov.Type.f16, Type.BF16: ov.Type.bf16}
_Q8_0_BLOCK = np.dtype([("scale", "<f2", (1,)), ("codes", "i1", (32,))])


class GgufWeights:
    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream:
            self.header = read_header(stream, file.name)
        self._file, self._tensors = file, {info.name: info for info in self.header.tensors}
        self._embeddings = self._raw_bytes("token_embd.weight")
        self.vocab_size = len(self._embeddings)
        # Constants are a little larger than the file's tensors, since their scales are float32.
        self.scratch = ScratchFile(capacity=2 * file.stat().st_size)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def type_of(self, name: str) -> Type:
        return self._tensors[name].type

    def num_rows(self, name: str) -> int:
        return self._tensors[name].shape[1]

    def embed(self, ids: list[int]) -> NDArray[np.float32]:
        """Look tokens up in the memory-mapped file, so that only the rows in use take memory."""
        rows, type = self._embeddings[ids], self.type_of("token_embd.weight")
        if type is not Type.Q8_0:
            return gguf.dequantize(rows, type)
        blocks = rows.view(_Q8_0_BLOCK)  # The general routine takes 2% of a small model's step.
        values: NDArray[np.float32] = blocks["codes"] * blocks["scale"].astype(np.float32)
        return values.reshape(len(ids), -1)

    def vector(self, name: str) -> NDArray[np.float32]:
        return gguf.dequantize(np.array(self._raw_bytes(name)), self.type_of(name)).ravel()

    def matrix(self, rows_by_name: dict[str, Rows]) -> Node:
        """Stack weights of one type, as code * scale, which CPU kernels dequantize lazily."""
        raw = np.concatenate([self._raw_bytes(name)[rows] for name, rows in rows_by_name.items()])
        info = self._tensors[next(iter(rows_by_name))]
        shape = [len(raw), info.shape[0]]
        if info.type in _FLOAT_TYPES:
            return self._float32_constant(raw, _FLOAT_TYPES[info.type], shape)
        group_size, block_bytes = gguf.GGML_QUANT_SIZES[info.type]
        blocks = raw.reshape(len(raw), -1, block_bytes)
        scales = blocks[..., :2].copy().view(np.float16).astype(np.float32)
        # The codes are signed, because subtracting a zero point slows the float32 kernels.
        if info.type is Type.Q8_0:
            type, codes = ov.Type.i8, blocks[..., 2:]
        elif info.type is Type.Q5_0:  # OpenVINO has no 5-bit type, so each code takes a byte.
            fifth_bits = np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little")
            nibbles = np.concatenate([blocks[..., 6:] & 0xF, blocks[..., 6:] >> 4], axis=-1)
            type, codes = ov.Type.i8, (nibbles | fifth_bits << 4) - np.uint8(16)
        else:  # GGUF packs codes i and i + 16 into a byte, and OpenVINO packs i and i + 1.
            unpacked = np.concatenate([blocks[..., 2:] & 0xF, blocks[..., 2:] >> 4], axis=-1)
            type, codes = ov.Type.i4, (unpacked[..., ::2] | unpacked[..., 1::2] << 4) ^ 0x88
        values = self._float32_constant(codes, type, [*blocks.shape[:2], group_size])
        scaled = op.multiply(values, self._constant(scales, ov.Type.f32, list(scales.shape)))
        return op.reshape(scaled, op.constant(shape), False)

    def _raw_bytes(self, name: str) -> NDArray[np.uint8]:
        return mapped(self._file, self.header, self._tensors[name])

    def _constant(self, data: NDArray[Any], type: ov.Type, shape: list[int]) -> Node:
        tensor = ov.Tensor(self.scratch.store(data), ov.Shape(shape), type)
        return ov.op.Constant(tensor, shared_memory=True)

    def _float32_constant(self, data: NDArray[Any], type: ov.Type, shape: list[int]) -> Node:
        return op.convert(self._constant(data, type, shape), ov.Type.f32)
