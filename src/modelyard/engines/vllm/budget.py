"""The GPU memory budget of one vLLM replica, which by default would take nearly all of it."""

from typing import Any

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import format_bytes, pluralize
from modelyard.engines.planning import LaunchRequest
from modelyard.schemas.checkpoint import Shape
from modelyard.targets.base import Environment

DEFAULT_SLOTS = 64
CPU_OVERHEAD_BYTES = 2_500_000_000  # The processes of the CPU build.
_USABLE_GPU_SHARE = 0.92
_GPU_OVERHEAD_BYTES = 2_500_000_000  # On each GPU: CUDA, activations and captured graphs.
_HOST_BYTES_PER_GPU = 6_000_000_000
STATE_COPIES = 2  # With prefix caching, a running sequence holds two recurrent states.
_MAX_STATE_SHARE = 1 / 8  # Of the GPUs' memory. The default slots are halved to stay within it.
_SPARE_TOKENS = 256  # vLLM divides the KV cache into blocks, and reserves one.


def kv_cache(shape: Shape, tokens: int, context: int, slots: int, gpus: int = 1) -> dict[str, int]:
    """Return the fields of a launch that size its KV cache, on all of its GPUs together."""
    # vLLM pads sliding-window and full-attention layers into groups of one size, and does not
    # start unless one whole context fits with that padding.
    padding = context // 4 if shape.sliding_window else 0
    size = (tokens + _SPARE_TOKENS + padding) * _bytes_per_token(shape, gpus)
    # Recurrent states share the KV cache's blocks. One more slot covers the reserved block.
    size += (slots + 1) * shape.state_bytes_per_slot
    return {"cache_tokens": tokens, "cache_bytes": size}


def _bytes_per_token(shape: Shape, gpus: int) -> int:
    """Each GPU holds at least one KV head, so more GPUs than that store copies."""
    copies = max(gpus // shape.kv_heads, 1) if shape.kv_heads else 1
    return copies * shape.cache_bytes_per_token


def _default_slots(shape: Shape, usable: int) -> int:
    slots = DEFAULT_SLOTS
    while slots > 1 and slots * shape.state_bytes_per_slot > _MAX_STATE_SHARE * usable:
        slots //= 2
    return slots


def on_gpus(request: LaunchRequest, gpus: int, environment: Environment) -> dict[str, Any]:
    """Return the fields of a launch on GPUs.

    It takes half of their memory if one full context fits in that, so that two releases fit.
    Slots share the KV cache, and vLLM preempts a request when the cache is full.
    """
    shape, weights, context = request.shape, request.weights_bytes, request.context
    usable = int(_USABLE_GPU_SHARE * min(environment.capacity.gpus)) * gpus
    slots = request.overrides.slots or _default_slots(shape, usable)
    spare = kv_cache(shape, 0, context, slots, gpus)["cache_bytes"]
    per_token = _bytes_per_token(shape, gpus)
    fixed = weights + gpus * _GPU_OVERHEAD_BYTES + spare
    options = [(part - fixed) // per_token for part in (usable // 2, usable)]
    if not (tokens := next((count for count in options if count >= context), 0)):
        needed = (fixed + context * per_token) // gpus
        raise ModelyardError(
            Code.DOES_NOT_FIT,
            f"The model needs {format_bytes(needed)} on each of {pluralize(gpus, 'GPU')} "
            f"({format_bytes(weights)} of weights in all, and a context of {context:,} tokens), "
            f"and each has {format_bytes(usable // gpus)} to use.",
            "Choose --quant fp8, a smaller context, or more `gpus`.",
        )
    tokens = min(tokens, context * slots)
    return kv_cache(shape, tokens, context, slots, gpus) | {
        "context": context,
        "slots": slots,
        "device": machine.describe_gpus(environment.gpu_names(gpus)),
        "gpus": gpus,
        "gpu_bytes": (fixed + tokens * per_token) // gpus,
        "memory_bytes": min(gpus * _HOST_BYTES_PER_GPU, environment.capacity.memory // 2),
    }
