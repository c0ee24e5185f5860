"""How vLLM is planned, started and called. A script stands in for its program."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

from modelyard import ModelyardError
from modelyard.core import machine
from modelyard.core.errors import Code
from modelyard.core.settings import Settings
from modelyard.doctor import gpu
from modelyard.engines.planning import LaunchRequest
from modelyard.engines.vllm import Vllm
from modelyard.engines.vllm.replica import VllmReplica
from modelyard.packaging.architectures import architecture_of
from modelyard.schemas.checkpoint import Shape
from modelyard.schemas.generation import Options, Sampling, collect_replies
from modelyard.schemas.launch import ResourceOverrides
from tests.support.fake_nvml import patch_nvml

GB = 10**9
H100 = {"uuid": "GPU-a1", "name": "H100", "total_mib": 81559}
IN_A_CLUSTER = Settings(target="kubernetes", gpu_gb=80)


def plan(settings, gpus=1, slots=None, **shape):
    request = LaunchRequest(
        shape=Shape(architecture="a", parameters=7 * GB, cache_bytes_per_token=65_536, **shape),
        weights_bytes=14 * GB,
        context=8192,
        default_slots=4,
        overrides=ResourceOverrides(slots, gpus),
    )
    return Vllm(settings).plan(request)


def shape_of(**config):
    sizes = {"hidden_size": 3584, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4}
    return architecture_of({"model_type": "mistral"} | sizes | heads | config, "test").shape()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Return settings that name a link to a vLLM environment for CUDA 13."""
    packages = tmp_path / "env/lib/python3.12/site-packages"
    (packages / "vllm-0.32.0.dist-info").mkdir(parents=True)
    (packages / "torch").mkdir()
    (packages / "torch/version.py").write_text("debug = False\ncuda: Optional[str] = '13.0'\n")
    (program := tmp_path / "env/bin/vllm").parent.mkdir()
    program.write_text(f"#!{sys.executable}\nimport json, os\nprint(json.dumps(dict(os.environ)))")
    program.chmod(0o755)
    (tmp_path / "vllm").symlink_to(program)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "gpus", machine.gpus.__wrapped__)
    monkeypatch.setattr(gpu, "_DRIVER_LIBRARY", "libabsent.so.1")
    return Settings(vllm=str(tmp_path / "vllm"))


