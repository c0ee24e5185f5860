"""What pods and services ask of a cluster, and how long a job may take to start."""

import time
from types import SimpleNamespace

import pytest
import yaml

from modelyard import ModelyardError
from modelyard.core.progress import ignore_progress
from modelyard.core.settings import Settings, load_settings
from modelyard.jobs.runner import watch
from modelyard.jobs.specs import PackageAndStoreJob, PackageJob
from modelyard.schemas.checkpoint import Checkpoint, File, Inputs, Shape
from modelyard.schemas.launch import Command
from modelyard.targets.base import JobState
from modelyard.targets.kubernetes import conditions, manifests, names
from modelyard.targets.kubernetes.jobs import Job
from modelyard.targets.kubernetes.manifests import JOB_CONTAINER, NAME
from tests.support.cluster import DEPLOY

GB = 10**9
ON_A_CPU = Command(argv=["true"], artifact="s3://b/a/", memory_bytes=2**30)
ON_A_GPU = ON_A_CPU.model_copy(update={"gpus": 1, "disk_bytes": 2**34})
SPOT = {"key": "spot", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}
CUSTOM = Settings(
    kubernetes_tolerations=[SPOT],
    kubernetes_gpu_runtime_class="nvidia",
    kubernetes_pull_secrets=["registry"],
    kubernetes_env={"HTTPS_PROXY": "http://proxy:3128"},
)


def pod_of_job(command, settings):
    return manifests.job("a", {}, command, settings)["spec"]["template"]["spec"]


def pod_of_service(command, settings):
    return manifests.service("a", {}, command, 1, settings)["spec"]["predictor"]


@pytest.mark.parametrize("pod_of", [pod_of_job, pod_of_service])
def test_pods_take_tolerations_a_runtime_class_pull_secrets_and_variables(pod_of):
    on_cpu, on_gpu = pod_of(ON_A_CPU, CUSTOM), pod_of(ON_A_GPU, CUSTOM)

    assert on_cpu["tolerations"] == [SPOT]
    assert [each["key"] for each in on_gpu["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert (on_cpu.get("runtimeClassName"), on_gpu["runtimeClassName"]) == (None, "nvidia")
    assert on_cpu["imagePullSecrets"] == [{"name": "registry"}]
    assert {"name": "HTTPS_PROXY", "value": "http://proxy:3128"} in on_cpu["containers"][0]["env"]


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("KUBERNETES_ENV", '{"STORAGE_URI": "s3://other"}', "STORAGE_URI"),
        ("KUBERNETES_TOLERATIONS", '[{"key": "a", "efect": "NoSchedule"}]', "efect"),
        ("KUBERNETES_PULL_SECRETS", "registry", "kubernetes_pull_secrets"),
    ],
)
def test_a_pod_setting_that_cannot_be_honoured_is_refused(
    setting, value, named, monkeypatch, tmp_path
):
    monkeypatch.setenv("MODELYARD_HOME", str(tmp_path))
    monkeypatch.setenv(f"MODELYARD_{setting}", value)

    with pytest.raises(ModelyardError, match=named):
        load_settings()


@pytest.mark.parametrize(
    ("pod_of", "command", "size"),
    [
        (pod_of_job, ON_A_GPU, "16384Mi"),
        (pod_of_service, ON_A_GPU, "16384Mi"),
        (pod_of_service, ON_A_CPU, "1024Mi"),
    ],
)
def test_a_pod_requests_ephemeral_storage(pod_of, command, size):
    (container,) = pod_of(command, Settings())["containers"]

    assert container["resources"]["requests"]["ephemeral-storage"] == size


@pytest.mark.parametrize(("quant", "disk_gb"), [("bf16", 280), ("q8_0", 214), ("q4_k_m", 322)])
def test_packaging_asks_for_disk_by_the_checkpoints_size_but_not_for_memory(quant, disk_gb):
    weights = File.model_construct(name="model.safetensors", bytes=140 * GB)
    checkpoint = Checkpoint.model_construct(files=[weights])
    shape = Shape(architecture="llama", parameters=70 * GB, width=8192)
    inputs = Inputs.model_construct(format="gguf", checkpoint=checkpoint, shape=shape)

    job = PackageAndStoreJob.model_construct(
        packaging=PackageJob.model_construct(inputs=inputs, quant=quant)
    )

    assert job.memory_bytes == 2 * GB
    assert job.disk_bytes == pytest.approx(disk_gb * GB, rel=0.02)


