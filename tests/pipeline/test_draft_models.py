"""A release with a draft model, and one with speculative decoding turned off."""

import json

import pytest

from modelyard import ModelyardError
from modelyard.core.settings import Settings
from modelyard.pipeline import planning
from modelyard.schemas.launch import Launch
from tests.support import checkpoints
from tests.support.packaged import Packaged, inspect_checkpoint
from tests.support.servers import UNCHECKED


@pytest.fixture(scope="module")
def pair(yard, tiny):
    """A release with a draft model, and one of the same checkpoint that does not speculate."""
    keys = {"source": tiny(), "checks": UNCHECKED}
    drafted = yard.client.release(name="drafted", engine="auto", draft_model=tiny("qwen3"), **keys)
    plain = yard.client.release(name="plain", speculative_decoding=False, engine="openvino", **keys)
    return drafted, plain


@pytest.mark.slow
def test_each_replica_is_started_as_its_spec_says(pair, yard):
    (drafted,), (plain,) = ([each.cmdline() for each in yard.engines(r)] for r in pair)

    assert pair[0].engine == "openvino"
    assert drafted[drafted.index("--draft-model") + 1].endswith("draft.gguf")
    assert "--speculation" not in drafted
    assert plain[plain.index("--speculation") + 1] == "off"


@pytest.mark.slow
def test_a_stop_string_ends_a_seeded_reply_at_the_same_token(pair, yard):
    request = {"seed": 5, "temperature": 0.7, "max_tokens": 80, "extra_body": {"ignore_eos": True}}
    stop = yard.ask("plain", **request).choices[0].message.content[-30:-22]

    drafted, plain = (yard.ask(name, stop=stop, **request) for name in ("drafted", "plain"))

    assert drafted.choices[0].finish_reason == "stop"
    assert drafted.choices[0].message.content == plain.choices[0].message.content
    assert drafted.usage.completion_tokens == plain.usage.completion_tokens


@pytest.mark.slow
def test_the_draft_model_is_stored_in_the_artifact_but_not_exported(pair, yard, tmp_path):
    digest = pair[0].artifact.digest.removeprefix("sha256:")
    manifest = json.loads((yard.home / "artifacts/sha256" / digest / "manifest.json").read_text())

    yard.client.export("drafted", tmp_path / "out")

    assert "draft.gguf" in [file["name"] for file in manifest["files"]]
    assert len(list((tmp_path / "out").glob("*.gguf"))) == 1


def test_a_draft_model_counts_in_the_memory_plan_and_the_artifacts_key(tiny, tmp_path):
    def plan(**keys):
        spec, inputs = inspect_checkpoint(tiny(), tmp_path, **keys)
        engine = planning.engine_to_plan_for(spec, inputs, Settings(memory_gb=8))
        return inputs, engine.plan(planning.launch_request(spec, inputs, 1000))

    (inputs, drafted), (own, plain) = plan(draft_model=tiny("qwen3")), plan(engine="openvino")

    kv_cache = drafted.context * inputs.draft.shape.cache_bytes_per_token
    assert drafted.memory_bytes - plain.memory_bytes == inputs.draft.bytes + kv_cache
    assert planning.recipe_key(inputs, "q8_0") != planning.recipe_key(own, "q8_0")
    assert inputs.draft.checkpoint in inputs.parts  # So an upload of it is kept and backed up.


def test_a_gguf_file_can_have_a_draft_model(tiny, tmp_path):
    file = Packaged(tiny(), tmp_path).file

    _, inputs = inspect_checkpoint(file, tmp_path, draft_model=tiny("qwen3"))

    assert inputs.draft.shape.architecture == "qwen3"


def test_a_stored_launch_keeps_its_replica_set_unless_speculation_is_off():
    stored = {"artifact": "a", "weights": "w", "engine": "openvino", "context": 256, "slots": 4}
    launch = Launch(**stored, memory_bytes=1)

    assert launch.replica_set == "set-7d9488e6273ee9b3"
    assert launch.model_copy(update={"speculative": False}).replica_set != launch.replica_set


@pytest.mark.parametrize(
    ("served", "draft", "keys", "reason"),
    [
        ("llama", "mistral", {}, "vocabularies differ"),
        ("llama", "gemma2", {}, "does not run gemma2"),
        ("gemma2", "llama", {}, "does not run gemma2"),
        ("llama", "llama", {"engine": "llamacpp"}, "Only the openvino engine"),
        ("llama", "llama", {"speculative_decoding": False}, "speculative_decoding off"),
    ],
)
def test_a_draft_model_that_cannot_work_is_refused_by_name(
    served, draft, keys, reason, tiny, tmp_path
):
    with pytest.raises(ModelyardError, match=f"draft_model.*{reason}"):
        inspect_checkpoint(tiny(served), tmp_path, draft_model=tiny(draft), **keys)


def test_a_draft_model_with_a_broken_tokenizer_is_refused(tiny, checkpoint, tmp_path):
    checkpoints.edit_json(checkpoint / "tokenizer.json", model=None)

    with pytest.raises(ModelyardError, match=r"draft_model.*cannot be read"):
        inspect_checkpoint(tiny(), tmp_path, draft_model=checkpoint)


def test_a_quant_that_the_drafting_engine_cannot_read_is_refused(yard, tiny):
    with pytest.raises(ModelyardError, match="does not run q4_k_m"):
        yard.client.release(
            tiny(), name="refused", engine="auto", draft_model=tiny(), quant="q4_k_m"
        )
