"""How an artifact is run."""

from typing import NamedTuple

from pydantic import BaseModel

from modelyard.domain.digest import digest_of


class Launch(BaseModel, frozen=True):
    """Releases with equal launches share one replica set."""

    artifact: str
    weights: str
    engine: str
    context: int
    slots: int
    memory_bytes: int  # an estimate, for one replica

    @property
    def replica_set(self) -> str:
        return "set-" + digest_of(self.artifact, self.engine, self.context, self.slots)[:16]


class Command(BaseModel, frozen=True):
    """A program to run. For a replica, the target fills in `{port}` and `{key}` at each start."""

    argv: list[str]
    env: dict[str, str] = {}


class Address(NamedTuple):
    url: str
    key: str


class LaunchPlan(BaseModel):
    release: str
    target: str
    replica_set: str
    engine_version: str
    launch: Launch
    command: Command
