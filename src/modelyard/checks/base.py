"""The interface that every check implements."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from pydantic import BaseModel

from modelyard.checks.catalog import Catalog
from modelyard.checks.presentation import Chart, KeyMetric, ReportRow, Samples, Table
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.core.validation import parse
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.regression import Measurement
from modelyard.schemas.spec import Spec
from modelyard.schemas.tasks import GENERATING, Task

if TYPE_CHECKING:
    from modelyard.checks.subject import Subject

C = TypeVar("C", bound=BaseModel)  # A check's config.
M = TypeVar("M")  # What it measures.
T = TypeVar("T")


class Skip(NamedTuple):
    """Why a check does not run. The reason completes "Safety was not checked: ..."."""

    reason: str
    hint: str = ""


async def _discard(partial: Any) -> None:
    pass


@dataclass
class CheckContext(Generic[C, M]):
    """One run of one check."""

    subject: "Subject"
    config: C
    baseline: Measurement | None = None  # In a suite, the accepted measurement.
    is_accepting: bool = False  # Whether this run is to become the baseline.
    partial: M | None = None  # An incomplete measurement from the cache, to resume from.
    save: Callable[[M], Awaitable[None]] = _discard  # Caches an incomplete measurement.
    _memo: dict[object, Any] = field(default_factory=dict)

    async def once(self, compute: Callable[[Any], Awaitable[T]]) -> T:
        """Return `compute(self)`, which is called only once in this run."""
        if compute not in self._memo:
            self._memo[compute] = await compute(self)
        result: T = self._memo[compute]
        return result


class Check(ABC, Generic[C, M]):
    """Measures a subject, and judges the measurement against limits or a baseline.

    Only `name`, `config_type`, `measure` and `judge` are required. Checks that share a name are
    one check to users, and differ in the tasks that they apply to.
    """

    name: ClassVar[str]  # Its key in specs, policies, suites and evidence.
    description: ClassVar[str] = ""  # How to read its results, for the pages.
    config_type: type[C]
    limit_type: ClassVar[type[BaseModel] | None] = None  # Its table in a policy, if it has one.
    tasks: ClassVar[tuple[Task, ...]] = GENERATING
    unused_keys: ClassVar[tuple[str, ...]] = ()  # Config keys that its tasks cannot use.
    # The end of a failure's hint, which says how to loosen the check. A policy's limit drops it.
    loosening_hint: ClassVar[str] = ""
    is_timed: ClassVar[bool] = False  # Whether it needs the machine to itself.
    in_releases: ClassVar[bool] = True  # `modelyard check` runs the same checks.
    in_suites: ClassVar[bool] = True
    # The name and pydantic model that its measurements are cached under. Never change the name.
    cached_as: ClassVar[tuple[str, type[Any]] | None] = None

    @property
    def title(self) -> str:
        """The name that reports use."""
        return self.name

    @property
    def stage(self) -> str:
        """The name of the release stage that runs it."""
        return self.name

    # Configuration.

    def config_in(self, tables: BaseModel) -> C:
        """Return this check's table of a spec's `checks` or of a suite's case."""
        return _table(tables, self.name, self.config_type)

    def limit_in(self, limits: BaseModel) -> Any:
        """Return this check's table of a policy's `checks`, or None if it has no such table."""
        return _table(limits, self.name, self.limit_type) if self.limit_type else None

    def tighten(self, config: C, limit: Any) -> C:
        """Return the config with the policy's limits filled in. Raise if it loosens one."""
        return config

    def validate(self, config: C, limit: Any, spec: Spec, inputs: Inputs) -> None:
        """Raise, at submission, if the spec or the policy sets a limit that cannot be measured."""

    async def validate_references(
        self, config: C, inputs: Inputs, catalog: Catalog, settings: Settings
    ) -> None:
        """Raise, at submission, if a file or a release that the config names cannot be used."""

    def needs_admin(self, config: C) -> bool:
        """Return whether only an admin may submit this config."""
        return False

    def policy_needs_admin(self, limit: Any, spec: Spec) -> bool:
        """Return whether the spec itself chooses what the policy's limit is measured on."""
        return False

    def is_gate(self, config: C, spec: Spec, inputs: Inputs) -> bool:
        """Return whether promotion waits for this check. If not, it runs after promotion."""
        return True

    # Running.

    def skip_reason(self, context: CheckContext[C, M]) -> Skip | None:
        """Return why this subject cannot be checked, if it cannot."""
        return None

    async def cache_key(self, context: CheckContext[C, M]) -> str:
        """Return a digest of all that the measurement depends on. `cached_as` requires this."""
        raise NotImplementedError

    async def is_complete(self, context: CheckContext[C, M], cached: M) -> bool:
        """Return whether a cached measurement is enough. If not, `measure` resumes from it."""
        return True

    @abstractmethod
    async def measure(self, context: CheckContext[C, M]) -> M:
        """Measure the subject. A `ModelyardError` makes the verdict `error`."""

    async def measure_baseline(self, context: CheckContext[C, M]) -> None:
        """Cache what `measure` needs from the live release, which a swap is about to stop.

        A check that compares with that release names it as `compared_with` in its evidence's
        details, and is run again if another goes live before the promotion.
        """

    def is_cacheable(self, measurement: M) -> bool:
        return True

    async def annotate(self, context: CheckContext[C, M], measurement: M) -> M:
        """Add whatever the verdict depends on that the cache key does not cover."""
        return measurement

    @abstractmethod
    def judge(self, context: CheckContext[C, M], measurement: M) -> Evidence:
        """Return the verdict and the evidence for it. This does no I/O."""

    # Presentation. These are called only for evidence that has metrics.

    def rows(self, evidence: Evidence) -> Iterable[ReportRow]:
        """Yield the report's rows. The first is given the check's title and verdict."""
        limits = ", ".join(f"{name} {value:g}" for name, value in evidence.limits.items())
        yield ReportRow(evidence.summary, limits)

    def charts(self, evidence: Evidence, others: Mapping[str, Evidence]) -> Iterable[Chart]:
        """Yield the release page's charts. `others` is the evidence of all of its checks."""
        return ()

    def key_metrics(self, evidence: Evidence) -> Iterable[KeyMetric]:
        """Yield the rows of a comparison of two releases, which are matched by their labels."""
        return (KeyMetric(name, value) for name, value in evidence.metrics.items())

    def describe_workload(self, evidence: Evidence) -> str:
        """Return what it was measured on. A comparison points out if this differs."""
        return ""

    def table(self, evidence: Evidence) -> Table | None:
        """Return a detailed table for the terminal."""
        return None

    def samples(self, evidence: Evidence) -> Samples | None:
        """Return the replies that a reader should see."""
        return None

    def headline(self, evidence: Evidence) -> tuple[float | None, str]:
        """Return the value and unit that a suite plots over time."""
        unit, value = next(iter(evidence.metrics.items()), ("", None))
        return value, unit

    def headline_limit(self, evidence: Evidence) -> float | None:
        """Return the value of the headline at which the check fails, if there is one."""
        return None


AnyCheck = Check[Any, Any]


def require_policy(holds: bool, key: str, wanted: str, *, table: str = "checks.") -> None:
    """Refuse a spec whose `checks.KEY` would loosen its model's policy."""
    if not holds:
        raise ModelyardError(
            Code.INVALID_SPEC,
            f"The model's policy requires '{table}{key}' to be {wanted}.",
            "A release may tighten a limit, but not loosen it. "
            "An admin can run `modelyard policy`.",
        )


def unmeasurable_limit(name: str, task: Task) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_SPEC,
        f"The model's policy limits 'checks.{name}', which cannot be checked for the task {task}.",
        "Release it under another name, or have an admin change the policy.",
    )


def _table(tables: BaseModel, name: str, model: type[C]) -> C:
    table = getattr(tables, name, {})
    try:
        return table if isinstance(table, model) else parse(model, table)
    except ModelyardError as error:
        message = f"In the table of the {name} check: {error.message}"
        raise ModelyardError(error.code, message, error.hint) from None
