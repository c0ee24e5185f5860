"""A fake of NVIDIA's management library. It sits beneath the real `pynvml`, which still runs."""

import os
from pathlib import Path

import pynvml


class FakeNvml:
    """Implements NVML's C functions, which fill in their arguments and return a status.

    Each GPU is a dict with a `uuid` and a `name`, and optionally `total_mib`, `free_mib`,
    `capability` and `processes` (MiB by pid). One without `total_mib` does not support memory
    queries. One with `mig`, a list of such dicts with None for an empty slot, is in MIG mode.
    """

    def __init__(self, gpus, init_status=0):
        self.gpus, self.init_status = gpus, init_status

    def nvmlInitWithFlags(self, flags):
        return self.init_status

    def nvmlShutdown(self):
        return 0

    def nvmlSystemGetDriverVersion(self, buffer, size):
        return _fill(buffer, value=b"580.65")

    def nvmlSystemGetCudaDriverVersion_v2(self, version):
        return _fill(version._obj, value=self.gpus[0].get("cuda", 13000))

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        if "mig" not in handle.gpu:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        return _fill(current._obj, value=pynvml.NVML_DEVICE_MIG_ENABLE)

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        return _fill(count._obj, value=len(handle.gpu["mig"]))

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index, instance):
        gpu = handle.gpu["mig"][index.value]
        return _fill(instance._obj, gpu=gpu) if gpu else pynvml.NVML_ERROR_NOT_FOUND

    def nvmlSystemGetProcessName(self, pid, buffer, size):
        return _fill(buffer, value=b"python")

    def nvmlDeviceGetCount_v2(self, count):
        return _fill(count._obj, value=len(self.gpus))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return _fill(handle._obj, gpu=self.gpus[index.value])

    def nvmlDeviceGetUUID(self, handle, buffer, size):
        return _fill(buffer, value=handle.gpu["uuid"].encode())

    def nvmlDeviceGetName(self, handle, buffer, size):
        return _fill(buffer, value=handle.gpu["name"].encode())

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        if not (capability := handle.gpu.get("capability")):
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        return _fill(major._obj, value=capability[0]) or _fill(minor._obj, value=capability[1])

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        if not (total := handle.gpu.get("total_mib")):
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        return _fill(memory._obj, total=total << 20, free=handle.gpu.get("free_mib", total) << 20)

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, entries):
        processes = handle.gpu.get("processes", {})
        count._obj.value = len(processes)
        if processes and entries is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        for index, (pid, mib) in enumerate(processes.items()):
            _fill(entries[index], pid=pid, usedGpuMemory=mib << 20)
        return 0


def _fill(target, **fields):
    for name, value in fields.items():
        setattr(target, name, value)
    return 0


def patch_nvml(monkeypatch, gpus, init_status=0):
    """Make this process see `gpus`."""
    monkeypatch.setattr(pynvml, "nvmlLib", FakeNvml(gpus, init_status))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


def nvml_env(folder, gpus):
    """Return environment variables that make a Python subprocess see `gpus`."""
    source = f"{Path(__file__).read_text()}\npynvml.nvmlLib = FakeNvml({gpus!r})\n"
    (folder / "sitecustomize.py").write_text(source)
    paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
    return {"PYTHONPATH": os.pathsep.join(paths)}
