"""Listing and diagnosing GPUs, against a fake NVML."""

import os
import subprocess
import sys

import pynvml
import pytest

from modelyard.core import machine
from modelyard.core.settings import Settings
from modelyard.doctor import gpu
from modelyard.schemas.launch import Command
from modelyard.targets import environment_of
from modelyard.targets.gpus import GpuAllocator
from tests.support.fake_nvml import nvml_env, patch_nvml

H100 = {"uuid": "GPU-a1", "name": "H100", "total_mib": 81559}
L4 = {"uuid": "GPU-b2", "name": "L4", "total_mib": 23034}
UNIFIED_MEMORY = {"uuid": "GPU-c3", "name": "GB10"}
INSTANCES = [{"uuid": f"MIG-{n}", "name": f"MIG {n}g", "total_mib": n * 10_000} for n in (1, 3)]
PARTITIONED = {"uuid": "GPU-d4", "name": "A100", "mig": [INSTANCES[0], None, INSTANCES[1]]}
list_gpus = machine.gpus.__wrapped__  # This bypasses the cache.


@pytest.fixture(autouse=True)
def no_real_cuda(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "_DRIVER_LIBRARY", "libabsent.so.1")


def test_a_subprocess_lists_each_gpus_uuid_name_and_memory(tmp_path):
    code = "from modelyard.core.machine import gpus; print([gpu[:3] for gpu in gpus()])"
    env = os.environ | nvml_env(tmp_path, [H100])

    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)

    assert output.strip() == str([("GPU-a1", "H100", 81559 << 20)])


@pytest.mark.parametrize(
    ("visible", "names"),
    [("1", ["H100"]), ("GPU-b", ["L4"]), ("2, GPU-a1", ["H100", "L4"]), ("0", ["GB10"]), ("", [])],
)
def test_cuda_visible_devices_selects_gpus_by_index_or_uuid(visible, names, monkeypatch):
    patch_nvml(monkeypatch, [UNIFIED_MEMORY, H100, L4])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert [each.name for each in list_gpus()] == names


def test_a_full_gpu_is_a_warning_that_names_its_processes(monkeypatch):
    patch_nvml(monkeypatch, [H100 | {"free_mib": 900, "processes": {4242: 79000}}])

    device, cuda = gpu.check_gpus(Settings())

    assert device.level == "warning"
    assert "H100, driver 580.65, 900 MiB free of 81559 MiB" in device.summary
    assert "python (4242, 79000 MiB)" in device.summary
    assert "libabsent.so.1" in cuda.summary


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [("MIG-3", ["MIG-3"]), ("0", ["MIG-1", "MIG-3"]), ("GPU-d,1", ["MIG-1", "MIG-3", "GPU-b2"])],
)
def test_a_gpu_in_mig_mode_is_listed_as_its_instances(visible, uuids, monkeypatch):
    patch_nvml(monkeypatch, [PARTITIONED, L4])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert [each.uuid for each in list_gpus()] == uuids


def test_the_doctor_reports_the_memory_of_each_mig_instance(monkeypatch):
    patch_nvml(monkeypatch, [PARTITIONED])

    small, large, _ = gpu.check_gpus(Settings())

    assert "of 10000 MiB" in small.summary
    assert "of 30000 MiB" in large.summary


@pytest.mark.parametrize(
    ("device", "visible", "warning"),
    [
        (H100, "MIG-9", "names MIG-9"),
        (UNIFIED_MEMORY, "0", "gpu_gb"),
        (PARTITIONED | {"mig": []}, "", "no instances"),
    ],
)
def test_a_gpu_is_never_left_unused_in_silence(device, visible, warning, monkeypatch, caplog):
    patch_nvml(monkeypatch, [device])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert not any(each.bytes for each in list_gpus())
    assert warning in caplog.text


@pytest.mark.parametrize(("gpu_gb", "level"), [(None, "warning"), (100, "ok")])
def test_a_gpu_that_reports_no_memory_needs_the_setting_gpu_gb(gpu_gb, level, monkeypatch):
    patch_nvml(monkeypatch, [UNIFIED_MEMORY])

    device, _ = gpu.check_gpus(Settings(gpu_gb=gpu_gb))

    assert device.level == level
    assert gpu.driver_versions() == {"GB10": "580.65"}


@pytest.mark.parametrize(("gpu_gb", "visible"), [(None, "GPU-b2"), (100, "GPU-b2,GPU-c3")])
def test_a_gpu_that_reports_no_memory_is_assigned_only_with_gpu_gb(gpu_gb, visible, monkeypatch):
    patch_nvml(monkeypatch, [UNIFIED_MEMORY, L4])
    monkeypatch.setattr(machine, "gpus", list_gpus)
    sizes = environment_of(Settings(gpu_gb=gpu_gb)).capacity.gpus

    claim = GpuAllocator(sizes).allocate(Command(argv=[], gpus=len(sizes)))

    assert claim.env == {"CUDA_VISIBLE_DEVICES": visible}


@pytest.mark.parametrize(
    ("result", "seconds", "said"),
    [("803", 60, "error 803"), ("__import__('time').sleep(60)", 0.05, "did not initialize")],
)
def test_a_cuda_that_fails_or_hangs_is_a_warning(result, seconds, said, monkeypatch):
    library = f"type('Library', (), dict(cuInit=lambda flags: {result}))"
    fake = f"import ctypes; ctypes.CDLL = lambda name: {library}"
    monkeypatch.setattr(gpu, "_CUDA_PROBE", fake + gpu._CUDA_PROBE)
    monkeypatch.setattr(gpu, "_CUDA_PROBE_SECONDS", seconds)
    patch_nvml(monkeypatch, [H100])

    _, cuda = gpu.check_gpus(Settings())

    assert cuda.level == "warning"
    assert said in cuda.summary


def test_a_driver_version_mismatch_is_a_problem_and_lists_no_gpus(monkeypatch, caplog):
    patch_nvml(monkeypatch, [H100], pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    (finding,) = gpu.check_gpus(Settings())

    assert finding.level == "problem"
    assert "version mismatch" in finding.summary
    assert gpu.driver_versions() == {}
    assert list_gpus() == ()
    assert "version mismatch" in caplog.text


@pytest.mark.parametrize(("vendor", "level"), [("0x10de", "warning"), ("0x8086", "ok")])
def test_a_missing_library_is_a_warning_only_with_an_nvidia_gpu(
    vendor, level, tmp_path, monkeypatch
):
    patch_nvml(monkeypatch, [], pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(gpu, "PCI_DEVICES", tmp_path)
    (device := tmp_path / "device").mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text("0x030200\n")

    assert [finding.level for finding in gpu.check_gpus(Settings())] == [level]
    assert list_gpus() == ()
