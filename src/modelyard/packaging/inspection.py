"""Inspecting a submitted checkpoint from its configs and headers, and pinning its files."""

import os
import zipfile
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from modelyard.client.folders import looks_like_path
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import refuse_lfs_pointer
from modelyard.packaging import safetensors
from modelyard.packaging.adapter import Adapter, no_effect_error
from modelyard.packaging.architectures import architecture_of
from modelyard.packaging.architectures.base import Architecture
from modelyard.packaging.dequantize import quantized_with
from modelyard.packaging.gguf import prebuilt
from modelyard.packaging.gguf.header import Header, read_header
from modelyard.packaging.model_classes import require_text_model
from modelyard.packaging.sources import Sources
from modelyard.packaging.sources.base import Source
from modelyard.schemas.checkpoint import Checkpoint, Form, Shape
from modelyard.schemas.layout import (
    ADAPTER_CONFIG,
    CONFIG,
    has_tokenizer,
    is_image_classifier,
    is_pickled,
    is_weights,
)
from modelyard.schemas.quant import DEQUANTIZABLE, PREQUANTIZED
from modelyard.schemas.spec import Spec


class SourceWithBase(NamedTuple):
    source: Source
    base: Source | None  # If the source is an adapter.

    @property
    def full_weights(self) -> Source:
        return self.base or self.source

    def pin(self) -> Checkpoint:
        return _pin(self.source, _pin(self.base, None) if self.base else None)


class SubmittedSource:
    """The source and the original that a spec names. Each is looked up once, on first use."""

    def __init__(self, spec: Spec, sources: Sources) -> None:
        self.spec, self.sources = spec, sources

    @cached_property
    def source(self) -> Source:
        return self.sources.find(self.spec.source, self.spec.quant)

    @property
    def form(self) -> Form:
        return self.source.layout.form

    @cached_property
    def prequantized(self) -> str | None:
        """The method of a quantized checkpoint that vLLM can serve unchanged, such as awq."""
        method = _quant_of(self.source)
        return method if method in PREQUANTIZED else None

    @cached_property
    def model(self) -> SourceWithBase:
        """The source, with its base if it is an adapter."""
        original = self.original
        is_adapter = self.form == "adapter"
        if self.spec.base and not (is_adapter or (original and original.base)):
            message = f"{self.spec.source} is not an adapter, so it has no base."
            raise ModelyardError(Code.INVALID_SPEC, message, "Drop --base.")
        if self.form == "gguf" or self.prequantized not in (None, *DEQUANTIZABLE):
            return SourceWithBase(self.source, None)
        return self._with_base(self.source)

    @cached_property
    def original(self) -> SourceWithBase | None:
        """What the spec names to verify against. It may be of any architecture."""
        if not (name := self.spec.original):
            return None
        if (original := self.sources.find(name)).layout.form not in ("weights", "adapter"):
            raise ModelyardError(
                Code.INVALID_SPEC,
                f"The original, {name}, is one file, such as a GGUF file.",
                "Name the checkpoint that it was made from, which transformers can run.",
            )
        return self._with_base(original)

    def pin(self) -> Checkpoint:
        return self.model.pin()

    def pin_original(self) -> Checkpoint | None:
        return self.original.pin() if self.original else None

    def architecture(self) -> Architecture:
        return _architecture(self.model.full_weights)

    def decoder_shape(self) -> Shape:
        architecture = self.architecture()
        if _quant_of(self.model.full_weights) != "mxfp4" or self._adapts_experts():
            return architecture.shape()
        kept = {"mxfp4_parameters": architecture.expert_parameters()}
        return architecture.shape().model_copy(update=kept)

    @cached_property
    def gguf_headers(self) -> list[Header]:
        """The header of each part of a GGUF file."""
        headers = []
        for name in self.source.layout.names:
            with self.source.open(name) as stream:
                headers.append(read_header(stream, name))
        return headers

    def inspect_gguf(self) -> tuple[Shape, str]:
        """Return the shape and the quantization of a GGUF file."""
        source, headers = self.model.source, self.gguf_headers
        shape = prebuilt.shape_of(headers, source.location)
        quant = prebuilt.quant_of(headers[0])
        if self.spec.quant not in (None, quant):
            why = f"{source.layout.names[0]} is {quant}, and a GGUF file is released unchanged."
            raise self._cannot_requantize(why)
        if self.original:
            return _limit_context(shape, self.original.full_weights), quant
        prebuilt.require_known_tokenizer(headers[0])
        return shape, quant

    def require_servable_unchanged(self) -> None:
        """Raise unless a quantized checkpoint can be given to vLLM as it is."""
        source = self.model.source
        if self.spec.quant not in (None, self.prequantized):
            raise self._cannot_requantize(
                f"{source.location} is already quantized, with {self.prequantized}, "
                "and is released unchanged."
            )
        if any(map(is_pickled, source.layout.names)):
            message = f"The weights of {source.location} are pickles, which vLLM is never given."
            raise ModelyardError(Code.UNSUPPORTED, message, "Save them as safetensors.")
        _require_valid_files(self.model)

    def _adapts_experts(self) -> bool:
        if not self.model.base:
            return False
        config = self.source.read_json(ADAPTER_CONFIG)
        return bool(Adapter.parse(config, self.source.location).target_parameters)

    def _cannot_requantize(self, why: str) -> ModelyardError:
        hint = f"Drop --quant, or release its source checkpoint as {self.spec.quant}."
        return ModelyardError(Code.INVALID_SPEC, why, hint)

    def _with_base(self, source: Source) -> SourceWithBase:
        base = self._find_base(source) if source.layout.form == "adapter" else None
        model = SourceWithBase(source, base)
        if (method := _quant_of(model.full_weights)) not in (None, *DEQUANTIZABLE):
            name = f"The base {base.location}" if base else source.location
            hint = "Name the 16-bit model that it was made from"
            raise ModelyardError(
                Code.UNSUPPORTED,
                f"{name} is already quantized, with {method}.",
                f"{hint} with --base." if base else f"{hint}.",
            )
        _require_valid_files(model)
        return model

    def _find_base(self, source: Source) -> Source:
        adapter = Adapter.parse(source.read_json(ADAPTER_CONFIG), source.location)
        name = self.spec.base or adapter.base_model_name_or_path
        hint = "Name the model that it was trained on with --base."
        # A config from the hub or an upload must never open a path on the server.
        is_trusted = self.spec.base or source.origin == "folder"
        if not name or (looks_like_path(name) and not is_trusted):
            message = f"The adapter {source.location} names no base that is here: {name!r}."
            raise ModelyardError(Code.SOURCE_NOT_FOUND, message, hint)
        try:
            base = self.sources.find(name)
        except ModelyardError as error:
            if self.spec.base or not error.is_a(Code.SOURCE_NOT_FOUND):
                raise
            message = f"The adapter's base was not found. {error.message}"
            raise ModelyardError(error.code, message, f"{error.hint} {hint}") from None
        if (form := base.layout.form) != "weights":
            message = f"The base {name} is not a whole model's weights, but of the form {form}."
            raise ModelyardError(Code.UNSUPPORTED, message, hint)
        return base


