"""The engine interface. Prompts arrive as token ids, so that all engines behave alike."""

import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Protocol

from modelyard.core.settings import Settings
from modelyard.engines.connection import ReplicaConnection
from modelyard.engines.grammars import GrammarSyntax
from modelyard.engines.planning import LaunchRequest, plan_kv_cache
from modelyard.packaging.gguf.header import Header
from modelyard.schemas.generation import Delta, Options, Token
from modelyard.schemas.launch import Command, Launch, Opener, ResourceOverrides
from modelyard.targets import environment_of


class Replica(Protocol):
    """A running engine that generates tokens."""

    async def is_up(self) -> bool:
        """Return whether its health check answers. This never raises."""

    def generate(self, prompt: list[int], options: Options) -> AsyncGenerator[Delta, None]:
        """Stream the replies. Each one's last delta has a `finish`. Closing the stream aborts them.

        The caller keeps `options.n` within the replica's slots, and sets a `max_tokens` that fits
        its context. A failure of the replica raises `engine_failed`.
        """

    def score(self, ids: list[int], first: int, top: int) -> AsyncGenerator[list[Token], None]:
        """Stream `ids[first:]`, each with its logprob given the ids before it.

        Each also has the `top` likeliest alternatives. The caller keeps `first` in the range from 1
        to `len(ids) - 1`, and the ids within the context. Closing the stream aborts the work.
        """

    async def tokenize(self, text: str) -> list[int] | None:
        """Tokenize with the tokenizer inside the weights file, or return None if it has none."""


class Predictor:
    """A running engine that answers each request with one reply. It listens only once warm."""

    def __init__(self, connection: ReplicaConnection) -> None:
        self._connection = connection

    async def is_up(self) -> bool:
        return await self._connection.is_up()

    async def predict(self, body: Any) -> Any:
        return await self._connection.call("/predict", body)


class Engine(ABC):
    """A program that serves artifacts, and the knowledge of how to size, start and call it."""

    name: ClassVar[str]  # Users write it in specs, and launches store it.
    formats: ClassVar[tuple[str, ...]]  # The names of the artifact formats that it runs.
    logs_output: ClassVar[bool] = False  # Whether its replicas' output goes to the release's log.
    is_optional: ClassVar[bool] = False  # Whether users install it separately.
    # Whether its waiting threads give up their cores. If they spin on, contention adds CPU time.
    yields_cpu: ClassVar[bool] = False
    grammar_syntax: ClassVar[GrammarSyntax] = "lark"  # What `Options.grammar` must be written in.

    def __init__(self, settings: Settings) -> None:
        self.settings, self.environment = settings, environment_of(settings)

    @abstractmethod
    def version(self) -> str:
        """Return a string that changes whenever its outputs or its speed may have."""

    @abstractmethod
    def command(self, launch: Launch, folder: Path) -> Command:
        """Return the command that serves the artifact in `folder`, on one address, behind a key."""

    @abstractmethod
    def connect(
        self, launch: Launch, connection: ReplicaConnection, folder: Path
    ) -> Replica | Predictor:
        """Return a client of one replica. `folder` has the artifact's files, but no weights."""

    @classmethod
    def samples_like_the_others(cls, options: Options) -> bool:
        """Return whether it takes these options, and samples with them as `Sampler` does."""
        return True

    def is_installed(self) -> bool:
        return True

    def probe_command(self) -> list[str] | None:
        """Return a command that `modelyard doctor` runs to see whether the engine loads here.

        It may print `NAME = 1` for each SIMD instruction set that the build uses.
        """
        return None

    def is_pinned(self) -> bool:
        """Return whether the settings choose this engine, so that no other is considered."""
        return False

    def is_preferred(self, overrides: ResourceOverrides) -> bool:
        """Return whether a checkpoint should be packaged for this engine without being asked."""
        return False

    def require_driver(self) -> None:  # noqa: B027
        """Raise if this machine's GPU driver is too old for the engine as it is installed."""

    def require_gguf(self, header: Header) -> None:  # noqa: B027
        """Raise if the engine cannot run the GGUF model that has, or will have, this header."""

    def require_quant(self, quant: str, overrides: ResourceOverrides) -> None:  # noqa: B027
        """Raise if the engine cannot run weights in this quantization here."""

    def plan(self, request: LaunchRequest) -> Launch:
        """Size a replica before its weights exist. Raise if it cannot fit."""
        return plan_kv_cache(self.name, request, self.environment.capacity.memory)

    def place(self, planned: Launch, overrides: ResourceOverrides) -> Launch:
        """Move a planned launch to an accelerator, if this build of the engine can use one."""
        return planned

    def launches(
        self, planned: Launch, weights: Opener, overrides: ResourceOverrides
    ) -> list[Launch]:
        """Return the launches that are worth benchmarking, the untuned one first.

        Raise if the engine cannot run these weights correctly.
        """
        return [self.place(planned, overrides)]


def python_probe(package: str, code: str) -> list[str] | None:
    """Return a command that imports `package` and runs `code`, or None if it is not installed."""
    return [sys.executable, "-c", f"import {package}; {code}"] if find_spec(package) else None


def as_arguments(flags: dict[str, Any]) -> list[str]:
    return [str(word) for pair in flags.items() for word in pair]
