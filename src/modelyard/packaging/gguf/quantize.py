"""Which type each tensor is stored in, and its bytes in that type."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from modelyard.packaging.tensor import Floats

_MAX_FLOAT16 = float(np.finfo(np.float16).max)
# Each block's scale is a float16, so a weight can be this many times the largest of those.
_STEPS = {Type.Q8_0: 127, Type.Q5_0: 16, Type.Q4_0: 8}
_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.int32)
_VOCABULARY_TENSORS = ("token_embd.weight", "output.weight")


def type_for(name: str, shape: tuple[int, ...], stored_as: str, quant: str) -> Type:
    if len(shape) == 1 or name == "position_embd.weight":
        return Type.F32  # tiny, and engines add or multiply them in float32
    type = Type[quant.upper()]
    if name in _VOCABULARY_TENSORS and stored_bytes(256, type) < 256:
        type = Type.Q8_0  # every logit passes through these, so they lose most by going lower
    if shape[-1] % gguf.GGML_QUANT_SIZES[type][0] == 0:
        return type
    return Type.Q8_0 if shape[-1] % 32 == 0 else Type.__members__.get(stored_as, Type.F32)


def file_type(quant: str) -> gguf.LlamaFileType:
    special = {"f32": "ALL_F32", "mxfp4": "MOSTLY_MXFP4_MOE"}
    return gguf.LlamaFileType[special.get(quant, f"MOSTLY_{quant.upper()}")]


def stored_bytes(weights: int, type: Type) -> int:
    block, size = gguf.GGML_QUANT_SIZES[type]
    return weights * size // block


def largest_weight(type: Type) -> float:
    if type in (Type.F32, Type.BF16, Type.MXFP4):
        return math.inf
    return _MAX_FLOAT16 * _STEPS.get(type, 1)


def encode(rows: Floats, type: Type) -> bytes:
    return _q8_0(rows) if type is Type.Q8_0 else gguf.quants.quantize(rows, type).tobytes()


def _q8_0(rows: Floats) -> bytes:
    """The bytes that `gguf.quants` gives, in a few passes where it makes a dozen.

    This is the default type, so it decides how long packaging takes.
    """
    values = np.ascontiguousarray(rows).reshape(-1)
    # Without its sign, a float's bits order as an integer's do, and integers compare faster.
    magnitudes = values.view(np.int32) & 0x7FFFFFFF
    peaks = np.maximum.reduceat(magnitudes, np.arange(0, values.size, 32)).view(np.float32)
    scales = peaks / np.float32(127)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        steps = np.repeat(np.where(scales == 0, np.float32(0), 1 / scales), 32)
        steps *= values
        # Halves round away from zero: add just under a half, with the value's sign, and truncate.
        nudges = np.bitwise_xor(values.view(np.int32), magnitudes, out=magnitudes)
        nudges |= _UNDER_HALF
        steps += nudges.view(np.float32)
        blocks = np.empty(scales.size, [("scale", "<f2"), ("steps", "i1", 32)])
        blocks["scale"], blocks["steps"] = scales, steps.astype(np.int8).reshape(-1, 32)
    return blocks.tobytes()
