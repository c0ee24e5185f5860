"""Lazy merging of a LoRA adapter into its base model, one block of rows at a time."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.adapter import MERGE_HINT, Adapter, no_effect_error
from modelyard.packaging.architectures.base import LM_HEAD, Architecture
from modelyard.packaging.experts import STACKED, stack_experts
from modelyard.packaging.tensor import MXFP4, Floats, LazyTensor, transposed

_LORA_TENSOR = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")
_TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"
# peft nests one wrapper in another for each parameter of a module that it targets.
_EXPERTS_MODULE = re.compile(r"(.+\.experts)(?:\.base_layer)*")


def merge(
    base: dict[str, LazyTensor],
    adapter_tensors: dict[str, LazyTensor],
    adapter: Adapter,
    architecture: Architecture,
) -> dict[str, LazyTensor]:
    """Return the base model's tensors with the adapter applied."""
    merged = dict(base)
    modules: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    token_rows: dict[str, LazyTensor] = {}
    for name, tensor in adapter_tensors.items():
        if ".original_module." in name:  # peft's copy of a module from before fine-tuning
            continue
        if part := _LORA_TENSOR.fullmatch(name):
            modules[part[1]][part[2]] = tensor
        elif name.endswith(_TRAINED_TOKENS):
            token_rows[name.removesuffix(_TRAINED_TOKENS)] = tensor
        elif (
            target := re.sub(r"\.(base_layer|modules_to_save|token_adapter)\b", "", name)
        ) in base:
            merged[target] = tensor  # fully fine-tuned, like embeddings with added tokens
        else:
            raise _not_plain_error(name)
    before, after = base[architecture.embeddings], merged[architecture.embeddings]
    if merged.get(LM_HEAD) is before and after.shape != before.shape:
        merged[LM_HEAD] = after  # resized embeddings stay tied
    for module, rows in token_rows.items():
        names = [_weight_name(module, merged)]
        is_tied = names == [architecture.embeddings] and base.get(LM_HEAD) is before
        if is_tied and LM_HEAD.removesuffix(".weight") not in token_rows:
            names.append(LM_HEAD)
        for name in names:
            merged[name] = _replace_rows(merged[name], adapter.trained_tokens(module), rows, module)
    on_experts = [
        (match[1], modules.pop(m)) for m in list(modules) if (match := _EXPERTS_MODULE.fullmatch(m))
    ]
    for module, parts in modules.items():
        name = _weight_name(module, merged)
        if architecture.stores_transposed and "lora_A" in parts and name != LM_HEAD:
            merged[name] = transposed(_apply_lora(transposed(merged[name]), parts, adapter, module))
        else:
            merged[name] = _apply_lora(merged[name], parts, adapter, module)
    if on_experts:
        base, merged = stack_experts(base), stack_experts(merged)
    for module, parts in on_experts:
        merged |= _apply_to_experts(merged, parts, adapter, module, architecture.transposes_experts)
    if all(tensor is base[name] or tensor.equals(base[name]) for name, tensor in merged.items()):
        raise no_effect_error()
    return merged


def _weight_name(module: str, tensors: dict[str, LazyTensor]) -> str:
    if (name := f"{module}.weight") not in tensors:
        raise _base_mismatch_error(f"it targets {module}, which the base model does not have")
    return name


def _replace_rows(weight: LazyTensor, ids: list[int], rows: LazyTensor, module: str) -> LazyTensor:
    """Apply trainable tokens. peft calls their rows a delta, but they replace the base's rows."""
    if rows.shape != (len(ids), *weight.shape[1:]) or not all(
        0 <= id < weight.shape[0] for id in ids
    ):
        raise _base_mismatch_error(
            f"its trainable_token_indices do not fit {module}, which has the shape {weight.shape}"
        )
    indices, trained = np.array(ids), rows.read_all()

    def read(start: int, stop: int) -> Floats:
        block, is_inside = weight.read(start, stop).copy(), (start <= indices) & (indices < stop)
        block[indices[is_inside] - start] = trained[is_inside]
        return block

    return replace(weight, read=read)


