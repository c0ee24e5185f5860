"""Tiny encoders are detected, exported, run on ONNX Runtime and verified."""

import asyncio
import copy

import numpy as np
import onnx
import pytest
import torch
import transformers

from modelyard import ModelyardError
from modelyard.checks.fidelity import outputs
from modelyard.jobs import export
from modelyard.jobs.export.sensitivity import count_weights
from modelyard.schemas.checks import FidelityCheck
from modelyard.schemas.encoding import EncoderRow
from tests.support import encoders
from tests.support.checkpoints import END_OF_TURN, edit_json, edit_weights
from tests.support.encoders import Exported
from tests.support.packaged import inspect_checkpoint


@pytest.mark.parametrize(
    ("keys", "task", "activation"),
    [
        ({}, "classify", "softmax"),
        ({"problem_type": "multi_label_classification"}, "classify", "sigmoid"),
        ({"labels": ["score"]}, "rerank", "sigmoid"),
        ({"labels": ["score"], "kind": "llama"}, "rerank", "none"),
        ({"head": "ForTokenClassification"}, "entities", "softmax"),
        ({"head": ""}, "embed", "none"),
    ],
)
def test_the_task_is_detected_from_the_checkpoint(keys, task, activation, tmp_path):
    _, inputs = inspect_checkpoint(encoders.write(tmp_path / "model", **keys), tmp_path)

    assert (inputs.task, inputs.encoding.activation) == (task, activation)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"modules": ["Transformer", "Pooling", "LSTM"]}, "models.LSTM"),
        ({"pooling_mode_weightedmean_tokens": True}, "pooling"),
    ],
)
def test_an_embedder_that_would_be_served_wrongly_is_refused(keys, message, tmp_path):
    with pytest.raises(ModelyardError, match=message):
        inspect_checkpoint(encoders.write_embedder(tmp_path / "model", **keys), tmp_path)


@pytest.mark.slow
async def test_every_pooling_verifies_and_another_models_weights_do_not(tmp_path):
    modes = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "lasttoken")
    pooling = {f"pooling_mode_{mode}": True for mode in modes}
    source = encoders.write_embedder(tmp_path / "model", kind="roberta", **pooling)
    other = encoders.write_embedder(tmp_path / "other", kind="roberta", **pooling)
    edit_weights(other, lambda weights: weights["encoder.layer.0.output.dense.weight"].mul_(1.3))
    exported = Exported(source, tmp_path)

    async with exported.served() as encoder:
        same = await exported.verified(encoder)
        differing = await exported.verified(
            encoder, inspect_checkpoint(other, tmp_path)[1].checkpoint
        )
        results = await encoder.read(["short", "long " * 500])

    assert (same.verdict, differing.verdict) == ("passed", "failed"), same
    assert ([len(vector) for vector in results.items], results.cut) == ([320, 320], [False, True])


@pytest.mark.parametrize("kind", ["xlm-roberta", "mpnet"])
@pytest.mark.slow
async def test_other_classifiers_verify(kind, tmp_path):
    exported = Exported(encoders.write(tmp_path / "model", kind), tmp_path)

    async with exported.served() as encoder:
        evidence = await exported.verified(encoder)

    assert (evidence.verdict, evidence.metrics["max_error"] < 1e-4) == ("passed", True), evidence


async def test_a_reward_model_whose_pad_is_its_end_token_is_scored_at_the_last_token(tmp_path):
    source = encoders.write(tmp_path / "model", "llama", labels=["score"], pad_token_id=END_OF_TURN)
    template = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    exported, chat = Exported(source, tmp_path), [{"role": "user", "content": "Hello"}]

    async with exported.served() as encoder:
        evidence = await exported.verified(encoder)
        (short, _) = (await encoder.score(chat, ["Hi", "Good morning to you " * 9])).items
        ids = encoder.rows.reply(chat, "Hi").row.ids

    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    by_position = model.score(model.model(torch.tensor([ids])).last_hidden_state)[0, :, 0].tolist()
    assert (evidence.verdict, ids[-1]) == ("passed", END_OF_TURN), evidence
    assert short[0] == pytest.approx(by_position[-1], abs=1e-4)
    assert short[0] != pytest.approx(by_position[-2], abs=1e-2)


