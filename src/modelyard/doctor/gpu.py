"""Diagnostics for NVIDIA GPUs: the driver, its CUDA library, and what is using each GPU."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml

from modelyard.core.errors import ModelyardError
from modelyard.core.machine import mig_instances, nvml_devices
from modelyard.core.settings import Settings
from modelyard.engines.base import Engine
from modelyard.engines.registry import ENGINES
from modelyard.schemas.doctor import Finding
from modelyard.targets.base import describe_exit

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID, _DISPLAY_CLASS = "0x10de", "0x03"
_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# The error is printed, since CUDA's codes do not fit in an exit status.
_CUDA_PROBE = """
import ctypes, sys
if code := ctypes.CDLL(sys.argv[1]).cuInit(0):
    sys.exit(f"cuInit returned error {code}")
"""
_CUDA_PROBE_SECONDS = 120


def check_gpus(settings: Settings) -> Iterator[Finding]:
    """Yield a finding for each GPU and one for CUDA, or a single one if the driver is unusable."""
    try:
        with nvml_devices() as devices:
            findings = [
                _check_device(each, settings)
                for device in devices
                for each in mig_instances(device) or [device]
            ]
    except pynvml.NVMLError_LibraryNotFound:
        yield _check_without_driver()
    except pynvml.NVMLError as error:
        summary = f"The NVIDIA driver does not respond: {str(error).rstrip('.'):.200}."
        remedy = "Restart the machine if the driver was just updated; otherwise reinstall it."
        yield Finding(name="GPU", level="problem", summary=summary, remedy=remedy)
    else:
        yield from findings
        yield _check_cuda()
        for engine in ENGINES.values():
            yield from _check_driver_for(engine(settings))


def driver_versions() -> dict[str, str]:
    """Return the driver version for each GPU model name, or nothing if the driver is unusable."""
    with suppress(pynvml.NVMLError), nvml_devices() as devices:
        driver = pynvml.nvmlSystemGetDriverVersion()
        return {pynvml.nvmlDeviceGetName(device): driver for device in devices}
    return {}


def _check_device(device: Any, settings: Settings) -> Finding:
    summary = f"{pynvml.nvmlDeviceGetName(device)}, driver {pynvml.nvmlSystemGetDriverVersion()}"
    is_full, memory = False, None
    # A GPU with unified memory reports none, and in MIG mode reading it takes privileges.
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        memory = pynvml.nvmlDeviceGetMemoryInfo(device)
        summary += f", {memory.free >> 20} MiB free of {memory.total >> 20} MiB"
        is_full = memory.free < memory.total / 10
    with suppress(pynvml.NVMLError):  # Not every driver lists processes.
        if processes := pynvml.nvmlDeviceGetComputeRunningProcesses(device):
            summary += f"; in use by {', '.join(map(_describe_process, processes))}"
    if memory is None and settings.gpu_gb is None:
        summary += "; it does not report its memory, so releases do not use it."
        remedy = "Set gpu_gb to the memory that models may use on it, or to 0 to use the CPU."
        return Finding(name="GPU", level="warning", summary=summary, remedy=remedy)
    if not is_full:
        return Finding(name="GPU", level="ok", summary=f"{summary}.")
    remedy = "Stop the processes that are using it, unless they are your releases."
    return Finding(name="GPU", level="warning", summary=f"{summary}.", remedy=remedy)


def _describe_process(process: Any) -> str:
    try:
        name = pynvml.nvmlSystemGetProcessName(process.pid)
    except (pynvml.NVMLError, UnicodeDecodeError):  # It may be in another container.
        name = "an unknown process"
    used = process.usedGpuMemory  # Windows does not report this.
    return f"{name} ({process.pid}, {used >> 20} MiB)" if used else f"{name} ({process.pid})"


def _check_without_driver() -> Finding:
    has_gpu = any(
        vendor.read_text().strip() == _NVIDIA_VENDOR_ID
        and (vendor.parent / "class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
    if not has_gpu:
        return Finding(name="GPU", level="ok", summary="There is no NVIDIA GPU.")
    summary = "There is an NVIDIA GPU, but no driver for it."
    remedy = "Install the driver. In a container, pass the GPU through (docker run --gpus all)."
    return Finding(name="GPU", level="warning", summary=summary, remedy=remedy)


def _check_driver_for(engine: Engine) -> Iterator[Finding]:
    try:
        if engine.is_installed():
            engine.require_driver()
    except ModelyardError as error:
        yield Finding(name=engine.name, level="problem", summary=error.message, remedy=error.hint)


def _check_cuda() -> Finding:
    argv = [sys.executable, "-c", _CUDA_PROBE, _DRIVER_LIBRARY]
    try:
        probe = subprocess.run(argv, capture_output=True, text=True, timeout=_CUDA_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        summary = f"CUDA did not initialize within {_CUDA_PROBE_SECONDS} seconds."
        remedy = "Restart the machine, or reinstall the driver."
        return Finding(name="CUDA", level="warning", summary=summary, remedy=remedy)
    if not probe.returncode:
        return Finding(name="CUDA", level="ok", summary=f"{_DRIVER_LIBRARY} loads and initializes.")
    cause = probe.stderr.strip().rpartition("\n")[2] or f"cuInit {describe_exit(probe.returncode)}"
    summary = f"CUDA cannot be used: {cause:.200}."
    remedy = "Install the driver's libraries, or add their folder to LD_LIBRARY_PATH."
    return Finding(name="CUDA", level="warning", summary=summary, remedy=remedy)
