"""The quantizations that a release can ask for."""

from typing import NamedTuple


class Quant(NamedTuple):
    bits: float  # Approximate bits per weight, for planning only.
    external: bool = False  # Whether it needs llama-quantize; `gguf` cannot write K-quants.
    fallback_bits: float | None = None  # A K-quant's bits if rows are not multiples of 256.


QUANTS = {
    "f32": Quant(32),
    "bf16": Quant(16),
    "f16": Quant(16),
    "q8_0": Quant(8.5),
    "fp8": Quant(8),
    "q6_k": Quant(6.6, external=True, fallback_bits=8.2),
    "q5_1": Quant(6.0),
    "q5_k_m": Quant(5.7, external=True, fallback_bits=6.2),
    "q5_0": Quant(5.5),
    "q4_1": Quant(5.0),
    "q4_k_m": Quant(4.9, external=True, fallback_bits=5.7),
    "q4_0": Quant(4.5),
    "mxfp4": Quant(4.25),
    "tq2_0": Quant(2.06),
    "tq1_0": Quant(1.69),
}
DEQUANTIZABLE = ("fp8", "mxfp4")  # A checkpoint in one of these can also be converted.
PREQUANTIZED = ("awq", "gptq", "compressed-tensors", *DEQUANTIZABLE)  # vLLM serves these unchanged.
ENCODER_QUANTS = {"int8": Quant(8), "f32": Quant(32)}
AS_GIVEN = "as given"  # The quant of an ONNX file or a flow, which is released unchanged.
AUTO = "auto"


def validate_quant(name: str) -> str:
    if name.lower() not in (known := [AUTO, *QUANTS | ENCODER_QUANTS]):
        raise ValueError(f"It should be one of {', '.join(known)}")
    return name.lower()