@pytest.mark.slow
async def test_int8_output_is_batch_invariant_and_a_bad_text_fails_alone(tmp_path):
    exported = Exported(
        encoders.write(tmp_path / "model", head="ForTokenClassification"), tmp_path, "int8"
    )
    good = [EncoderRow([1, 300 + n] * (n + 1), [0, 0] * (n + 1)) for n in range(20)]

    async with exported.served() as encoder:
        evidence = await exported.verified(encoder)
        alone = [(await encoder.run([row]))[0] for row in good]
        rows = [*good[:10], EncoderRow([1, 99_999] * 8, [0] * 16), *good[10:]]
        mixed = await asyncio.gather(*(encoder.run([row]) for row in rows), return_exceptions=True)

    assert 0.99 < evidence.metrics["pcc"] < 1
    assert exported.manifest.bits_per_weight < 30  # most of a tiny model is its embeddings
    assert mixed.pop(10).http_status == 400
    for expected, (actual,) in zip(alone, mixed, strict=True):
        np.testing.assert_allclose(actual, expected, atol=evidence.limits["batch_error"])


def test_new_int8_is_rotated_and_partly_f32_but_a_stored_release_is_rebuilt_as_it_was(
    tmp_path, monkeypatch
):
    source = encoders.write(tmp_path / "model", head="ForTokenClassification")
    graphs, export_graph = [], export.export_graph

    def export_once(*arguments, **options):
        graphs[:] = graphs or [export_graph(*arguments, **options)]
        return copy.deepcopy(graphs[0])

    def package():
        """Return the numbers of rotated layers and of f32 layers."""
        file = Exported(source, tmp_path, "int8").folder / export.GRAPH_FILE
        model = onnx.load(file, load_external_data=False)
        in_f32 = count_weights(model)
        rotations = [name for name in in_f32 if name.endswith(".blocks")]
        return len(rotations), len(in_f32) - len(rotations)

    monkeypatch.setattr(export, "export_graph", export_once)
    monkeypatch.setattr(export, "choose_sensitive", lambda errors, _: [max(errors, key=errors.get)])
    new = package()
    monkeypatch.setattr("modelyard.packaging.encoders.ENCODING_REVISION", 1)

    assert new == (3, 1)
    assert package() == (0, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda weights: weights["classifier.weight"].fill_(torch.nan),
            "classifier.weight contains NaN",
        ),
        (lambda weights: weights.pop("classifier.weight"), "has no classifier.weight"),
    ],
)
def test_a_broken_head_is_refused_by_name(damage, message, tmp_path):
    edit_weights(source := encoders.write(tmp_path / "model"), damage)

    with pytest.raises(ModelyardError, match=message):
        Exported(source, tmp_path)


def test_an_encoders_custom_code_never_runs(tmp_path):
    edit_json(encoders.write(tmp_path / "model") / "config.json", auto_map={"AutoModel": "a.B"})

    with pytest.raises(ModelyardError, match="its own Python code"):
        inspect_checkpoint(tmp_path / "model", tmp_path)


@pytest.mark.parametrize(
    ("alone", "batched", "summary"),
    [
        (lambda x: x, lambda x: x, "PCC 1 with"),
        (lambda x: 2 * x, lambda x: 2 * x, "An error of"),
        (lambda x: x[::-1], lambda x: x[::-1], "under the limit"),
        (lambda x: x, lambda x: x + 0.02, "in a batch"),
        (lambda x: x * np.nan, lambda x: x, "NaN"),
    ],
)
def test_errors_of_scale_order_batching_and_nan_each_fail(alone, batched, summary):
    expected = np.random.default_rng(0).normal(size=100)

    evidence = outputs.conclude(
        outputs.compare(alone(expected), batched(expected), expected, 2, 50), FidelityCheck()
    )

    assert summary in evidence.summary
    assert (evidence.verdict == "passed") == (summary == "PCC 1 with")
