"""The programs that run artifacts."""

from collections.abc import Callable

from modelyard.domain.tasks import GENERATING, Task
from modelyard.engines.base import Engine
from modelyard.engines.llamacpp import LlamaCpp
from modelyard.engines.openvino import OpenVino
from modelyard.engines.predictor import Judge, Onnx, Python
from modelyard.settings import Settings

ENGINES: dict[str, Callable[[Settings], Engine]] = {
    "openvino": OpenVino,
    "llamacpp": LlamaCpp,
    "onnx": Onnx,
    "python": Python,
    "judge": Judge,
}


def engines_for(task: Task | None) -> list[str]:
    """The last runs every artifact of the task. None is a model that generates."""
    if task in (None, *GENERATING):
        return ["openvino", "llamacpp"]
    return ["python"] if task == "flow" else ["onnx"]