def _apply_to_experts(
    tensors: dict[str, LazyTensor],
    parts: dict[str, LazyTensor],
    adapter: Adapter,
    module: str,
    is_transposed: bool,
) -> dict[str, LazyTensor]:
    """Return the stacked experts that a LoRA from `target_parameters` changes, by their name.

    The adapter does not name the parameter, so it is identified by its shape.
    """
    if parts.keys() != {"lora_A", "lora_B"}:
        raise _not_plain_error(module)
    up, down = parts["lora_B"], parts["lora_A"]
    shape = (down.shape[1], up.shape[0]) if is_transposed else (up.shape[0], down.shape[1])
    candidates = (f"{module}.{parameter}" for parameter in STACKED)
    name = next((n for n in candidates if n in tensors and tensors[n].shape[1:] == shape), None)
    if name is None or down.shape[0] % tensors[name].shape[0]:
        raise _base_mismatch_error(f"its {module} fits none of the base model's experts")
    weight = tensors[name]
    experts = weight.shape[0]
    rank = down.shape[0] // experts
    scale = np.float32(adapter.scale(name, rank))

    def read(start: int, stop: int) -> Floats:
        # A's rows are grouped by expert, but B's columns are grouped by rank.
        downs = down.read(start * rank, stop * rank).reshape(stop - start, rank, -1)
        ups = _read_cached(up).reshape(-1, rank, experts)[..., start:stop].transpose(2, 0, 1)
        change = (ups * scale) @ downs
        return weight.read(start, stop) + (change.swapaxes(1, 2) if is_transposed else change)

    dtype = "BF16" if weight.dtype == MXFP4 else weight.dtype  # The sum no longer fits MXFP4.
    return {name: replace(weight, dtype=dtype, read=read)}


@lru_cache(maxsize=2)
def _read_cached(tensor: LazyTensor) -> Floats:
    return tensor.read_all()


def _apply_lora(
    weight: LazyTensor, parts: dict[str, LazyTensor], adapter: Adapter, module: str
) -> LazyTensor:
    magnitude = parts.get("lora_magnitude_vector")
    if "lora_A" in parts and "lora_B" in parts:
        up, down = parts["lora_B"], parts["lora_A"]
    elif "lora_embedding_A" in parts and "lora_embedding_B" in parts and not magnitude:
        up = _materialize(transposed(parts["lora_embedding_A"]))
        down = transposed(parts["lora_embedding_B"])
    else:
        raise _not_plain_error(module)
    if (up.shape[0], down.shape[1]) != weight.shape:
        shape = (up.shape[0], down.shape[1])
        raise _base_mismatch_error(
            f"its {module} has the shape {shape}, but the base's has {weight.shape}"
        )
    scale = np.float32(adapter.scale(module, rank=down.shape[0]))

    def read(start: int, stop: int) -> Floats:
        rows: Floats = weight.read(start, stop) + (up.read(start, stop) * scale) @ down.read_all()
        if magnitude:  # DoRA: normalize each row, then apply its learned magnitude
            rows *= (magnitude.read(start, stop) / np.linalg.norm(rows, axis=1))[:, None]
        return rows

    return replace(weight, read=read)


def _materialize(tensor: LazyTensor) -> LazyTensor:
    values = tensor.read_all()
    return LazyTensor(tensor.shape, tensor.dtype, lambda start, stop: values[start:stop])


def _not_plain_error(name: str) -> ModelyardError:
    return ModelyardError(Code.UNSUPPORTED, f"The adapter's {name} is not plain LoRA.", MERGE_HINT)


def _base_mismatch_error(reason: str) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_CHECKPOINT,
        f"The adapter does not match its base model: {reason}.",
        "Pass the model that it was trained on with --base.",
    )
