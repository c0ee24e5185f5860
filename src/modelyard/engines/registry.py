"""Every engine by name, and the rules that select among them.

Releases, suites and workers all select here. The registry is not in `__init__`, so that a replica
imports only its own engine.
"""

from typing import NamedTuple

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.engines.base import Engine
from modelyard.engines.llamacpp import LlamaCpp
from modelyard.engines.openvino import OpenVino
from modelyard.engines.planning import LaunchRequest
from modelyard.engines.predictor import FlowEngine, JudgeEngine, OnnxEngine
from modelyard.engines.transformers import Transformers
from modelyard.engines.vllm import Vllm
from modelyard.schemas.launch import AUTO_ENGINE, Launch, Opener, ResourceOverrides

# The last engine of each format is its fallback, which runs every artifact of that format.
ENGINES: dict[str, type[Engine]] = {
    engine.name: engine
    for engine in (OpenVino, LlamaCpp, Vllm, Transformers, OnnxEngine, FlowEngine, JudgeEngine)
}
DRAFTING_ENGINE = OpenVino.name  # The only one that can use a draft model.


class Selection(NamedTuple):
    """The ways to run one artifact."""

    launches: dict[str, list[Launch]]  # By engine. Each engine's untuned launch comes first.
    excluded: dict[str, str]  # Why each of the other engines cannot run it.
    reason: str = ""  # Why only one engine was considered, if so.

    @property
    def untuned(self) -> list[Launch]:
        return [launches[0] for launches in self.launches.values()]


def engines_for(*formats: str) -> list[str]:
    """Return the names of the engines that run any of these formats."""
    return [name for name, engine in ENGINES.items() if set(formats) & set(engine.formats)]


def select_format(
    formats: list[str], requested: str, overrides: ResourceOverrides, settings: Settings
) -> str:
    """Choose which of `formats`, in order of preference, to package a checkpoint in."""
    names = engines_for(*formats)
    if requested != AUTO_ENGINE and requested not in names:
        raise ModelyardError(
            Code.INVALID_SPEC,
            f"The engine {requested} cannot run this model, "
            f"whose artifact would be in the format {' or '.join(formats)}.",
            f"Leave --engine out, or choose from: {', '.join(names)}.",
        )
    if len(formats) == 1:
        return formats[0]
    engines = [ENGINES[name](settings) for name in names if requested in (AUTO_ENGINE, name)]
    chosen = (
        [engine for engine in engines if engine.is_pinned()]
        or [engine for engine in engines if engine.is_preferred(overrides)]
        or engines
    )
    return next(format for format in formats if any(format in each.formats for each in chosen))


def default_engine(format: str, requested: str, settings: Settings) -> Engine:
    """Return the engine to plan memory for: the requested one, or else the format's fallback."""
    return ENGINES[engines_for(format)[-1] if requested == AUTO_ENGINE else requested](settings)


def select_launches(
    format: str, requested: str, request: LaunchRequest, weights: Opener, settings: Settings
) -> Selection:
    """Return the launches that can run an artifact. Raise if there is none."""
    engines = [ENGINES[name](settings) for name in engines_for(format)]
    reason = ""
    if len(engines) == 1:
        reason = f"Only {engines[0].name} runs this artifact."
    elif request.draft:
        engines = [ENGINES[DRAFTING_ENGINE](settings)]
        reason = f"Only {DRAFTING_ENGINE} can use a draft model."
    elif requested != AUTO_ENGINE:
        engines, reason = [ENGINES[requested](settings)], f"The spec names {requested}."
    elif pinned := [engine for engine in engines if engine.is_pinned()]:
        engines, reason = pinned[:1], f"The server's settings name {pinned[0].name}."

    selection = Selection({}, {}, reason)
    for engine in engines:
        try:
            planned = engine.plan(request)
            selection.launches[engine.name] = engine.launches(planned, weights, request.overrides)
        except ModelyardError as error:
            if engine is engines[-1] and not selection.launches:
                raise
            selection.excluded[engine.name] = error.message
    return selection
