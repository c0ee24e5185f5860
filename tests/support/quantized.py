"""Tiny checkpoints that are already quantized, by plain rounding, in each method's own layout."""

import re
import shutil

import torch

from tests.support.checkpoints import edit_json, edit_weights

GROUP = 128
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_FP8_LAYERS = re.compile(r"layers\..*(proj|qkv|dense\w*|value)\.weight$")
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
SETTINGS = {
    "awq": {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "gptq": {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "compressed-tensors": {
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": _INT8 | {"strategy": "channel", "dynamic": False},
                "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
}


def write(method, source, folder):
    """It gives the quantized checkpoint, and one with the same rounded weights written out."""
    packed, plain = (shutil.copytree(source, folder / name) for name in ("packed", "plain"))

    def change(weights, keep):
        for name in [name for name, each in weights.items() if "layers" in name and each.ndim == 2]:
            parts, rounded = _quantized(method, weights.pop(name).float())
            kept = parts if keep == packed else {"weight": rounded}
            weights |= {name.removesuffix("weight") + k: v.contiguous() for k, v in kept.items()}

    for each in (packed, plain):
        edit_weights(each, lambda weights, each=each: change(weights, each))
    settings = {"quant_method": method} | SETTINGS[method]
    edit_json(packed / "config.json", quantization_config=settings)
    return packed, plain


def _float8_group(strategy, **keys):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, **keys}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def fp8_layouts(block):
    """Each layout's quantization_config, the name of its scales, and what one scale covers."""
    dynamic = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    static = {"quant_method": "fp8", "activation_scheme": "static"}
    return {
        "block": (dynamic | {"weight_block_size": [block, block]}, "weight_scale_inv", "block"),
        "tensor": (static | {"weight_block_size": None}, "weight_scale_inv", "tensor"),
        "autofp8": (static | {"ignored_layers": ["lm_head"]}, "weight_scale", "tensor"),
        "compressed-channel": (_float8_group("channel"), "weight_scale", "channel"),
        "compressed-block": (
            _float8_group("block", block_structure=[block, block]),
            "weight_scale",
            "block",
        ),
    }


def write_fp8(layout, source, folder, block=32):
    """Return an fp8 checkpoint, and one with the same rounded weights in float32."""
    packed, plain = (shutil.copytree(source, folder / name) for name in ("packed", "plain"))
    settings, scale_name, strategy = fp8_layouts(block)[layout]
    activations = {"tensor": "activation_scale", "autofp8": "input_scale"}.get(layout)

    def change(weights, is_packed):
        for name in list(filter(_FP8_LAYERS.search, weights)):
            weight, module = weights[name].float(), name.removesuffix("weight")
            rows, columns = weight.shape
            spans = {"block": (block, block), "channel": (1, columns), "tensor": (rows, columns)}
            height, width = spans[strategy]
            tiles = weight.reshape(rows // height, height, columns // width, width)
            scales = tiles.abs().amax((1, 3), keepdim=True) / 448
            values = (tiles / scales).to(torch.float8_e4m3fn)
            weights[name] = (values if is_packed else values.float() * scales).reshape(rows, -1)
            if is_packed:
                grid = scales[:, 0, :, 0].contiguous()
                weights[module + scale_name] = grid.squeeze() if strategy == "tensor" else grid
            if is_packed and activations:
                weights[module + activations] = torch.tensor(0.05)

    edit_weights(packed, lambda weights: change(weights, True))
    edit_weights(plain, lambda weights: change(weights, False))
    edit_json(packed / "config.json", quantization_config=settings)
    return packed, plain


def write_mxfp4(source, folder):
    """Return gpt-oss as it is published, with random MXFP4 experts of about the source's size."""
    packed, random = shutil.copytree(source, folder / "packed"), torch.Generator().manual_seed(0)

    def change(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            shape, keys = (experts, outputs, inputs // 32), {"generator": random}
            weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **keys).byte()
            weights[f"{name}_scales"] = torch.randint(121, 124, shape, **keys).byte()

    edit_weights(packed, change)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_json(packed / "config.json", quantization_config=settings)
    return packed


def _quantized(method, weight):
    if method == "compressed-tensors":
        scale = weight.abs().amax(1, keepdim=True) / 127
        steps = (weight / scale).round()
        return {"weight": steps.to(torch.int8), "weight_scale": scale}, steps * scale
    groups = weight.T.reshape(-1, GROUP, len(weight))
    scales = (groups.abs().amax(1) / 7).bfloat16().float()
    steps = (groups / scales[:, None]).round()
    nibbles, zeros = (steps + 8).flatten(0, 1), torch.full(scales.shape, 8)
    if method == "awq":
        parts = {"qweight": _packed(nibbles, _AWQ_ORDER), "qzeros": _packed(zeros, _AWQ_ORDER)}
    else:
        parts = {"qweight": _packed(nibbles.T).T, "qzeros": _packed(zeros - 1)}
        parts["g_idx"] = (torch.arange(len(nibbles)) // GROUP).int()
    return parts | {"scales": scales.half()}, (steps * scales[:, None]).flatten(0, 1).T


def _packed(nibbles, order=range(8)):
    eights = nibbles.long().reshape(len(nibbles), -1, 8)[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()