def _quant_of(source: Source) -> str | None:
    return quantized_with(source.read_json(CONFIG)) if source.layout.form == "weights" else None


def _pin(source: Source, base: Checkpoint | None) -> Checkpoint:
    quant = _quant_of(source)
    return source.pin(base).model_copy(update={"quant": quant if quant in DEQUANTIZABLE else None})


def _architecture(source: Source) -> Architecture:
    return architecture_of(source.read_json(CONFIG), source.location)


def _limit_context(shape: Shape, original: Source) -> Shape:
    """Apply the original's limit, since a GGUF file may have lost its sliding window."""
    with suppress(ModelyardError):  # Its architecture may be one that is not converted.
        own = _architecture(original).shape()
        if own.context_note and own.max_context < shape.max_context:
            limits = own.model_dump(include={"max_context", "usual_context", "context_note"})
            return shape.model_copy(update=limits)
    return shape


def _require_valid_files(model: SourceWithBase) -> None:
    parts = {model.source, model.full_weights}
    weights, can_tokenize = model.full_weights, any(has_tokenizer(p.layout.names) for p in parts)
    config = weights.read_json(CONFIG)
    require_text_model(config, weights.location, has_tokenizer=can_tokenize)
    if not (can_tokenize or is_image_classifier(config)):
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{model.source.location} has no tokenizer.",
            "Save it there with tokenizer.save_pretrained.",
        )
    for part in parts:
        for name in part.layout.names:
            if name.endswith(".json") and name not in ("tokenizer.json", "modules.json"):
                part.read_json(name)
            elif part.origin != "hub":  # The hub's files are verified by their checksums.
                _require_valid_header(part, name)


def _require_valid_header(source: Source, name: str) -> None:
    with source.open(name) as stream:
        start = stream.read(64)
        refuse_lfs_pointer(start, name)
        stream.seek(0)
        if is_pickled(name):
            if len(start) < 64 or (start.startswith(b"PK") and not zipfile.is_zipfile(stream)):
                raise safetensors.truncated_error(name, stream.seek(0, os.SEEK_END))
        elif is_weights(name):
            header = safetensors.read_header(stream, name)
            if source.layout.form == "adapter" and not header:
                raise no_effect_error()
