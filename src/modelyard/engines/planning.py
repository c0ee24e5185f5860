"""Sizing a replica's context, slots and KV cache, before any weights are downloaded.

Only total memory counts, not what is free at the moment, so that one spec gives one launch.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import format_bytes, pluralize
from modelyard.schemas.checkpoint import Draft, Shape
from modelyard.schemas.launch import Launch, ResourceOverrides

_MIN_DEFAULT_CONTEXT = 1024
_USABLE_MEMORY_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class LaunchRequest:
    """What an engine is asked to serve."""

    shape: Shape
    weights_bytes: int
    context: int
    default_slots: int
    overrides: ResourceOverrides = field(default_factory=ResourceOverrides)
    # Whether the defaults may be reduced, to leave memory for the next release.
    may_reduce_slots: bool = False
    may_reduce_context: bool = False
    speculative: bool = True
    draft: Draft | None = None
    # Empty until the artifact has been packaged.
    artifact: str = ""
    weights: str = ""

    @property
    def slots(self) -> int:
        return self.overrides.slots or self.default_slots

    def with_state_copies(self, copies: int) -> "LaunchRequest":
        """Return the request for an engine that keeps several recurrent states for each slot."""
        state = {"state_bytes_per_slot": copies * self.shape.state_bytes_per_slot}
        return replace(self, shape=self.shape.model_copy(update=state))

    def launch(self, engine: str, **sizes: Any) -> Launch:
        return Launch(artifact=self.artifact, weights=self.weights, engine=engine, **sizes)


def plan_kv_cache(engine: str, request: LaunchRequest, memory: int) -> Launch:
    """Plan a replica in RAM with a KV cache, halving the default slots and context to fit."""
    context, slots = request.context, request.slots
    # Leave enough memory for the next release to be verified beside this one.
    budget = max(min(memory / 2 - request.weights_bytes, memory / 8), memory / 32)
    while request.shape.cache_bytes(context * slots, slots) > budget:
        if request.may_reduce_slots and slots > 1:
            slots //= 2
        elif request.may_reduce_context and context >= 2 * _MIN_DEFAULT_CONTEXT:
            context //= 2
        else:
            break
    return plan_in_ram(engine, request, memory, context, slots, cache_tokens=context * slots)


def plan_in_ram(
    engine: str, request: LaunchRequest, memory: int, context: int, slots: int, cache_tokens: int
) -> Launch:
    """Return a launch of exactly this size. Raise if it does not fit in `memory`."""
    needed = request.shape.replica_bytes(request.weights_bytes, cache_tokens, slots)
    if needed > _USABLE_MEMORY_SHARE * memory:
        cache = format_bytes(request.shape.cache_bytes(cache_tokens, slots))
        held = "KV cache and recurrent state" if request.shape.state_bytes_per_slot else "KV cache"
        raise ModelyardError(
            Code.DOES_NOT_FIT,
            f"The model needs {format_bytes(needed)} of memory "
            f"({format_bytes(request.weights_bytes)} of weights, and {cache} of {held} for "
            f"{pluralize(slots, 'slot')} of {context:,} tokens), "
            f"and there is {format_bytes(memory)}.",
            "Choose a smaller quant, context or number of slots.",
        )
    return request.launch(engine, context=context, slots=slots, memory_bytes=needed)
