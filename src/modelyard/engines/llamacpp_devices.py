"""Offloading a llama.cpp launch to an accelerator, if its build supports one."""

import re
import sys

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.launch import Launch
from modelyard.targets.base import Environment

_CUDA_CONTEXT_BYTES = 600_000_000  # On each GPU.
_HOST_BYTES = 1_000_000_000
_DEVICE_LINE = re.compile(r"^\s+([A-Za-z]+)\d+: (.+) \((\d+) MiB", re.MULTILINE)


def offload(planned: Launch, argv: list[str], gpus: int | None, environment: Environment) -> Launch:
    """Offload all layers or none. If that is not possible, raise only if the spec set `gpus`."""
    devices = _list_devices(argv, environment)
    cuda = [name for backend, name in devices if backend == "CUDA"][: gpus or 1]
    if devices and not cuda:  # Its memory is the machine's own, or cannot be seen from here.
        return planned.model_copy(update={"device": devices[0][1]})
    budget = {
        "device": machine.describe_gpus(cuda),
        "gpus": gpus or 1,
        "gpu_bytes": planned.memory_bytes // (gpus or 1) + _CUDA_CONTEXT_BYTES,
        "memory_bytes": _HOST_BYTES,
    }
    launch = planned.model_copy(update=budget)
    shortage = environment.capacity.shortage(launch)
    if cuda and not shortage:
        return launch
    if not gpus:
        return planned
    if cuda and shortage:
        message = "The model needs {}, and there is {}.".format(*shortage)
        raise ModelyardError(Code.DOES_NOT_FIT, message, "Use a smaller quant, or more GPUs.")
    raise ModelyardError(
        Code.UNSUPPORTED,
        "The spec asks for a GPU, and this build of llama.cpp sees none.",
        "See docs/gpus.md for a build that does. In a cluster, llama.cpp is given no GPU.",
    )


def _list_devices(argv: list[str], environment: Environment) -> list[tuple[str, str]]:
    """Return each device's backend and name. The probe is slow, so it runs only if needed."""
    settings = environment.settings
    may_have_one = settings.llama_server or machine.gpus() or sys.platform == "darwin"
    if not may_have_one or settings.gpu_gb == 0:
        return []
    output = environment.probe([*argv, "--list-devices"])
    return [(backend, name) for backend, name, size in _DEVICE_LINE.findall(output) if int(size)]
