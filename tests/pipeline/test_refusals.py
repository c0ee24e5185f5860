"""What cannot be served is refused at submission, so no release is made and nothing is fetched."""

import pytest
import transformers

from modelyard import ModelyardError
from modelyard.core.errors import Code
from modelyard.engines.openvino import support
from modelyard.packaging.architectures import ARCHITECTURES
from tests.support import checkpoints
from tests.support.packaged import Packaged, inspect_checkpoint


@pytest.mark.parametrize(
    ("saved_as", "has_tokenizer", "what"),
    [
        ("WhisperForConditionalGeneration", True, "an audio model"),
        ("Wav2Vec2ForCTC", False, "an audio model"),
        ("Wav2Vec2ForSequenceClassification", False, "an audio model"),
        ("VitsModel", True, "an audio model"),
        ("DetrForObjectDetection", False, "a vision model"),
        ("Dinov2Model", False, "a vision model"),
        ("CLIPModel", True, "a model that matches text with images"),
        ("PatchTSTForPrediction", False, "not a text model"),
        ("T5ForConditionalGeneration", True, "an encoder-decoder model"),
        ("BertForMaskedLM", True, "a model that does not generate text"),
        ("LlamaForQuestionAnswering", True, "a model that does not generate text"),
    ],
)
def test_a_model_that_no_kind_serves_is_named_for_what_it_is(
    saved_as, has_tokenizer, what, checkpoint, tmp_path
):
    config = getattr(transformers, f"{saved_as.partition('For')[0].removesuffix('Model')}Config")
    config(architectures=[saved_as]).save_pretrained(checkpoint)
    if not has_tokenizer:
        (checkpoint / "tokenizer.json").unlink()

    with pytest.raises(ModelyardError) as refusal:
        inspect_checkpoint(checkpoint, tmp_path)

    assert refusal.value.is_a(Code.UNSUPPORTED)
    assert f"({saved_as}) is {what}" in refusal.value.message
    assert "as a flow" in refusal.value.hint


@pytest.mark.parametrize(
    ("name", "keys", "reason"),
    [
        ("gpt2", {"engine": "openvino"}, "does not run gpt2 models"),
        ("llama", {"engine": "openvino", "quant": "q5_1"}, "does not run q5_1 weights"),
        ("llama", {"engine": "openvino", "gpus": 1}, "only on the CPU"),
        ("qwen3-moe", {"engine": "vllm", "quant": "fp8"}, "fp8 is written only for"),
    ],
)
def test_an_engine_or_quant_that_cannot_run_the_model_makes_no_release(
    name, keys, reason, yard, tiny
):
    with pytest.raises(ModelyardError, match=reason):
        yard.client.release(tiny(name), name="never-made", **keys)

    assert "never-made" not in {release.model for release in yard.client.releases()}


def test_a_gguf_file_that_the_named_engine_cannot_run_is_refused(tiny, tmp_path):
    file = Packaged(tiny(), tmp_path, quant="q5_1").file

    with pytest.raises(ModelyardError, match="does not run q5_1 weights"):
        inspect_checkpoint(file, tmp_path, engine="openvino")


def test_openvino_accepts_a_config_exactly_when_it_accepts_the_converted_file(tiny, tmp_path):
    def accepts(check, *arguments, **keys):
        try:
            check(*arguments, **keys)
        except ModelyardError:
            return False
        return True

    names = [name for name, (kind, *_) in checkpoints.KINDS.items() if kind in ARCHITECTURES]
    before = {n: accepts(inspect_checkpoint, tiny(n), tmp_path, engine="openvino") for n in names}

    after = {n: accepts(support.require_runnable, Packaged(tiny(n), tmp_path).file) for n in names}

    assert before == after
    assert set(before.values()) == {True, False}
