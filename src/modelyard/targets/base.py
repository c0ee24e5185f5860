"""The two halves of a target: the `Environment` that it offers, and the running `Target`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from modelyard.core.machine import Hardware
from modelyard.core.settings import Settings
from modelyard.schemas.launch import Address, Command, Launch
from modelyard.targets.capacity import Capacity


class JobState(NamedTuple):
    lines: list[str]  # Its output since the last poll.
    exit_status: int | None  # None while it runs; minus the signal's number if a signal ended it.
    obstacle: str = ""  # Why it cannot start, or what ended it.


@dataclass
class ReplicaSetState:
    addresses: list[Address] = field(default_factory=list)  # Running, though perhaps not ready.
    deaths: list[str] = field(default_factory=list)  # Why replicas exited since the last poll.
    obstacle: str = ""  # Why a replica cannot start.
    count: int | None = None  # The desired count, on a target where other servers may set it.
    output: list[str] = field(default_factory=list)  # Recent output, if the target captures it.


class Target(Protocol):
    """Runs jobs and replica sets by name. Every method is idempotent."""

    async def start_job(self, name: str, command: Command) -> None:
        """Start the job, or adopt the one of that name that is already running."""

    async def poll_job(self, name: str) -> JobState:
        """Return the state of a job that was started or adopted."""

    async def cancel_job(self, name: str) -> None:
        """Kill the job and its children if they are still running, and forget it."""

    async def ensure_replicas(self, name: str, command: Command, count: int) -> None:
        """Keep `count` replicas running, restarting any that exit.

        Unless the set's state has a `count`, the newest are stopped first, and the caller must
        have drained them.
        """

    async def poll_replicas(self, name: str) -> ReplicaSetState:
        """Return the set's state, which is empty if the set does not exist."""

    async def restart_replica(self, name: str, address: Address) -> None:
        """Kill the replica at this address, so that a new one replaces it."""

    async def remove_replicas(self, name: str) -> None:
        """Stop all of the set's replicas, and forget the set."""

    async def owned(self) -> list[str]:
        """Return the names of all jobs and replica sets, including an earlier server's."""

    async def hardware(self, name: str) -> Hardware | None:
        """Return the hardware of one of the set's replicas, if it can differ from the plan."""

    async def close(self) -> None:
        """Disconnect. Replicas stop unless the environment's `replicas_are_shared` is set."""


class Environment(ABC):
    """What a target offers its jobs and replicas. It is known without connecting to the target."""

    shares_filesystem: ClassVar[bool]  # Jobs and replicas can read the server's files.
    jobs_share_cores: ClassVar[bool]  # A job competes with replicas for cores and memory.
    replicas_are_shared: ClassVar[bool]  # All servers call the same replicas.
    knows_free_capacity: ClassVar[bool]  # `available` accounts for the replicas that are running.

    python: str  # The interpreter that jobs and replicas run.
    cores: int  # For one replica.

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def connect(self) -> Target:
        """Return the target. Call this inside the event loop that will use it."""

    @property
    @abstractmethod
    def capacity(self) -> Capacity:
        """The total memory and GPU memory that a replica is planned within."""

    @property
    @abstractmethod
    def hardware(self) -> Hardware:
        """The hardware that replicas are expected to run on. Measurements are cached by it."""

    @abstractmethod
    def gpu_names(self, count: int) -> list[str]:
        """Return the names of the GPUs that a replica with `count` of them would get."""

    @abstractmethod
    def available(self, replicas: Iterable[Launch]) -> Capacity:
        """Return the capacity that is left for a new replica beside these."""

    @abstractmethod
    def can_start_now(self, launch: Launch) -> bool:
        """Return False if other programs are known to hold the memory that the launch needs."""

    @abstractmethod
    def job_may_use_gpu(self, launch: Launch) -> bool:
        """Return whether a job that checks this launch's outputs should ask for a GPU."""

    @abstractmethod
    def job_fits_beside(self, launch: Launch, job_bytes: int, replica_bytes: int) -> bool:
        """Return whether a job can run while the launch's replica does.

        `replica_bytes` is the memory of all running replicas, that one included.
        """

    @abstractmethod
    def artifact_folder(self, stored: Path) -> Path:
        """Return where a replica finds the artifact that the server has in `stored`."""

    @abstractmethod
    def find_program(self, name: str) -> str | None:
        """Return the path by which a replica runs a program, or None if it is not installed."""

    @abstractmethod
    def program_version(self, name: str, read: Callable[[], str], *, gpu: bool = False) -> str:
        """Return what identifies a program's build: `read()`, if the server can inspect it."""

    @abstractmethod
    def probe(self, argv: list[str]) -> str:
        """Return a short command's output where replicas run, or "" if it cannot be run."""

    def manifest(self, release: str, command: Command, count: int) -> str:
        """Return a manifest with which users can run the replicas themselves, if there is one."""
        return ""

    def _capacity(self, default_memory: int, gpu_sizes: list[int]) -> Capacity:
        """Apply the settings memory_gb and gpu_gb to the target's own sizes."""
        memory_gb, gpu_gb = self.settings.memory_gb, self.settings.gpu_gb
        if gpu_gb is not None:
            gpu_sizes = [int(gpu_gb * 1e9)] * len(gpu_sizes)
        memory = int(memory_gb * 1e9) if memory_gb else default_memory
        return Capacity(memory, tuple(filter(None, gpu_sizes)))


def names_exception(line: str) -> bool:
    """Return whether a line of output is the one that ends a Python traceback."""
    return bool(re.search(r"\w(Error|Exception): ", line)) and "WARNING" not in line


def describe_exit(exit_status: int) -> str:
    if exit_status == -9:
        return "was killed, perhaps because it ran out of memory"
    if exit_status < 0:
        return f"ended on signal {-exit_status}"
    return f"ended with status {exit_status}"
