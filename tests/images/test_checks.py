"""The fidelity and sanity checks of image classifiers, on scripted replicas."""

import pytest

from modelyard import Spec
from modelyard.checks.runner import run_check
from tests.support.scripted_models import ScriptedImageModel, ScriptedPool, SubjectOf


async def evidence_of(check, model, pool):
    spec = Spec(source="any")
    return (await run_check(check, SubjectOf(model, pool, spec), spec.checks)).evidence


class ConstantPool(ScriptedPool):
    async def predict(self, rows, tokens, may_retry):
        return await super().predict(["the same"] * len(rows), tokens, may_retry)


@pytest.mark.parametrize(
    "misread",
    [{"resample": 2}, {"resize": 37}, {"offset": [-1, -1, -0.99]}, {"is_bgr": True}],
    ids=str,
)
async def test_a_misread_processor_config_fails_fidelity(misread, tmp_path):
    model = ScriptedImageModel(tmp_path, **misread)

    evidence = await evidence_of("fidelity", model, ScriptedPool())

    assert evidence.verdict == "failed"
    assert "pixel values" in evidence.summary


@pytest.mark.parametrize(
    ("check", "cause"), [("fidelity", "PCC"), ("sanity", "the same for every image")]
)
async def test_a_classifier_that_ignores_its_input_fails(check, cause, tmp_path):
    evidence = await evidence_of(check, ScriptedImageModel(tmp_path), ConstantPool())

    assert evidence.verdict == "failed"
    assert cause in evidence.summary


async def test_losing_one_of_the_live_releases_labels_fails_sanity(tmp_path):
    subject = SubjectOf(ScriptedImageModel(tmp_path), ScriptedPool(), spec := Spec(source="any"))
    endpoint = await subject.endpoint()
    endpoint.encoding = endpoint.encoding.model_copy(update={"labels": ["LABEL_0", "other"]})

    evidence = (await run_check("sanity", subject, spec.checks)).evidence

    assert evidence.verdict == "failed"
    assert "lacks the labels LABEL_1" in evidence.summary