@pytest.mark.parametrize("length", [7, 21, 22, 40])
def test_a_services_host_name_is_a_dns_label_and_changes_only_if_it_must(length):
    usual, namespace = f"my{'0' * 8}-set-{'0' * 16}", "n" * length
    plan = manifests.standalone_yaml(
        f"{'9' * 60}:v12", ON_A_CPU, 1, Settings(kubernetes_namespace=namespace)
    )

    ours, other = (
        names.service_name(name, names.max_service_name(namespace))
        for name in (usual, f"{usual[:-1]}1")
    )

    assert ours != other
    assert (ours == usual) == (length <= 21)
    for name in (ours, yaml.safe_load(plan)["metadata"]["name"]):
        assert len(f"{name}-predictor-{namespace}") <= 63


def test_a_namespace_that_leaves_no_name_is_refused():
    with pytest.raises(ModelyardError, match="too long") as refusal:
        names.max_service_name("n" * 41)
    assert "at most 40" in refusal.value.hint


async def watch_states(states, max_silence, max_wait):
    """Watch a job that is in each state until the given second, and then succeeds."""
    started = time.monotonic()

    async def poll_job(name):
        elapsed = time.monotonic() - started
        return next((state for until, state in states if elapsed < until), JobState([], 0))

    target = SimpleNamespace(poll_job=poll_job)
    return await watch(target, "job", max_silence, ignore_progress, print, max_wait)


@pytest.mark.asyncio
async def test_pulling_the_image_counts_toward_the_start_limit_and_not_the_silence_limit():
    pod = {"metadata": {"ownerReferences": [{"uid": ""}]}, "status": {"phase": "Pending"}}

    async def seen(kind):
        return {"job": {"name": pod}}

    pulling = await Job(SimpleNamespace(seen=seen), {"metadata": {"labels": {NAME: "job"}}}).poll()

    assert (await watch_states([(0.2, pulling)], max_silence=0.01, max_wait=60)).exit_status == 0
    with pytest.raises(ModelyardError, match="pulling the image"):
        await watch_states([(60, pulling)], max_silence=60, max_wait=0.01)
    with pytest.raises(ModelyardError, match="no progress"):
        await watch_states([(0.1, pulling), (60, JobState([], None))], 0.01, max_wait=60)


@pytest.mark.parametrize(
    ("injected", "own", "status"), [(0, 3, 3), (143, 0, 0), (2, None, 2), (0, None, -9)]
)
def test_an_injected_container_does_not_hide_a_jobs_exit_status(injected, own, status):
    def container(name, code):
        return {"name": name, "state": {} if code is None else {"terminated": {"exitCode": code}}}

    pod_status = {
        "phase": "Failed" if status else "Succeeded",
        "initContainerStatuses": [container("mesh-proxy", injected)],
        "containerStatuses": [container(JOB_CONTAINER, own)],
    }

    assert conditions.ending_of({"status": pod_status}) == (status, "")


def test_the_compose_file_passes_the_hub_token_without_requiring_it():
    compose = yaml.safe_load((DEPLOY.parent / "compose.yaml").read_text())

    assert compose["services"]["server"]["environment"]["HF_TOKEN"] == "${HF_TOKEN:-}"


async def test_a_job_loses_no_line_when_its_log_is_rotated_between_connections(monkeypatch):
    logs = [["a", "b"], ["a", "b", "c"], ["d"]]
    pod = {"metadata": {"name": "pod", "ownerReferences": [{"uid": ""}]}}
    monkeypatch.setattr("modelyard.targets.kubernetes.jobs._RECONNECT_SECONDS", 0)

    async def seen(kind):
        return {"job": {"pod": pod}} if logs else {}

    async def log(*_, **__):
        for line in logs.pop(0):
            yield line

    job = Job(SimpleNamespace(seen=seen, log=log), {"metadata": {"labels": {NAME: "job"}}})
    await job._follow_log("pod")

    assert list(job._lines) == ["a", "b", "c", "d"]
