"""The choice of each tensor's GGML type, and its encoding in that type."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from modelyard.packaging.tensor import MXFP4, Floats

# The quants that leave a checkpoint's MXFP4 tensors as they are. More bits would gain nothing.
KEEP_MXFP4 = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4")
# MXFP4's code for a magnitude, which is counted in quarters of its block's scale and rounded up.
_MXFP4_CODES = np.searchsorted([1, 3, 5, 7, 10, 14, 20], np.arange(33)).astype(np.uint8)
_MAX_FLOAT16 = float(np.finfo(np.float16).max)
# A block's scale is a float16, so a weight can be at most this multiple of the float16 maximum.
_MAX_QUANT = {Type.Q8_0: 127, Type.Q5_0: 16, Type.Q4_0: 8}
_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.int32)
_VOCABULARY_TENSORS = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")
# Engines add or convolve these in float32, and a router's rounding would change the chosen experts.
_FLOAT32_SUFFIXES = (
    ".bias",
    "position_embd.weight",
    "ffn_gate_inp.weight",
    "shortconv.conv.weight",
    "ssm_conv1d.weight",
    "ssm_norm.weight",
    "ssm_a",
    "ssm_d",
)


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """Return False for the small tensors that stay in float32 in every quantization."""
    return len(shape) > 1 and not name.endswith(_FLOAT32_SUFFIXES)


def choose_type(name: str, shape: tuple[int, ...], source_dtype: str, quant: str) -> Type:
    if not is_quantizable(name, shape):
        return Type.F32
    if source_dtype == MXFP4 and quant in KEEP_MXFP4:
        return Type.MXFP4
    type = Type[quant.upper()]
    if name in _VOCABULARY_TENSORS and stored_bytes(256, type) < 256:
        type = Type.Q8_0  # these affect every logit, so they lose the most below 8 bits
    if shape[-1] % gguf.GGML_QUANT_SIZES[type][0] == 0:
        return type
    return Type.Q8_0 if shape[-1] % 32 == 0 else Type.__members__.get(source_dtype, Type.F32)


def file_type(quant: str) -> gguf.LlamaFileType:
    special = {"f32": "ALL_F32", "mxfp4": "MOSTLY_MXFP4_MOE"}
    return gguf.LlamaFileType[special.get(quant, f"MOSTLY_{quant.upper()}")]


def stored_bytes(numel: int, type: Type) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[type]
    return numel * block_bytes // block_size


def max_magnitude(type: Type) -> float:
    if type in (Type.F32, Type.BF16, Type.MXFP4):
        return math.inf
    return _MAX_FLOAT16 * _MAX_QUANT.get(type, 1)


def encode(rows: Floats, type: Type) -> bytes:
    if type is Type.MXFP4:
        return _encode_mxfp4(rows)
    return _encode_q8_0(rows) if type is Type.Q8_0 else gguf.quants.quantize(rows, type).tobytes()


def _encode_q8_0(rows: Floats) -> bytes:
    """Produce the same bytes as `gguf.quants`, in a few passes instead of a dozen.

    Q8_0 is the default quantization, so this function dominates packaging time.
    """
    values = np.ascontiguousarray(rows).reshape(-1)
    # With the sign bit cleared, floats order like their integer bits, which compare faster.
    magnitudes = values.view(np.int32) & 0x7FFFFFFF
    absmax = np.maximum.reduceat(magnitudes, np.arange(0, values.size, 32)).view(np.float32)
    scales = absmax / np.float32(127)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        quants = np.repeat(np.where(scales == 0, np.float32(0), 1 / scales), 32)
        quants *= values
        # Round half away from zero: add just under 0.5, with the value's sign, and truncate.
        rounding = np.bitwise_xor(values.view(np.int32), magnitudes, out=magnitudes)
        rounding |= _UNDER_HALF
        quants += rounding.view(np.float32)
        blocks = np.empty(scales.size, [("scale", "<f2"), ("quants", "i1", 32)])
        blocks["scale"], blocks["quants"] = scales, quants.astype(np.int8).reshape(-1, 32)
    return blocks.tobytes()


def _encode_mxfp4(rows: Floats) -> bytes:
    """Round to the nearest value by a table, where `gguf.quants` tries all sixteen.

    Values that came from MXFP4 are encoded exactly.
    """
    values = rows.reshape(-1, 32)
    magnitudes = np.abs(values)
    # The scale is the power of two that puts the block's largest magnitude in [4, 8).
    biased = np.maximum((magnitudes.max(axis=1, keepdims=True).view(np.int32) >> 23) - 2, 0)
    quarters = np.ceil(np.ldexp(magnitudes, 129 - biased, out=magnitudes), out=magnitudes)
    codes = _MXFP4_CODES.take(quarters.astype(np.uint8))
    codes |= ((values < 0) & (codes > 0)).view(np.uint8) << 3
    return np.hstack([biased.astype(np.uint8), codes[:, :16] | codes[:, 16:] << 4]).tobytes()
