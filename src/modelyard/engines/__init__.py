"""The programs that run artifacts, one module each."""

from collections.abc import Callable

from modelyard.engines.base import Engine
from modelyard.engines.llamacpp import LlamaCpp
from modelyard.settings import Settings

ENGINES: dict[str, Callable[[Settings], Engine]] = {"llamacpp": LlamaCpp}
DEFAULT_ENGINE = "llamacpp"
