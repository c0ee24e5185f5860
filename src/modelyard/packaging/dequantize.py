"""Lazy dequantization of fp8 and MXFP4 checkpoints, which then convert like 16-bit ones."""

import math
from typing import Any

import numpy as np

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.tensor import FP8, MXFP4, Floats, LazyTensor

# transformers names a weight's scales in the first way. compressed-tensors and AutoFP8 use the
# second. Despite the names, both multiply the stored values.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# The two MXFP4 values in each possible byte, with the low nibble first.
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)
_MXFP4_BLOCK_BYTES, _EXPONENT_BIAS = 16, 127


def quantized_with(config: dict[str, Any]) -> str | None:
    """Return the quantization method, or None if the checkpoint is not quantized.

    compressed-tensors counts as `fp8` if all of its weights are float8 with plain scales.
    """
    settings = _settings_of(config)
    if not (settings or config.get("quantization_config") or config.get("quantization")):
        return None
    method = str(settings.get("quant_method") or "another tool")
    if method == "compressed-tensors" and settings.get("format") == "float-quantized":
        schemes = _weight_schemes(settings)
        is_plain = not (settings.get("sparsity_config") or settings.get("transform_config"))
        return "fp8" if is_plain and schemes and all(map(_is_float8, schemes)) else method
    if method == "mxfp4" and config.get("model_type") != "gpt_oss":
        return "mxfp4 in a layout other than gpt-oss's"
    return method


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the same model with its weights dequantized."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def dequantize(tensors: dict[str, LazyTensor], config: dict[str, Any]) -> dict[str, LazyTensor]:
    """Fold each quantized tensor's scales into it, under the name that the 16-bit model has."""
    folded, settings = dict(tensors), _settings_of(config)
    sizes = [scheme.get("block_structure") for scheme in _weight_schemes(settings)]
    block = next(filter(None, [settings.get("weight_block_size"), *sizes]), None)
    for name, tensor in tensors.items():
        if tensor.dtype == FP8:
            names = [name + suffix for suffix in _SCALE_SUFFIXES]
            scales = next((folded.pop(each) for each in names if each in folded), None)
            folded[name] = _scaled_fp8(name, tensor, scales, block)
        elif name.endswith("_blocks") and tensor.dtype == "U8":
            stem = name.removesuffix("_blocks")
            blocks, exponents = folded.pop(name), folded.pop(f"{stem}_scales", None)
            folded[stem] = _mxfp4_experts(name, blocks, exponents)
    return folded


def _settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return `quantization_config`, which a multimodal model may keep in its text config."""
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    found = (part.get("quantization_config") for part in parts)
    return next((each for each in found if each and isinstance(each, dict)), {})


def _weight_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    schemes = (group.get("weights") if isinstance(group, dict) else None for group in listed)
    return [scheme if isinstance(scheme, dict) else {} for scheme in schemes]


def _is_float8(scheme: dict[str, Any]) -> bool:
    is_symmetric = scheme.get("symmetric", True)
    has_plain_scales = is_symmetric and scheme.get("strategy") in ("tensor", "channel", "block")
    return bool(has_plain_scales) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)


def _scaled_fp8(name: str, values: LazyTensor, scales: LazyTensor | None, block: Any) -> LazyTensor:
    """Apply one scale to the whole matrix, to each row or to each block. Experts may be stacked."""
    if not scales or len(values.shape) not in (2, 3):
        raise _bad_scales_error(name)
    *stacked, rows, columns = values.shape
    grid = (1, 1) if scales.size == math.prod(stacked) else scales.shape[len(stacked) :]
    # The height and width that one scale covers, by the shape of the grid of scales.
    spans = {(1, 1): (rows, columns), (rows, 1): (1, columns)}
    match block:
        case [int(height), int(width)] if height > 0 and width > 0:
            spans[math.ceil(rows / height), math.ceil(columns / width)] = height, width
    if len(grid) != 2 or grid not in spans or scales.size != math.prod((*stacked, *grid)):
        raise _bad_scales_error(name)
    if stacked and (scales.shape or (1,))[0] != stacked[0]:
        raise _bad_scales_error(name)
    height, width = spans[grid]
    row_scales, column_scales = np.arange(rows) // height, np.arange(columns) // width

    def read(start: int, stop: int) -> Floats:
        first, last = (start, stop - 1) if stacked else (start // height, (stop - 1) // height)
        factors = scales.read(first, last + 1).reshape(-1, *(grid if stacked else grid[1:]))
        if scales.dtype == "U8":  # powers of two, as exponents
            factors = np.exp2(factors - _EXPONENT_BIAS)
        factors = factors[:, row_scales] if stacked else factors[row_scales[start:stop] - first]
        return values.read(start, stop) * factors[..., column_scales]

    return LazyTensor(values.shape, "BF16", read)


def _mxfp4_experts(name: str, blocks: LazyTensor, exponents: LazyTensor | None) -> LazyTensor:
    """Unpack (experts, outputs, blocks, 16 bytes) to the (experts, inputs, outputs) of gpt-oss."""
    is_packed = len(blocks.shape) == 4 and blocks.shape[-1] == _MXFP4_BLOCK_BYTES
    if not (is_packed and exponents and exponents.shape == blocks.shape[:-1]):
        raise _bad_scales_error(name)
    experts, outputs, count, _ = blocks.shape
    inputs = count * 2 * _MXFP4_BLOCK_BYTES

    def read(start: int, stop: int) -> Floats:
        values = _E2M1_PAIRS.take(blocks.read(start, stop).astype(np.uint8), axis=0)
        values *= np.exp2(exponents.read(start, stop) - _EXPONENT_BIAS)[..., None, None]
        return values.reshape(stop - start, outputs, inputs).swapaxes(1, 2)

    return LazyTensor((experts, inputs, outputs), MXFP4, read)


def _bad_scales_error(name: str) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_CHECKPOINT,
        f"The quantized tensor {name} has no scales, or they do not fit its shape.",
        "Check that the weights are complete, or release the 16-bit model that it was made from.",
    )
