"""What vLLM needs from the GPUs. It is checked at submission, since vLLM would exit at start."""

import re
from pathlib import Path

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.checkpoint import Shape

_TORCH_CUDA_VERSION = re.compile(r"""^cuda\b.*= ['"](\d+)\.""", re.MULTILINE)
# The oldest GPUs on which vLLM 0.32 accepts each quantization. Its kernels may need newer ones.
_MIN_COMPUTE_CAPABILITY = {"fp8": (7, 5), "mxfp4": (8, 0), "awq": (7, 5)}


def require_even_split(shape: Shape, gpus: int) -> None:
    """Raise unless tensor parallelism can divide the attention heads among this many GPUs."""
    if not _splits_evenly(shape, gpus):
        counts = [n for n in range(1, max(gpus, 8) + 1) if _splits_evenly(shape, n)]
        raise ModelyardError(
            Code.INVALID_SPEC,
            f"vLLM cannot divide the model's {shape.attention_heads} attention heads and "
            f"{shape.kv_heads} KV heads among {gpus} GPUs.",
            f"Set `gpus` to one of: {', '.join(map(str, counts))}.",
        )


def _splits_evenly(shape: Shape, gpus: int) -> bool:
    """KV heads are replicated if there are fewer of them than GPUs. Unknown counts (0) pass."""
    kv_heads_split = shape.kv_heads % gpus == 0 or gpus % shape.kv_heads == 0
    return shape.attention_heads % gpus == 0 and kv_heads_split


def require_whole_gpus(gpus: int) -> None:
    """Raise if a replica that spans several GPUs could be assigned a MIG instance."""
    if gpus > 1 and any(gpu.is_mig_instance for gpu in machine.gpus()):
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"`gpus` is {gpus}, but a replica cannot span MIG instances.",
            "Set `gpus` to 1, or list only whole GPUs in the server's CUDA_VISIBLE_DEVICES.",
        )


def require_compute_capability(quant: str) -> None:
    """Raise if a replica could be assigned a GPU that is known to be too old for a quantization."""
    needed = _MIN_COMPUTE_CAPABILITY.get(quant, (0, 0))
    for gpu in machine.gpus():
        if (found := gpu.compute_capability) and found < needed:
            raise ModelyardError(
                Code.UNSUPPORTED,
                f"vLLM needs compute capability {needed[0]}.{needed[1]} for {quant}, "
                f"and the {gpu.name} has {found[0]}.{found[1]}.",
                "List only newer GPUs in the server's CUDA_VISIBLE_DEVICES, or release an fp8, "
                "MXFP4 or 16-bit checkpoint with --quant q8_0, for llama.cpp.",
            )


def require_driver_for(program: Path) -> None:
    """Raise if the driver is known to predate the major CUDA version of vLLM's PyTorch."""
    needed, supported = _built_for_cuda(program), machine.driver_cuda_version()
    if needed and supported and supported[0] < needed:
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"This vLLM is built for CUDA {needed}, and the NVIDIA driver supports only "
            f"CUDA {supported[0]}.{supported[1]}.",
            f"Update the driver, or install a vLLM that is built for CUDA {supported[0]}. "
            "To release on the CPU, set `gpus` to 0.",
        )


def _built_for_cuda(program: Path) -> int | None:
    for file in program.resolve().parents[1].glob("lib/python*/site-packages/torch/version.py"):
        if match := _TORCH_CUDA_VERSION.search(file.read_text(encoding="utf-8")):
            return int(match[1])
    return None
