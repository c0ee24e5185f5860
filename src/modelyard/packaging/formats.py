"""Artifact formats: the quantizations that each offers, and how large its weights will be."""

from typing import ClassVar

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.gguf.quantize import KEEP_MXFP4
from modelyard.schemas.artifact import Contents
from modelyard.schemas.calibration import MIXED_QUANTS
from modelyard.schemas.checkpoint import Shape
from modelyard.schemas.quant import ENCODER_QUANTS, QUANTS


class ArtifactFormat:
    name: ClassVar[str]  # Stored with each release.
    extension: ClassVar[str]  # Part of the name of the file that an engine opens.
    quants: ClassVar[tuple[str, ...]] = ()  # Those that packaging can produce.
    default_quant: ClassVar[str] = ""
    auto_quants: ClassVar[tuple[str, ...]] = ()  # Those that `quant = auto` chooses from.
    # Added to an artifact's cache key, where another format has a quantization of the same name.
    cache_key: ClassVar[tuple[str, ...]] = ()
    loads_in_transformers: ClassVar[bool] = False
    adopts_prequantized: ClassVar[bool] = False  # Whether it takes a quantized checkpoint as it is.

    def estimate_bytes(self, shape: Shape, quant: str) -> int:
        """Estimate the size of the packaged weights."""
        return int(shape.parameters * (QUANTS | ENCODER_QUANTS)[quant].bits / 8)

    def needs_quantizer(self, quant: str) -> bool:
        """Return whether packaging needs the `llama-quantize` program."""
        return False

    def require_writable(self, shape: Shape, quant: str) -> None:
        """Raise if this model cannot be written in one of the format's own quantizations."""


class Gguf(ArtifactFormat):
    name, extension = "gguf", ".gguf"
    quants = tuple(quant for quant in QUANTS if quant != "fp8")
    default_quant = "q8_0"
    auto_quants = ("q4_0", "q4_k_m", "q5_0", "q5_k_m", "q6_k", "q8_0", "bf16")

    def estimate_bytes(self, shape: Shape, quant: str) -> int:
        quant = "q5_0" if quant in MIXED_QUANTS else quant  # Only packaging finds a mixture's size.
        kind = QUANTS[quant]
        bits, embedding_bits = kind.bits, max(kind.bits, QUANTS["q8_0"].bits)
        if kind.external and shape.width % 256:
            bits = kind.fallback_bits or bits
        elif kind.external:
            embedding_bits = QUANTS["q6_k"].bits if shape.tied else bits
        kept = shape.mxfp4_parameters if quant in KEEP_MXFP4 else 0
        saved = int(kept * (bits - QUANTS["mxfp4"].bits) / 8)
        return _decoder_bytes(shape, bits, embedding_bits) - saved

    def needs_quantizer(self, quant: str) -> bool:
        return quant in QUANTS and QUANTS[quant].external


class Safetensors(ArtifactFormat):
    name, extension = "safetensors", ".safetensors"
    quants = auto_quants = ("fp8", "bf16")
    default_quant = "bf16"
    cache_key = ("safetensors",)
    adopts_prequantized = True
    loads_in_transformers = True

    def estimate_bytes(self, shape: Shape, quant: str) -> int:
        return _decoder_bytes(shape, QUANTS[quant].bits, embedding_bits=16)

    def require_writable(self, shape: Shape, quant: str) -> None:
        if quant == "fp8" and not shape.supports_fp8:
            raise ModelyardError(
                Code.UNSUPPORTED,
                "fp8 is written only for models whose layers are plain Linear attention and MLPs.",
                "Use --quant bf16, or release a checkpoint that is already fp8.",
            )


class Pretrained(ArtifactFormat):
    """What transformers' own `save_pretrained` writes, for a model that is not converted."""

    name, extension = "transformers", ".safetensors"
    quants, auto_quants = ("bf16", "f16", "f32"), ("bf16", "f32")
    default_quant = "bf16"
    cache_key = ("transformers",)
    loads_in_transformers = True


class Onnx(ArtifactFormat):
    name, extension = "onnx", ".onnx"
    quants = auto_quants = tuple(ENCODER_QUANTS)
    default_quant = "f32"


class Python(ArtifactFormat):
    name, extension = "python", ".py"


FORMATS = {
    format.name: format for format in (Gguf(), Safetensors(), Pretrained(), Onnx(), Python())
}


def format_of(artifact: Contents) -> ArtifactFormat:
    """Return the format of a packaged artifact, by default from the name of its weights file."""
    if artifact.format_name:
        return FORMATS[artifact.format_name]
    name = artifact.weights.lower().removesuffix(".index.json")
    return next(format for format in FORMATS.values() if name.endswith(format.extension))


def _decoder_bytes(shape: Shape, bits: float, embedding_bits: float) -> int:
    embeddings = shape.vocabulary * shape.width * (1 if shape.tied else 2)
    return int((embeddings * embedding_bits + (shape.parameters - embeddings) * bits) / 8)
