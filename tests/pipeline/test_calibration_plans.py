"""Which releases are calibrated, by which method and on what text, and their artifacts' keys."""

from types import SimpleNamespace

import pytest

from modelyard.checks.prompts import OPENINGS
from modelyard.core.errors import Code, ModelyardError
from modelyard.jobs.specs import PackageAndStoreJob, PackageJob
from modelyard.packaging.calibration_prompts import CALIBRATION_PROMPTS
from modelyard.pipeline import planning
from modelyard.pipeline.calibration import with_calibration
from modelyard.targets.capacity import Capacity
from tests.support.packaged import inspect_checkpoint

SEVEN_BILLION = {"parameters": 7_000_000_000, "width": 4096}


@pytest.fixture
def plan(tiny, tmp_path):
    def plan(quant="q4_0", shape=None, cores=2, memory_gb=64, gpu_sizes=(), **keys):
        spec, inputs = inspect_checkpoint(tiny(), tmp_path, quant=quant, **keys)
        inputs = inputs.model_copy(update={"shape": inputs.shape.model_copy(update=shape)})
        environment = SimpleNamespace(cores=cores, capacity=Capacity(memory_gb * 10**9, gpu_sizes))
        return with_calibration(spec, spec.checks.fidelity, inputs, environment)

    return plan


@pytest.mark.parametrize(
    ("keys", "method"),
    [
        ({}, "gptq"),
        ({"quant": "auto"}, "gptq"),
        ({"quant": "q4_k_m"}, "importance"),
        ({"quant": "q8_0"}, None),
        ({"quant": "tq2_0"}, None),
        ({"calibration": {"method": "none"}}, None),
        ({"calibration": {"method": "importance"}}, "importance"),
        ({"shape": SEVEN_BILLION, "cores": 32}, "gptq"),
        ({"shape": SEVEN_BILLION, "calibration": {"method": "gptq"}}, "gptq"),
    ],
)
def test_the_method_follows_the_quant_and_the_spec(keys, method, plan):
    calibration = plan(**keys).calibration

    assert (calibration and calibration.method) == method


@pytest.mark.parametrize(
    ("keys", "reason"), [({}, "hours"), ({"cores": 32, "memory_gb": 8}, "memory")]
)
def test_a_model_too_large_for_gptq_gets_importance_weights_and_a_reason(keys, reason, plan):
    calibration = plan(shape=SEVEN_BILLION, **keys).calibration

    assert calibration.method == "importance"
    assert reason in calibration.why_not_gptq


@pytest.mark.parametrize(
    "keys",
    [
        {"quant": "q8_0", "calibration": {"method": "gptq"}},
        {"quant": "mxfp4", "calibration": {"prompts": ["Hi"]}},
        {"quant": "q4_k_m", "calibration": {"method": "gptq"}},
        {"calibration": {"method": "none", "prompts": ["Hi"]}},
        {"calibration": {"prompts": ["Hi", OPENINGS[3].upper()]}},
        {
            "calibration": {"prompts": [[{"role": "user", "content": "Why?"}]]},
            "checks": {"fidelity": {"prompts": ["Why?"]}},
        },
    ],
)
def test_keys_that_would_be_ignored_or_would_flatter_the_check_are_refused(keys, plan):
    with pytest.raises(ModelyardError, match=r"calibration|GPTQ") as raised:
        plan(**keys)

    assert raised.value.is_a(Code.INVALID_SPEC)


def test_built_in_prompts_are_left_out_only_if_the_fidelity_check_sends_them(plan):
    first, *others = CALIBRATION_PROMPTS

    assert plan().calibration.prompts == [first, *others]
    assert plan(checks={"fidelity": {"prompts": [first]}}).calibration.prompts == others


def test_an_artifacts_key_has_all_that_its_weights_depend_on_and_no_more(plan):
    variants = [
        plan("auto"),
        plan("auto", checks={"fidelity": {"max_kl": 0.2}}),
        plan("auto", calibration={"prompts": ["Hi"]}),
        plan("auto", calibration={"method": "importance"}),
        plan("auto", calibration={"method": "none"}),
    ]

    def distinct(quant):
        return len({planning.recipe_key(inputs, quant) for inputs in variants})

    assert [distinct(quant) for quant in ("mixed", "q4_0", "q8_0")] == [5, 4, 1]


def test_only_a_calibrating_job_asks_for_the_gpu_and_more_memory(plan):
    inputs = plan("auto", gpu_sizes=(24 * 10**9,))
    mixed, plain = (PackageJob(inputs=inputs, quant=q, quantizer=None) for q in ("mixed", "q8_0"))
    in_a_pod = PackageAndStoreJob(
        packaging=mixed, provenance=planning.provenance_of(inputs, "mixed")
    )

    assert (mixed.gpus, in_a_pod.gpus, plain.gpus) == (1, 1, 0)
    assert mixed.memory_bytes > plain.memory_bytes
    assert not plan(gpus=0, gpu_sizes=(24 * 10**9,)).calibration.on_gpu
