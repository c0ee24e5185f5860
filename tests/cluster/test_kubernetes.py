"""The Kubernetes target, with the rights that deploy/ gives it. See support/fake_node.py."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import yaml

from modelyard.core.settings import Settings
from modelyard.schemas.launch import Command
from modelyard.targets.kubernetes.manifests import MODE_ANNOTATION, OWNER
from modelyard.targets.kubernetes.target import KubernetesTarget
from tests.support.cluster import DEPLOY
from tests.support.fake_node import MERGE
from tests.support.servers import OFF, UNCHECKED, eventually, running, statuses

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ("InferenceService", "Deployment", "Job", "Pod", "Secret")


@pytest.fixture
def serving(cluster, shared, tmp_path):
    @contextmanager
    def start(home="home", **settings):
        settings = {"target": "kubernetes", "kubernetes_cores": 2} | shared | settings
        with running(tmp_path / home, access_log=False, **settings) as yard:
            yield yard

    return start


def is_bare(cluster, *others):
    return eventually(lambda: sorted(cluster.names(*KINDS)) == sorted(["modelyard-s3", *others]))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_real_model_is_released_whole(outside_data, brief_fidelity, serving, cluster):
    shorter = ["--set=generation.max_input_tokens=100", "--set=generation.max_tokens=8"]
    shorter += ["--set=context=256", "--set=checks.profile.seconds=1"]
    shorter += ['--set=checks.safety.prompts=["Hi!"]']
    with serving() as yard:
        done = yard.run(
            "release", SOURCE, "--name", "small", "--engine", "openvino", *shorter, "--json"
        )
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = yard.ask("small", messages=question, temperature=0, max_tokens=20)

    assert done.returncode == 0, done.stderr
    verdicts = {name: check["verdict"] for name, check in done.json["checks"].items()}
    assert verdicts == dict.fromkeys(UNCHECKED, "measured") | {
        "fidelity": "passed",
        "eval": "skipped",
    }
    assert "Paris" in answer.choices[0].message.content
    assert eventually(lambda: len(cluster.names("InferenceService", "Job")) == 1)


def test_a_release_runs_as_jobs_and_services_and_its_teardown_leaves_only_what_is_not_ours(
    serving, cluster, tiny, s3, shared
):
    with serving() as yard:
        checks = {"profile": {"seconds": 1}, "stress": OFF}
        release = yard.client.release(tiny(), name="tiny", context=256, slots=2, checks=checks)
        assert (release.status, release.error) == ("deployed", None)
        assert release.checks["fidelity"].verdict == "passed"
        assert release.checks["profile"].verdict == "measured"
        assert release.checks["fidelity"].hardware.processor != "a node"  # the pod's own word
        assert yard.served_by("tiny") == release.id
        made = Counter(kind for kind, _ in cluster.node.seen)
        assert (made["Job"], made["InferenceService"]) == (2, 2)  # the profile had its own
        assert all(OWNER in each["metadata"]["labels"] for each in cluster.node.seen.values())
        eventually(lambda: len(cluster.names("InferenceService", "Job")) == 1)
        assert not list(yard.home.rglob("*.gguf"))

        plan = yard.run("launch-plan", "tiny", "--target", "kubernetes").stdout
        (key,) = (each["data"]["key"] for each in cluster.listed("Secret") if "key" in each["data"])
        theirs = cluster.create(yaml.safe_load(plan))
        (container,) = theirs["spec"]["predictor"]["containers"]
        env = {each["name"]: each.get("value") for each in container["env"]}
        assert env["STORAGE_URI"].startswith(shared["artifacts"])
        assert (env["STORAGE_URI"][-1], env["LLAMA_API_KEY"]) == ("/", None)
        assert not any(word in plan for word in (key, s3.env["AWS_SECRET_ACCESS_KEY"]))

        yard.client.teardown(release.id, force=True)
        assert eventually(
            lambda: all(n.startswith(("tiny-v1", "modelyard-s3")) for n in cluster.names(*KINDS))
        )
        assert cluster.names("InferenceService") == ["tiny-v1"]
        assert not [key for key in s3.keys(shared["artifacts"]) if key.startswith("work/")]


def test_three_replicas_share_traffic_outlive_a_death_and_are_adopted_by_the_next_server(
    serving, cluster, tiny, fake
):
    def pids():
        return Counter(request["pid"] for request in fake.events("requests"))

    with serving(llama_server=fake.program) as yard, ThreadPoolExecutor(6) as callers:
        three = {"min": 3, "max": 3}
        release = yard.client.release(tiny(), name="a", slots=2, replicas=three, checks=UNCHECKED)
        assert release.status == "deployed", release.error
        ready = "A replica is ready."
        eventually(lambda: [line.text for line in yard.client.logs("a")].count(ready) == 3)
        fake.behave(hold=0)
        held = [callers.submit(yard.ask, "a") for _ in range(6)]
        eventually(lambda: pids().total() == 6)
        assert list(pids().values()) == [2, 2, 2]

        psutil.Process(next(iter(pids()))).kill()
        fake.behave()

        assert [each.result().usage.completion_tokens for each in held] == [8] * 6
        assert eventually(lambda: len(fake.events("starts")) == 4)
        assert eventually(lambda: any("was killed" in each.text for each in yard.client.logs("a")))

    with serving("another", llama_server=fake.program) as yard:
        assert yard.served_by("a") == release.id
    assert len(fake.events("starts")) == 4


@pytest.mark.slow
def test_a_failure_gives_its_cause_and_leaves_nothing(serving, cluster, tiny, fake):
    def cause(yard, **keys):
        release = yard.client.release(tiny(), name="a", checks=UNCHECKED, **keys)
        assert (release.status, is_bare(cluster)) == ("failed", True)
        (stage,) = (name for name, status in statuses(release).items() if status == "failed")
        return f"{stage}: {release.error.message}"

    with serving(kubernetes_image="modelyard:missing", job_start_seconds=3) as yard:
        assert "The image modelyard:missing cannot be pulled" in cause(yard)
    with serving(llama_server=fake.program) as yard:
        cluster.node.fault = "memory"
        assert cause(yard) == "package: The make job did not finish. It ran out of memory."
        cluster.node.fault = "download"
        assert "could not load the artifact. RuntimeError: Failed to fetch" in cause(yard)
        cluster.node.fault = "memory"
        assert "it ran out of memory" in cause(yard)
        cluster.node.fault = None
        fake.behave(fail_to_start=True)
        assert "the fake would not load the model" in cause(yard)
    with serving(gpu_gb=24, replica_start_seconds=4) as yard:
        assert "No GPU is free: 0/1 nodes are available" in cause(yard, engine="vllm")

    service = [each for (kind, _), each in cluster.node.seen.items() if kind == "InferenceService"]
    assert '"nvidia.com/gpu": "1"' in json.dumps(service[-1])


def test_the_shipped_manifests_are_valid_and_the_role_reaches_no_further(cluster):
    for name in ("server.yaml", "secrets.example.yaml"):
        for each in yaml.safe_load_all((DEPLOY / name).read_text()):
            if each["metadata"]["name"] != "modelyard-s3":
                assert cluster.create(each, dryRun="All")["kind"] == each["kind"]

    def may(verb, resource, namespace=cluster.name):
        user = f"system:serviceaccount:{cluster.name}:modelyard"
        what = {"verb": verb, "resource": resource, "namespace": namespace}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        review = cluster.plane.call(
            "POST", path, {"spec": {"user": user, "resourceAttributes": what}}
        )
        return review["status"]["allowed"]

    assert may("get", "pods")
    assert not any([may("get", "pods", "default"), may("list", "secrets"), may("create", "pods")])


def test_the_jobs_of_two_releases_overlap(serving, cluster, tiny):
    with serving() as yard:
        release = partial(yard.client.release, tiny(), checks=UNCHECKED, context=256, wait=False)
        ids = [release(name=quant, quant=quant).id for quant in ("q8_0", "f16")]

        assert eventually(lambda: len(cluster.names("Job")) == 2)
        for id in ids:
            yard.client.cancel(id)
        assert is_bare(cluster)


@pytest.mark.asyncio
async def test_a_gpu_service_is_valid_and_follows_the_mode_that_kserve_records(cluster):
    def modes():
        services = cluster.listed("InferenceService")
        return [each["metadata"]["annotations"][MODE_ANNOTATION] for each in services]

    settings = Settings(
        artifacts="s3://models",
        kubernetes_tolerations=[{"key": "spot", "operator": "Exists"}],
        kubernetes_gpu_runtime_class="nvidia",
        kubernetes_pull_secrets=["registry"],
    )
    command = Command(argv=["true"], artifact="s3://models/a/", memory_bytes=1, gpus=1)
    target = KubernetesTarget(settings)
    try:
        await target.ensure_replicas("set-a", command, 1)
        assert modes() == ["RawDeployment"]

        (name,) = cluster.names("InferenceService")
        status = {"status": {"deploymentMode": "Standard"}}
        cluster.plane.call(
            "PATCH", cluster.path("InferenceService", f"{name}/status"), status, MERGE
        )
        async with asyncio.timeout(30):
            while modes() != ["Standard"]:
                await target.poll_replicas("set-a")
                await asyncio.sleep(0.02)

        await target.ensure_replicas("set-a", command, 2)
        assert modes() == ["Standard"]
    finally:
        await target.close()
