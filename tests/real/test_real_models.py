"""The fidelity gate on real weights from the hub."""

import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.support.checkpoints import edit_json
from tests.support.servers import BRIEFLY, UNCHECKED, running

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("brief_fidelity")]

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A short context shortens the prompts that the checks use.
QUICKLY = (*BRIEFLY, "--set=context=256", "--set=checks.stress.enabled=false")


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    with running(tmp_path_factory.mktemp("real models"), access_log=False) as yard:
        yield yard


def test_four_bits_fail_with_a_remedy_while_the_earlier_release_serves(yard, name):
    yard.client.release(SOURCE, name=name, engine="llamacpp", context=256, checks=UNCHECKED)

    rounded = ("--quant", "q4_0", "--set", "calibration.method=none")
    failed = yard.run("release", SOURCE, "--name", name, *rounded, *QUICKLY, "--json")

    assert (failed.returncode, failed.json["status"]) == (1, "failed")
    assert 0.1 < failed.json["checks"]["fidelity"]["metrics"]["kl"] < 0.5
    assert "--quant q8_0" in failed.stderr
    assert yard.served_by(name) == f"{name}:v1"


def test_a_wrong_rope_base_fails(yard, tmp_path):
    downloaded = snapshot_download(SOURCE, allow_patterns=["*.json", "model.safetensors"])
    copy = shutil.copytree(downloaded, tmp_path / "copy")
    edit_json(copy / "config.json", rope_theta=10_000)

    done = yard.run("release", copy, "--original", SOURCE, *QUICKLY, "--json")

    assert (done.returncode, done.json["checks"]["fidelity"]["verdict"]) == (1, "failed")


@pytest.mark.parametrize(
    ("source", "task"),
    [
        ("distilbert/distilgpt2", "completion"),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", "chat", marks=pytest.mark.large),
    ],
)
def test_other_real_models_are_released(source, task, yard):
    release = yard.run("release", source, *QUICKLY, "--json").json

    assert (release["status"], release["task"]) == ("deployed", task)
    assert release["checks"]["fidelity"]["verdict"] == "passed"
    assert yard.run("chat", release["id"], "Once upon a time", "--max-tokens", "9").stdout.strip()
