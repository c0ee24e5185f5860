"""Launches, which describe how an artifact is run."""

from collections.abc import Callable
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from pydantic import BaseModel

from modelyard.core.digest import digest_of
from modelyard.schemas.checkpoint import Inputs

REPLICA_SET_PREFIX = "set-"
AUTO_ENGINE = "auto"
EXTERNAL_ENGINE = "outside"  # An external endpoint has no replicas here.


class Launch(BaseModel, frozen=True):
    """The engine and sizes of a replica. Releases with equal launches share a replica set."""

    artifact: str
    weights: str
    engine: str
    context: int
    slots: int
    memory_bytes: int  # An estimate for one replica.
    tuning: str = ""  # The variant of the engine's default settings, if any.
    cache_tokens: int = 0  # The size of the KV cache, if the slots share one.
    owner: str = ""  # Set to keep the replica set from being shared.
    device: str = ""  # The accelerator, if any.
    gpus: int = 0  # The number of NVIDIA GPUs.
    gpu_bytes: int = 0  # The memory budget on each GPU.
    cache_bytes: int = 0  # The size of the KV cache, for engines that take it in bytes.
    speculative: bool = True  # Whether an engine that has speculative decoding uses it.
    draft: str = ""  # The artifact's file with a draft model, if the engine uses one.

    @property
    def replica_set(self) -> str:
        sizes = self.context, self.slots, self.cache_tokens
        placement = self.device, self.gpus
        parts = self.artifact, self.engine, self.tuning, sizes, placement, self.owner
        # A draft model is part of the artifact. Running sets are named without the default.
        return _set_name(*parts) if self.speculative else _set_name(*parts, "no speculation")


@lru_cache(maxsize=1024)  # This is on the path of every request.
def _set_name(*parts: object) -> str:
    return REPLICA_SET_PREFIX + digest_of(*parts)[:16]


class Command(BaseModel, frozen=True):
    """A program to run. For a replica, the target fills in `{host}`, `{port}` and `{key}`."""

    argv: list[str]
    env: dict[str, str] = {}
    artifact: str = ""  # The artifact whose files the program expects in its folder.
    memory_bytes: int = 0
    gpus: int = 0
    gpu_bytes: int = 0  # On each GPU.
    disk_bytes: int = 0  # The scratch space that it needs, if it shares no files with the server.


class ResourceOverrides(NamedTuple):
    """Resources that the spec sets explicitly. The engine chooses those that are None."""

    slots: int | None = None
    gpus: int | None = None


Opener = Callable[[], BinaryIO]  # Opens the weights, which may be in a remote store.


class Address(NamedTuple):
    url: str
    key: str


class LaunchPlan(BaseModel):
    release: str
    target: str
    replica_set: str
    engine_version: str
    launch: Launch
    inputs: Inputs
    command: Command
    yaml: str = ""  # The Kubernetes manifests, on that target.
