"""Generative models: causal language models, their adapters, and GGUF files."""

import asyncio
from dataclasses import replace
from functools import partial

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.engines.planning import LaunchRequest
from modelyard.engines.registry import ENGINES, engines_for, select_format
from modelyard.engines.transformers import Transformers
from modelyard.jobs.specs import PackageJob
from modelyard.kinds.base import (
    CHECKPOINT_KEYS,
    COMMON_KEYS,
    ModelKind,
    overrides_of,
    resolve_context,
)
from modelyard.kinds.draft_model import inspect_draft
from modelyard.kinds.fallback import shape_in_transformers
from modelyard.packaging.formats import FORMATS
from modelyard.packaging.gguf.header import Header
from modelyard.packaging.gguf.preview import preview_header
from modelyard.packaging.gguf.requantize import find_quantizer
from modelyard.packaging.inspection import SubmittedSource
from modelyard.packaging.model_classes import require_generative
from modelyard.schemas.checkpoint import Inputs, Shape
from modelyard.schemas.launch import AUTO_ENGINE, Launch
from modelyard.schemas.layout import CONFIG
from modelyard.schemas.quant import AUTO, DEQUANTIZABLE
from modelyard.schemas.spec import MIN_CONTEXT, Spec, without_swept_keys
from modelyard.serving.engine_endpoint import EngineEndpoint
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.serving.router import Router

_DEFAULT_SLOTS = 4
_SPECULATION_KEYS = "speculative_decoding", "draft_model"


class GenerativeKind(ModelKind):
    name, description = "generative", "a generative model"
    spec_keys = (
        *COMMON_KEYS,
        *CHECKPOINT_KEYS,
        *_SPECULATION_KEYS,
        "generation",
        "sweep",
        "gpus",
        "calibration",
    )
    converted_formats = ("gguf", "safetensors")  # In order of preference.
    fallback_format = "transformers"
    formats = (*converted_formats, fallback_format)

    def recognizes(self, submitted: SubmittedSource) -> bool:
        return True

    def inspect(self, submitted: SubmittedSource, settings: Settings) -> Inputs:
        spec, quant = submitted.spec, None
        if submitted.form == "gguf":
            shape, quant = submitted.inspect_gguf()
            format = select_format(["gguf"], spec.engine, overrides_of(spec), settings)
        else:
            weights = submitted.model.full_weights
            require_generative(weights.read_json(CONFIG), weights.location)
            if self._is_served_unchanged(submitted, settings):
                shape, quant = _prequantized_shape(submitted), submitted.prequantized
                format = select_format(["safetensors"], spec.engine, overrides_of(spec), settings)
            else:
                shape, format = self._inspect_weights(submitted, settings)
        if format == "gguf" and spec.engine != AUTO_ENGINE:
            ENGINES[spec.engine](settings).require_gguf(_gguf_header(submitted))
        if FORMATS[format].loads_in_transformers:  # Its engines apply every sliding window.
            shape = shape.with_window_applied()
        draft = None
        if spec.draft_model:
            header = _gguf_header(submitted) if format == "gguf" else None
            draft = inspect_draft(submitted, header, settings)
        # This is last, because hashing a folder takes the longest.
        checkpoint = submitted.pin()
        loads_in_transformers = not quant or checkpoint.quant in DEQUANTIZABLE
        return Inputs(
            kind=self.name,
            task="chat",
            format=format,
            checkpoint=checkpoint,
            original=submitted.pin_original() or (checkpoint if loads_in_transformers else None),
            shape=shape,
            ready_made=quant,
            draft=draft,
        )

    def _is_served_unchanged(self, submitted: SubmittedSource, settings: Settings) -> bool:
        """Return whether a quantized checkpoint goes to vLLM as it is, or else is dequantized."""
        spec, method = submitted.spec, submitted.prequantized
        if not method or method not in DEQUANTIZABLE:
            return bool(method)
        if spec.quant not in (None, AUTO, method) or spec.engine == Transformers.name:
            return False
        formats, overrides = list(self.converted_formats), overrides_of(spec)
        chosen = select_format(formats, spec.engine, overrides, settings)
        return FORMATS[chosen].adopts_prequantized or spec.quant == "fp8"  # GGUF has no fp8.

    def _inspect_weights(self, submitted: SubmittedSource, settings: Settings) -> tuple[Shape, str]:
        """Return the shape and the format. Fall back to transformers if no converter takes it."""
        spec, fallback = submitted.spec, self.fallback_format
        engines, refusal = engines_for(fallback), None
        if spec.engine != engines[-1]:
            try:
                shape = submitted.decoder_shape()
            except ModelyardError as error:
                if not error.is_a(Code.UNSUPPORTED):
                    raise
                refusal = error
            else:
                return shape, self.choose_format(list(self.converted_formats), spec, settings)
        shape = shape_in_transformers(submitted.model.full_weights)
        needs_converter = {
            "--quant": spec.quant not in (None, AUTO, *FORMATS[fallback].quants),
            "--engine": spec.engine not in (AUTO_ENGINE, *engines),
        }
        if refusal and (flags := [flag for flag, is_set in needs_converter.items() if is_set]):
            hint = f"Leave out {' and '.join(flags)} to serve it with transformers. {refusal.hint}"
            raise ModelyardError(refusal.code, refusal.message, hint)
        return shape, self.choose_format([fallback], spec, settings)

    def packaging_job(self, inputs: Inputs, quant: str, settings: Settings) -> PackageJob:
        return PackageJob(inputs=inputs, quant=quant, quantizer=find_quantizer(settings.tools))

    def launch_request(self, spec: Spec, inputs: Inputs, weights_bytes: int) -> LaunchRequest:
        return LaunchRequest(
            shape=inputs.shape,
            weights_bytes=weights_bytes,
            context=resolve_context(spec, inputs, MIN_CONTEXT),
            default_slots=max(_DEFAULT_SLOTS, without_swept_keys(spec).best_of),
            overrides=overrides_of(spec),
            may_reduce_slots=not spec.slots,
            may_reduce_context=not spec.context,
            speculative=spec.speculative_decoding,
            draft=inputs.draft,
        )

    async def open(
        self,
        release: str,
        spec: Spec,
        launch: Launch,
        replica_manager: ReplicaManager,
        router: Router | None,
    ) -> EngineEndpoint:
        endpoint = await replica_manager.endpoint(launch, spec.generation)
        await asyncio.to_thread(endpoint.prompter.validate)
        find_reward = partial(router.dependency, task="rerank") if router else None
        return replace(endpoint, find_reward=find_reward)


def _prequantized_shape(submitted: SubmittedSource) -> Shape:
    """vLLM needs no converter, so transformers gives the sizes of any other architecture."""
    submitted.require_servable_unchanged()
    try:
        return submitted.decoder_shape()
    except ModelyardError as error:
        if not error.is_a(Code.UNSUPPORTED):
            raise
    return shape_in_transformers(submitted.source)


def _gguf_header(submitted: SubmittedSource) -> Header:
    if submitted.form == "gguf":
        return submitted.gguf_headers[0]
    return preview_header(submitted.architecture())
