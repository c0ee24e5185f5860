"""Estimates of the time and memory that calibration takes, from a model's shape alone."""

from modelyard.schemas.calibration import TEXT_SIZES, Method
from modelyard.schemas.checkpoint import Shape

# Floating-point operations for each parameter and token. Generating the text and collecting
# importance take 2 each. GPTQ runs the text twice, and multiplies each layer's inputs together.
_OPERATIONS: dict[Method, int] = {"gptq": 12, "importance": 4}
_OPERATIONS_PER_CORE_SECOND = 60e9
_OPERATIONS_PER_GPU_SECOND = 5e12
_MLP_WIDTHS = 4  # A typical MLP's width, in model widths.
_LOGIT_ROWS = 4 * 768


def estimate_seconds(shape: Shape, method: Method, cores: int, on_gpu: bool) -> float:
    speed = _OPERATIONS_PER_GPU_SECOND if on_gpu else cores * _OPERATIONS_PER_CORE_SECOND
    return _OPERATIONS[method] * shape.parameters * TEXT_SIZES[method].tokens / speed


def estimate_memory(shape: Shape, method: Method) -> int:
    """Estimate the peak, without torch itself and the memory-mapped checkpoint."""
    tokens, mlp = TEXT_SIZES[method].tokens, _MLP_WIDTHS * shape.width
    head = shape.vocabulary * shape.width
    generating = 2 * tokens * shape.cache_bytes_per_token + 4 * head
    layer = tokens * (4 * mlp + 6 * shape.width)
    if method == "importance":
        return max(generating, 4 * layer)
    quantizing = 2 * layer + 4 * mlp * mlp + 8 * mlp * shape.width
    return max(generating, 4 * quantizing, 4 * (head + _LOGIT_ROWS * shape.vocabulary))
