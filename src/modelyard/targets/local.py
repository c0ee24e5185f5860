"""The local target, on which jobs and replicas are child processes of the server."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.machine import Hardware
from modelyard.core.processes import ownership_env
from modelyard.core.settings import Settings
from modelyard.core.telemetry import NO_TELEMETRY
from modelyard.schemas.launch import Address, Command, Launch
from modelyard.targets.base import (
    Environment,
    JobState,
    ReplicaSetState,
    Target,
    describe_exit,
    names_exception,
)
from modelyard.targets.capacity import Capacity
from modelyard.targets.child import Child
from modelyard.targets.gpus import GpuAllocator, GpuClaim

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
_BACKOFF_RESET_SECONDS = 60  # A replica that ran for this long restarts with the first backoff.
_GRACE_SECONDS = 2
# An engine needs no credentials, and takes its settings only from the launch.
_HIDDEN_FROM_REPLICAS = ("MODELYARD_", "HF_", "HUGGING", "AWS_", "PG", "LLAMA_", "VLLM_API")


class LocalEnvironment(Environment):
    shares_filesystem = jobs_share_cores = knows_free_capacity = True
    replicas_are_shared = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.python, self.cores = sys.executable, settings.threads or machine.cores()

    def connect(self) -> Target:
        return LocalTarget(self.settings)

    @property
    def capacity(self) -> Capacity:
        return self._capacity(self.hardware.memory_bytes, [gpu.bytes for gpu in machine.gpus()])

    @property
    def hardware(self) -> Hardware:
        return machine.hardware()

    def gpu_names(self, count: int) -> list[str]:
        return [gpu.name for gpu in machine.gpus()[:count]]

    def available(self, replicas: Iterable[Launch]) -> Capacity:
        return self.capacity.minus(*replicas)

    def can_start_now(self, launch: Launch) -> bool:
        return launch.memory_bytes <= machine.free_memory()

    def job_may_use_gpu(self, launch: Launch) -> bool:
        return bool(self.capacity.gpus)

    def job_fits_beside(self, launch: Launch, job_bytes: int, replica_bytes: int) -> bool:
        return job_bytes <= min(self.capacity.memory - replica_bytes, machine.free_memory())

    def artifact_folder(self, stored: Path) -> Path:
        return stored

    def find_program(self, name: str) -> str | None:
        found = shutil.which(Path(name).expanduser())
        return str(Path(found).absolute()) if found else None

    def program_version(self, name: str, read: Callable[[], str], *, gpu: bool = False) -> str:
        try:
            return read()
        except (OSError, subprocess.SubprocessError) as error:
            message = f"Cannot read the version of {name}: {error!s:.200}"
            raise ModelyardError(Code.INVALID_SETTINGS, message, "Check that it runs.") from None

    def probe(self, argv: list[str]) -> str:
        try:
            return _output_of(tuple(argv))
        except (OSError, subprocess.SubprocessError):
            return ""


@cache  # A failure raises, and so is not cached.
def _output_of(argv: tuple[str, ...]) -> str:
    return subprocess.check_output(
        argv, stderr=subprocess.DEVNULL, text=True, errors="replace", timeout=60
    )


class _Options(NamedTuple):
    owner_env: dict[str, str]  # Identifies our children, so that orphans can be found.
    socket_file: Path | None
    echo: Callable[[str], object] | None


class LocalTarget:
    def __init__(
        self,
        settings: Settings | None = None,
        *,
        socket_file: Path | None = None,
        echo: Callable[[str], object] | None = None,
    ) -> None:
        """With a `socket_file`, run one replica at a time, on that Unix socket instead of a port.

        With `echo`, replicas' output goes to it line by line, and not into the set's state.
        """
        self._options = _Options(
            ownership_env(settings.home) if settings else {}, socket_file, echo
        )
        self._gpus = GpuAllocator(LocalEnvironment(settings).capacity.gpus if settings else ())
        self._jobs: dict[str, Child] = {}
        self._sets: dict[str, _ReplicaSet] = {}

    async def start_job(self, name: str, command: Command) -> None:
        if name not in self._jobs:
            claim = self._gpus.allocate(command)
            self._gpus.free(claim)  # A job is assigned GPUs, but reserves no memory on them.
            env = _environ_without("MODELYARD_") | self._options.owner_env | command.env | claim.env
            self._jobs[name] = Child(command.argv, env)

    async def poll_job(self, name: str) -> JobState:
        job = self._jobs[name]
        exit_status = job.exit_status  # Read this first, so that no final lines are missed.
        return JobState(job.take_lines(), exit_status)

    async def cancel_job(self, name: str) -> None:
        if job := self._jobs.pop(name, None):
            await asyncio.to_thread(job.stop)

    async def ensure_replicas(self, name: str, command: Command, count: int) -> None:
        replicas = self._sets.setdefault(name, _ReplicaSet())
        while len(replicas.running) < count:
            claim = self._gpus.allocate(command)
            replicas.running.append(_Replica(command, claim, replicas, self._options))
        await replicas.shrink(count, self._gpus)

    async def poll_replicas(self, name: str) -> ReplicaSetState:
        replicas = self._sets.get(name, _ReplicaSet())
        return ReplicaSetState(
            [address for replica in replicas.running if (address := replica.address)],
            [replicas.deaths.popleft() for _ in range(len(replicas.deaths))],
            output=[replicas.output.popleft() for _ in range(len(replicas.output))],
        )

    async def restart_replica(self, name: str, address: Address) -> None:
        for replica in self._sets.get(name, _ReplicaSet()).running:
            if replica.address == address:
                replica.address = None  # This tells its supervisor thread to restart it.

    async def remove_replicas(self, name: str) -> None:
        if replicas := self._sets.get(name):
            await replicas.shrink(0, self._gpus)  # It stays in `owned` until its memory is free.
            if not replicas.running:
                self._sets.pop(name, None)

    async def owned(self) -> list[str]:
        return [*self._jobs, *self._sets]

    async def hardware(self, name: str) -> None:
        return None

    async def close(self) -> None:
        await asyncio.gather(*map(self.remove_replicas, list(self._sets)))


@dataclass
class _ReplicaSet:
    running: list["_Replica"] = field(default_factory=list)
    deaths: deque[str] = field(default_factory=lambda: deque(maxlen=20))
    output: deque[str] = field(default_factory=lambda: deque(maxlen=100))

    async def shrink(self, count: int, gpus: GpuAllocator) -> None:
        self.running, surplus = self.running[:count], self.running[count:]
        await asyncio.gather(*(asyncio.to_thread(replica.stop) for replica in surplus))
        for replica in surplus:
            gpus.free(replica.claim)


class _Replica:
    """A supervisor thread that keeps one replica running, with a new port and key at each start."""

    def __init__(
        self, command: Command, claim: GpuClaim, owner: _ReplicaSet, options: _Options
    ) -> None:
        self.claim = claim
        self.address: Address | None = None
        self._command, self._deaths, self._options = command, owner.deaths, options
        self._echo = options.echo or owner.output.append
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _supervise(self) -> None:
        backoff = FIRST_BACKOFF_SECONDS
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                self._run_once()
            except Exception as error:  # Such as running out of processes or threads.
                self._deaths.append(f"could not be started: {getattr(error, 'strerror', error)}")
            if time.monotonic() - started > _BACKOFF_RESET_SECONDS:
                backoff = FIRST_BACKOFF_SECONDS
            self._stopping.wait(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    def _run_once(self) -> None:
        port, key = _free_port(), secrets.token_urlsafe(24)
        if self._options.socket_file:
            self._options.socket_file.unlink(missing_ok=True)
        values = {"{host}": str(self._options.socket_file or "127.0.0.1"), "{port}": str(port)}
        argv = [values.get(word, word) for word in self._command.argv]
        env = {name: key if text == "{key}" else text for name, text in self._command.env.items()}
        inherited = replica_environment() | self._options.owner_env
        child = Child(argv, inherited | env | self.claim.env, self._echo)
        self.address = Address(f"http://127.0.0.1:{port}", key)
        while not child.wait(0.05) and self.address and not self._stopping.is_set():
            pass
        self.address = None
        if child.exit_status is not None:
            lines = [line for line in child.take_lines() if line]
            # vLLM reports the root cause in another process, long before its own last lines.
            tail = [*filter(names_exception, lines[-500:-12])][:3] + lines[-12:]
            self._deaths.append("\n".join([describe_exit(child.exit_status), *tail]))
        child.stop(_GRACE_SECONDS)


def replica_environment() -> dict[str, str]:
    """Return the environment for a process that serves a model or runs a user's code."""
    return _environ_without(*_HIDDEN_FROM_REPLICAS)


def _environ_without(*prefixes: str) -> dict[str, str]:
    env = {name: text for name, text in os.environ.items() if not name.startswith(prefixes)}
    return env | NO_TELEMETRY


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