def test_vllm_starts_without_flashinfers_sampler_and_finds_its_own_tools(
    installed, tmp_path, monkeypatch
):
    patch_nvml(monkeypatch, [H100])
    argv = Vllm(installed).command(plan(installed), tmp_path).argv

    env = json.loads(subprocess.check_output(argv))

    assert env["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    assert env["PATH"] == f"{tmp_path / 'env/bin'}:{os.environ['PATH']}"


def test_structured_outputs_use_llguidance(tmp_path):
    argv = Vllm(IN_A_CLUSTER).command(plan(IN_A_CLUSTER), tmp_path).argv

    assert dict(pairwise(argv))["--structured-outputs-config.backend"] == "guidance"


def test_a_replica_asks_for_the_disk_that_its_weights_need(tmp_path):
    command = Vllm(IN_A_CLUSTER).command(plan(IN_A_CLUSTER), tmp_path)

    assert 14 * GB < command.disk_bytes < 18 * GB


def test_a_driver_older_than_vllms_cuda_is_refused_and_diagnosed(installed, monkeypatch):
    patch_nvml(monkeypatch, [H100 | {"cuda": 12080}])

    with pytest.raises(ModelyardError, match=r"CUDA 13.*CUDA 12\.8"):
        plan(installed)
    assert {each.name: each.level for each in gpu.check_gpus(installed)}["vllm"] == "problem"


def test_a_replica_runs_on_one_mig_instance_but_cannot_span_two(installed, monkeypatch):
    instances = [{"uuid": f"MIG-{n}", "name": "3g.40gb", "total_mib": 40_000} for n in range(2)]
    patch_nvml(monkeypatch, [H100 | {"mig": instances}])

    assert plan(installed).device == "3g.40gb"
    with pytest.raises(ModelyardError, match="MIG"):
        plan(installed, gpus=2)


@pytest.mark.parametrize("gpus", [3, 7, 8])
def test_a_gpu_count_that_does_not_divide_the_heads_is_refused(gpus):
    heads = shape_of().model_dump(include={"attention_heads", "kv_heads"})

    with pytest.raises(ModelyardError, match="28 attention heads") as refusal:
        plan(IN_A_CLUSTER, gpus, **heads)
    assert refusal.value.hint.endswith("1, 2, 4.")


def test_a_shape_that_was_stored_without_its_heads_is_planned_as_before():
    launch = plan(IN_A_CLUSTER, gpus=3, slots=1)

    assert (launch.cache_tokens, launch.cache_bytes) == (8192, (8192 + 256) * 65_536)


def test_kv_heads_that_are_replicated_across_gpus_are_budgeted_for():
    two, eight = (plan(IN_A_CLUSTER, n, slots=1, attention_heads=16, kv_heads=2) for n in (2, 8))

    assert eight.cache_bytes == 4 * two.cache_bytes


def test_one_context_fits_when_vllm_pads_the_layers_of_a_sliding_window_model():
    launch = plan(IN_A_CLUSTER, slots=1, sliding_window=1024)

    assert launch.cache_bytes >= 8192 * 65_536 * 70 / 62  # Gemma 3 27B's 62 layers become 70.


def test_an_engine_that_applies_the_sliding_window_has_the_whole_context():
    limited = shape_of(sliding_window=4096, max_position_embeddings=32_768)

    whole = limited.with_window_applied()

    assert (limited.max_context, whole.max_context) == (4096, 32_768)
    assert (whole.sliding_window, whole.usual_context, whole.context_note) == (4096, 4096, "")


@pytest.mark.asyncio
@pytest.mark.parametrize(("limit", "ignore_eos"), [(1024, False), (1023, True)])
async def test_more_logit_biases_than_vllm_survives_are_never_sent(limit, ignore_eos):
    sent = []

    async def events(path, body):
        sent.append(len(body["logit_bias"]))
        yield {"choices": [{"index": 0, "finish_reason": "length"}]}

    replica = VllmReplica(
        SimpleNamespace(events=events), SimpleNamespace(end_tokens=[5000], piece=bytes)
    )

    async def generate(count):
        options = Options(logit_bias=dict.fromkeys(range(count), 1), ignore_eos=ignore_eos)
        await collect_replies(replica.generate([1], options))

    await generate(limit)
    with pytest.raises(ModelyardError, match=f"logit_bias .* at most {limit:,}") as refusal:
        await generate(limit + 1)
    assert refusal.value.is_a(Code.INVALID_REQUEST)
    assert sent == [1024]


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
async def test_several_greedy_replies_are_generated_once_at_temperature_zero(greedy):
    sent = []

    async def events(path, body):
        sent.append((body["n"], body["temperature"], body["top_p"]))
        yield {"choices": [{"index": 0, "token_ids": [7], "finish_reason": "length"}]}

    vocabulary = SimpleNamespace(end_tokens=[], piece=lambda id: b"a")
    replica = VllmReplica(SimpleNamespace(events=events), vocabulary)

    replies = await collect_replies(replica.generate([1], Options(Sampling(**greedy), n=2)))

    assert sent == [(1, 0, 1)]
    assert [(each.text, each.finish) for each in replies] == [("a", "length")] * 2


def test_recurrent_states_are_added_to_the_cache_and_limit_the_default_slots():
    plain, hybrid = (plan(IN_A_CLUSTER, slots=4, state_bytes_per_slot=n) for n in (0, 10**8))

    assert hybrid.cache_bytes - plain.cache_bytes == GB  # Two each, for four slots and a spare.
    assert hybrid.gpu_bytes - plain.gpu_bytes == GB
    assert plan(IN_A_CLUSTER, state_bytes_per_slot=10**8).slots == 32


@pytest.mark.parametrize(
    ("accepted", "refused", "minor"), [("bf16", "fp8", 0), ("fp8", "mxfp4", 5)]
)
def test_a_gpu_that_is_too_old_for_the_quant_is_refused(
    accepted, refused, minor, installed, monkeypatch
):
    patch_nvml(
        monkeypatch, [H100, H100 | {"uuid": "GPU-b2", "name": "old GPU", "capability": (7, minor)}]
    )
    engine, overrides = Vllm(installed), ResourceOverrides()

    engine.require_quant(accepted, overrides)
    with pytest.raises(ModelyardError, match=f"for {refused}, and the old GPU has 7.{minor}"):
        engine.require_quant(refused, overrides)
