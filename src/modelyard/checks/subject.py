"""The subject of a check: a release, a checkpoint in a suite, or an external endpoint."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel

from modelyard.checks.base import AnyCheck, Skip
from modelyard.checks.baseline.examples import Example, read_examples
from modelyard.checks.catalog import Catalog, ServedModel
from modelyard.checks.workloads import DEFAULT_TOKENS, TimedRequest, typical_request
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.machine import Hardware
from modelyard.core.progress import Progress
from modelyard.core.settings import Settings
from modelyard.jobs.specs import JobSpec
from modelyard.schemas.checkpoint import Checkpoint, Inputs
from modelyard.schemas.checks import Checks
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.spec import Spec, model_of
from modelyard.schemas.tasks import Task
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.traffic import Traffic

if TYPE_CHECKING:
    from modelyard.jobs.runner import JobRunner
    from modelyard.serving.judge import BuiltInJudge

R = TypeVar("R", bound=BaseModel)
E = TypeVar("E")
# Keeps Modelyard's other work off the machine, for a timed measurement.
Exclusive = Callable[[], AbstractAsyncContextManager[None]]

_NO_BASELINE_REPLICA = Skip("the case has no artifact on a replica of its own")


class Cache(Protocol):
    async def get(self, name: str, key: str, model: type[R]) -> R | None: ...

    async def put(self, name: str, key: str, result: BaseModel) -> None: ...

    async def get_many(self, name: str, keys: Sequence[str], model: type[R]) -> dict[str, R]: ...

    async def put_many(self, name: str, results: Mapping[str, BaseModel]) -> None: ...


class Identity(NamedTuple):
    """What is serving a subject, as cache keys name it."""

    replicas: object  # Equal for two subjects whose replicas give the same outputs.
    engine_version: str
    hardware: Hardware
    artifact: str
    dependencies: list[str]  # The replica sets of the releases that it calls.


class ModelProcess(Protocol):
    """The process that serves a subject, where a check may restart and inspect it."""

    @property
    def runs_on_cpu(self) -> bool: ...

    async def start(self) -> None:
        """Start it unless it is running, and wait until it is ready."""

    async def stop(self) -> None: ...

    def peak_memory(self) -> int: ...


class Subject(ABC):
    """Everything that a check may ask of the model that it checks, and of its surroundings."""

    settings: Settings
    spec: Spec
    inputs: Inputs
    checks: Checks  # The spec's, under the model's policy.
    progress: Progress
    jobs: "JobRunner"
    built_in_judge: "BuiltInJudge"
    traffic: Traffic  # The live requests that share the machine.
    overrides: Mapping[str, AnyCheck | Skip]  # By name, in place of the registered checks.
    evidence: Mapping[str, Evidence] = MappingProxyType({})  # From the checks that ran earlier.
    catalog: Catalog = Catalog()
    cache: Cache | None = None
    process: ModelProcess | None = None
    yields_cpu: bool = False  # Whether its CPU time measures its work, even on contended cores.
    exclusive: Exclusive = staticmethod(nullcontext)
    # Runs a suite's accepted baseline beside the subject, or says why it does not.
    open_baseline: "Callable[[], AbstractAsyncContextManager[Subject | Skip]]" = staticmethod(
        lambda: nullcontext(_NO_BASELINE_REPLICA)
    )

    @property
    def task(self) -> Task:
        return self.inputs.task

    @abstractmethod
    async def endpoint(self) -> Endpoint:
        """Return the endpoint, once a replica is ready."""

    async def endpoint_as(self, expected: type[E]) -> E:
        """Return the endpoint, whose type the check knows from its own `tasks`."""
        endpoint = await self.endpoint()
        assert isinstance(endpoint, expected)
        return endpoint

    async def as_served_model(self) -> ServedModel:
        """Return the subject in the form that the catalog gives other releases in."""
        has_defaults = self.spec.generation != self.spec.generation.without_defaults()
        keys = "own", "without defaults" if has_defaults else ""  # Nothing here is cached.
        return ServedModel(model_of(self.spec), self.task, keys[0], self.endpoint, keys[1])

    async def identity(self) -> Identity:
        """Return the parts of a cache key. Only a subject that has a `cache` is asked."""
        raise NotImplementedError

    async def original(self) -> Checkpoint:
        """Return the checkpoint to verify against."""
        assert self.inputs.original
        return self.inputs.original

    async def run_reference(self, job: JobSpec[R], progress: Progress) -> R:
        """Run a job that loads the original's weights. The replica may be stopped meanwhile."""
        return await self.jobs.run(job, progress)

    async def dependency(self, name: str, task: Task) -> tuple[str, EncoderEndpoint]:
        """Return the id and the endpoint of another release, such as a judge."""
        message = f"With no server, the release {name} cannot be used."
        raise ModelyardError(Code.INVALID_SPEC, message, "Name a URL instead.")

    async def timed_request(self, tokens: tuple[int, int] = DEFAULT_TOKENS) -> TimedRequest:
        """Return a function that sends one typical request and times it."""
        return typical_request(await self.endpoint(), self.spec.samples, tokens)

    async def examples(self, file: Path, max_tokens: int) -> list[Example]:
        """Read a labelled file in the form that suits the subject's task."""
        return read_examples(await self.endpoint(), file, max_tokens)

    @asynccontextmanager
    async def dedicated_request(self) -> AsyncIterator[tuple[TimedRequest, int, bool]]:
        """Yield a request for a load test, its replica's slots, and whether others share that."""
        yield await self.timed_request(), (await self.endpoint()).launch.slots, False
