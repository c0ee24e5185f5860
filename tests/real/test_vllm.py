"""Releases on a real vLLM: its CPU build will do, but for those marked `gpu`."""

import pytest

from modelyard.core import machine
from tests.support import checkpoints, quantized
from tests.support.batches import attempts, chats, ended, submit, working
from tests.support.servers import OFF, UNCHECKED, running

pytestmark = pytest.mark.vllm
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
VERIFIED = UNCHECKED | {"fidelity": {}}
# vLLM reads the tensor names of the layout "tensor" only in a Mistral 3 model.
FP8_LAYOUTS = [layout for layout in quantized.fp8_layouts(128) if layout != "tensor"]
needs_gpu = pytest.mark.skipif(not machine.gpus(), reason="There is no NVIDIA GPU.")


@pytest.fixture
def yard(vllm, tmp_path):
    with running(tmp_path / "home", vllm=vllm, access_log=False) as server:
        yield server


def test_the_real_model_is_verified_and_served_and_a_worker_runs_its_batch(yard, vllm, tmp_path):
    keys = {"engine": "vllm", "context": 256, "checks": VERIFIED}
    release = yard.client.release(SOURCE, name="small", **keys)
    assert (release.error, release.engine, release.artifact.quant) == (None, "vllm", "bf16")
    assert release.checks["fidelity"].verdict == "passed"
    print(release.checks["fidelity"].metrics)
    answer = yard.ask("small", messages=QUESTION, temperature=0, max_tokens=20)
    assert "Paris" in answer.choices[0].message.content

    key = yard.client.create_key("helper", role="worker").key
    with working(yard.url, key, tmp_path / "worker", engine="auto", vllm=vllm):
        batch = submit(yard.openai, chats("small", 8), workers="only")
        assert ended(yard.openai, batch, 900).request_counts.completed == 8
    assert [each.validity for each in attempts(yard, batch, "helper")] == ["valid"]


@pytest.mark.parametrize("method", quantized.SETTINGS)
def test_a_quantized_checkpoint_is_verified_against_its_original(method, yard, tiny, tmp_path):
    source, original = quantized.write(method, tiny("wide"), tmp_path)

    release = yard.client.release(source, engine="auto", original=str(original), checks=VERIFIED)

    assert (release.error, release.engine, release.artifact.quant) == (None, "vllm", method)
    assert release.checks["fidelity"].verdict == "passed"
    print(release.checks["fidelity"].metrics)


def test_our_own_fp8_is_served_with_an_error_near_that_of_rounding(yard, tiny):
    """Under transformers, rounding this model's weights and activations gives a KL of 0.23."""
    checks = UNCHECKED | {"fidelity": {"max_kl": 0.4}}

    release = yard.client.release(tiny("wide"), engine="vllm", quant="fp8", checks=checks)

    assert (release.error, release.artifact.quant) == (None, "fp8")
    assert release.checks["fidelity"].verdict == "passed"
    print(release.checks["fidelity"].metrics)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("layout", [*FP8_LAYOUTS, "mxfp4"])
def test_fp8_and_mxfp4_are_served_unchanged_and_verified_with_no_original(
    layout, yard, tiny, tmp_path
):
    """The CPU build has no kernel for these, or only one for AMX."""
    if layout == "mxfp4":
        sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
        plain = checkpoints.write("gpt-oss", tmp_path / "plain", config=sizes)
        source = quantized.write_mxfp4(plain, tmp_path)
    else:
        source, _ = quantized.write_fp8(layout, tiny("wide"), tmp_path, block=128)

    release = yard.client.release(source, engine="vllm", checks=VERIFIED)

    assert (release.error, release.engine) == (None, "vllm")
    assert release.checks["fidelity"].verdict == "passed"
    print(release.checks["fidelity"].metrics)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("quant", [None, "fp8"])
def test_with_a_gpu_vllm_is_chosen_and_the_report_names_the_card(quant, yard):
    release = yard.client.release(SOURCE, name="small", quant=quant, checks={"safety": OFF})

    assert (release.error, release.engine) == (None, "vllm")
    assert release.checks["stress"].hardware.device == machine.gpus()[0].name
