"""The programs that run artifacts, one module each."""

from collections.abc import Callable

from modelyard.engines.base import Engine
from modelyard.engines.llamacpp import LlamaCpp
from modelyard.engines.openvino import OpenVino
from modelyard.settings import Settings

ENGINES: dict[str, Callable[[Settings], Engine]] = {"openvino": OpenVino, "llamacpp": LlamaCpp}
DEFAULT_ENGINE = "llamacpp"  # it reads every artifact
