"""This machine's CPU, memory, disk and GPUs, within any container limits."""

import asyncio
import logging
import math
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from pydantic import BaseModel

from modelyard.core.text import format_bytes, pluralize

logger = logging.getLogger(__name__)

_CGROUP = Path("/sys/fs/cgroup")
_NO_MEMORY_LIMIT = 1 << 62

# llama.cpp's name for each instruction set, widest first, and its flag in /proc/cpuinfo.
SIMD_FLAGS = {
    "AMX_INT8": "amx_int8",
    "AVX512": "avx512f",
    "AVX2": "avx2",
    "AVX": "avx",
    "NEON": "asimd",
}


class Hardware(BaseModel, frozen=True):
    processor: str
    system: str
    cores: int
    memory_bytes: int
    device: str = ""  # The accelerator that was used, if any.

    def __str__(self) -> str:
        cores = pluralize(self.cores, "core")
        host = f"{self.processor}, {cores}, {format_bytes(self.memory_bytes)}, {self.system}"
        return f"{self.device}, in {host}" if self.device else host


@cache
def hardware() -> Hardware:
    return Hardware(
        processor=_processor_name(),
        system=f"{platform.system()} {platform.machine()}",
        cores=cores(),
        # This is rounded because the exact value varies between boots of the same machine.
        memory_bytes=round(min(psutil.virtual_memory().total, _memory_limit()) / 1e8) * 10**8,
    )


def cores() -> int:
    """Return the number of usable physical cores. Hyperthreads slow matrix work down."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


class Gpu(NamedTuple):
    uuid: str
    name: str
    bytes: int  # This is 0 if the GPU does not report its memory.
    compute_capability: tuple[int, int] | None = None

    @property
    def is_mig_instance(self) -> bool:
        return self.uuid.startswith("MIG-")


@contextmanager
def nvml_devices() -> Iterator[list[Any]]:
    """Initialize NVML and yield a handle for each GPU. Raise `pynvml.NVMLError` on failure."""
    import pynvml  # Most commands never look at a GPU, so they skip this import.

    pynvml.nvmlInit()
    try:
        yield [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def mig_instances(device: Any) -> list[Any] | None:
    """Return the handles of a GPU's MIG instances, or None if it is not in MIG mode."""
    import pynvml

    with suppress(pynvml.NVMLError):  # Most GPUs do not support MIG.
        if pynvml.nvmlDeviceGetMigMode(device)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            instances = []
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
                with suppress(pynvml.NVMLError):  # The indices have gaps.
                    instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index))
            return instances
    return None


@cache
def gpus() -> tuple[Gpu, ...]:
    """Return the NVIDIA GPUs and MIG instances that CUDA_VISIBLE_DEVICES allows.

    Those that do not report their memory come last, so that the others have the same indices in
    a `Capacity`. Whatever may keep a GPU from being used is logged as a warning.
    """
    import pynvml

    try:
        with nvml_devices() as devices:
            found = _visible(dict(_list_gpus(devices)))
    except pynvml.NVMLError_LibraryNotFound:
        return ()
    except pynvml.NVMLError as error:
        logger.warning("No GPU is used, because the NVIDIA driver does not respond: %s.", error)
        return ()
    for name in {gpu.name for gpu in found if not gpu.bytes}:
        logger.warning("%s does not report its memory, so it is used only if gpu_gb is set.", name)
    return tuple(sorted(found, key=lambda gpu: not gpu.bytes))


def _list_gpus(devices: list[Any]) -> Iterator[tuple[Gpu, tuple[int, str]]]:
    """Yield each GPU or MIG instance, with the index and the UUID of its physical GPU."""
    import pynvml

    for index, device in enumerate(devices):
        try:
            physical = index, pynvml.nvmlDeviceGetUUID(device)
            if (instances := mig_instances(device)) == []:
                logger.warning("GPU %d is not used: it is in MIG mode, with no instances.", index)
            capability = None
            with suppress(pynvml.NVMLError):
                capability = pynvml.nvmlDeviceGetCudaComputeCapability(device)
            for each in [device] if instances is None else instances:
                size = 0
                with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
                    size = pynvml.nvmlDeviceGetMemoryInfo(each).total
                uuid, name = pynvml.nvmlDeviceGetUUID(each), pynvml.nvmlDeviceGetName(each)
                yield Gpu(uuid, name, size, capability), physical
        except pynvml.NVMLError as error:
            logger.warning("GPU %d is not used, because it does not respond: %s.", index, error)


def _visible(present: dict[Gpu, tuple[int, str]]) -> list[Gpu]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(present)
    selected: set[Gpu] = set()
    for selector in filter(None, map(str.strip, visible.split(","))):
        matches = {
            gpu
            for gpu, (index, uuid) in present.items()
            if selector == str(index) or uuid.startswith(selector) or gpu.uuid.startswith(selector)
        }
        if not matches and selector != "-1":  # That is the usual way to hide all GPUs.
            logger.warning("CUDA_VISIBLE_DEVICES names %s, but there is no such GPU.", selector)
        selected |= matches
    return [gpu for gpu in present if gpu in selected]


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the NVIDIA driver supports, or None if it is unknown."""
    import pynvml

    with suppress(pynvml.NVMLError), nvml_devices():
        # Version 2 asks libcuda, so it accounts for a forward compatibility package.
        major, rest = divmod(int(pynvml.nvmlSystemGetCudaDriverVersion_v2()), 1000)
        return major, rest // 10
    return None


def describe_gpus(gpus: list[str]) -> str:
    """Describe identical GPUs from their names, for example as `2 x H100`."""
    return f"{len(gpus)} x {gpus[0]}" if len(gpus) > 1 else "".join(gpus)


def cpu_flags() -> list[str]:
    """Return the CPU's instruction set extensions, or none if the system does not list them."""
    return _cpu_info("flags").split()


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def free_memory() -> int:
    """Return the available memory in bytes, counting the page cache as available."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):
        lines = (_CGROUP / "memory.stat").read_text().splitlines()
        used = int(dict(line.split() for line in lines)["anon"])
        free = min(free, _memory_limit() - used)
    return free


def peak_memory() -> int:
    """Return the peak resident bytes of this process or of any child that it waited for."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    scopes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(scope).ru_maxrss for scope in scopes)
    return peak if sys.platform == "darwin" else peak * 1024  # Linux reports KiB.


def free_disk(folder: Path) -> tuple[int, int]:
    """Return the device ID and free bytes of the disk that holds, or will hold, `folder`."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return existing.stat().st_dev, shutil.disk_usage(existing).free


def _memory_limit() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return int((_CGROUP / name).read_text())
    return _NO_MEMORY_LIMIT


def _processor_name() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def _cpu_info(key: str) -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return ""


def simd_extensions() -> list[str]:
    """Return this CPU's SIMD instruction sets, widest first."""
    return [name for name, flag in SIMD_FLAGS.items() if flag in cpu_flags()]
