"""One contract for every architecture: packaged, run by the real engine, and verified."""

import json
import shutil

import pytest
import transformers

from modelyard import ModelyardError
from modelyard.core.errors import Code
from modelyard.engines.transformers import probe
from modelyard.jobs.reference.decoder import load_decoder
from modelyard.packaging.architectures import ARCHITECTURES, architecture_of
from modelyard.packaging.gguf.pre_tokenizers import detect_pre_tokenizer
from modelyard.packaging.sources.view import CheckpointView
from tests.support import checkpoints
from tests.support.checkpoints import KINDS, edit_json, edit_weights
from tests.support.packaged import Packaged, inspect_checkpoint

CONVERTED = [name for name, (kind, *_) in KINDS.items() if kind in ARCHITECTURES]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2"]


def test_every_architecture_is_under_contract():
    assert {ARCHITECTURES[KINDS[name][0]] for name in CONVERTED} == set(ARCHITECTURES.values())


@pytest.mark.parametrize("name", CONVERTED)
async def test_the_engine_computes_what_transformers_does(name, tiny, tmp_path):
    packaged = Packaged(tiny(name), tmp_path)

    evidence = await packaged.verified()

    assert packaged.file.suffix == ".gguf"
    assert evidence.verdict == "passed", evidence
    assert evidence.metrics["tokens"] > 500


@pytest.mark.parametrize("name", FAMILIES)
async def test_queries_in_the_wrong_order_fail(name, tiny, tmp_path):
    def shift_queries(weights):
        key = next(
            k for k in weights if k.endswith(("q_proj.weight", "qkv_proj.weight", "c_attn.weight"))
        )
        queries = weights[key].T[:16] if name == "gpt2" else weights[key][:16]
        queries.copy_(queries.roll(1, 0))

    broken = shutil.copytree(tiny(name), tmp_path / "broken")
    edit_weights(broken, shift_queries)

    evidence = await Packaged(broken, tmp_path, original=tiny(name)).verified()

    assert evidence.verdict == "failed", evidence


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama", {"rope_parameters": {"rope_theta": 10_000}}),
        ("llama-llama3", {"rope_parameters": {"rope_theta": 500}}),
        ("gemma2", {"query_pre_attn_scalar": 32}),
        ("gemma3", {"sliding_window": 256}),
    ],
)
async def test_a_wrong_setting_fails_at_the_default_limit(name, mistake, tiny, tmp_path):
    broken = shutil.copytree(tiny(name), tmp_path / "broken")
    edit_json(broken / "config.json", **mistake)

    evidence = await Packaged(broken, tmp_path, original=tiny(name)).verified(max_kl=0.05)

    assert evidence.verdict == "failed", evidence


async def test_a_window_that_only_long_prompts_reach_fails_on_those(tmp_path):
    original = checkpoints.write("mistral", tmp_path / "original", config={"sliding_window": 128})
    broken = shutil.copytree(original, tmp_path / "broken")
    edit_json(broken / "config.json", sliding_window=256)

    evidence = await Packaged(broken, tmp_path, original=original).verified(max_kl=0.05)

    assert evidence.metrics["kl"] < 0.05 < evidence.metrics["long_kl"]
    assert "long prompts" in evidence.summary


def test_a_window_that_the_engine_ignores_limits_the_context(tiny, tmp_path):
    packaged = Packaged(tiny("mistral"), tmp_path)

    assert packaged.launch().context == 160
    assert "sliding window" in packaged.inputs.shape.context_note


@pytest.mark.parametrize("name", ["llama", "llama-llama3", "llama-linear", "llama-yarn"])
def test_the_older_rope_keys_give_the_same_artifact(name, tiny, tmp_path):
    older = shutil.copytree(tiny(name), tmp_path / "older")
    rope = json.loads((older / "config.json").read_text())["rope_parameters"]
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    scaling = None if kind == "default" else {"type": kind, **rope}
    edit_json(older / "config.json", rope_parameters=None, rope_theta=theta, rope_scaling=scaling)

    assert (
        Packaged(older, tmp_path).manifest.digest == Packaged(tiny(name), tmp_path).manifest.digest
    )


def test_tied_embeddings_are_stored_once(tiny, tmp_path):
    tied, untied = (Packaged(tiny(name), tmp_path).file.read_bytes() for name in ("qwen3", "qwen2"))

    name = (13).to_bytes(8, "little") + b"output.weight"
    assert name in untied
    assert name not in tied


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral-nemo"])
async def test_the_text_model_is_extracted_from_a_multimodal_checkpoint(name, tiny, tmp_path):
    multimodal = checkpoints.write_multimodal(name, tiny(name), tmp_path / "multimodal")

    packaged = Packaged(multimodal, tmp_path)
    evidence = await packaged.verified()

    assert packaged.file.suffix == ".gguf"
    assert evidence.verdict == "passed", evidence


_OLMO3_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("olmo3", {"rope_parameters": None, "rope_theta": 500_000, "rope_scaling": _OLMO3_YARN}),
        ("qwen3-moe", {"num_local_experts": None, "num_experts": 4}),
        ("lfm2", {"intermediate_size": None, "block_ff_dim": 128, "layer_types": None}),
        ("qwen3.5", {"layer_types": None, "full_attention_interval": 2}),
        ("granite4-h", {"layer_types": ["mamba", "attention"], "time_step_limit": None}),
        ("ministral", {"model_type": "mistral"}),
        (
            "gemma4-moe",
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_the_published_config_keys_give_the_same_weights(name, published, tiny, tmp_path):
    older = shutil.copytree(tiny(name), tmp_path / "older")
    edit_json(older / "config.json", **published)

    files = [Packaged(folder, tmp_path).file for folder in (older, tiny(name))]

    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize(("name", "tokenizer"), [("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")])
def test_the_two_qwen_pre_tokenizers_are_told_apart(name, tokenizer):
    backend = getattr(transformers, f"{tokenizer}Tokenizer")().backend_tokenizer

    assert detect_pre_tokenizer(backend) == name


def test_stacked_experts_give_the_same_artifact_as_separate_ones(tiny, tmp_path):
    stacked = shutil.copytree(tiny("qwen3.5-moe"), tmp_path / "stacked")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(stacked).state_dict()
    edit_weights(stacked, lambda weights: (weights.clear(), weights.update(loaded)))

    digests = [Packaged(f, tmp_path).manifest.digest for f in (stacked, tiny("qwen3.5-moe"))]

    assert "model.layers.0.mlp.experts.gate_up_proj" in loaded
    assert digests[0] == digests[1]


def test_a_missing_expert_is_refused_by_name(tiny, tmp_path):
    broken = shutil.copytree(tiny("qwen3-moe"), tmp_path / "broken")
    edit_weights(broken, lambda weights: weights.pop("model.layers.1.mlp.experts.2.up_proj.weight"))

    with pytest.raises(ModelyardError, match=r"layers.1.mlp.experts.2.up_proj.weight is missing"):
        Packaged(broken, tmp_path)


def config_of(folder, **changes):
    return json.loads((folder / "config.json").read_text()) | changes


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3", {"attention_bias": True}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("gemma2", {"attention_bias": True}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
        ("granite4-h", {"mamba_expand": 4}),
        ("granite4-h", {"time_step_limit": [0, 1]}),
        ("olmo3", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("olmo3", {"rope_parameters": {"rope_theta": 500}}),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("qwen3-moe", {"mlp_only_layers": [0]}),
        ("lfm2", {"conv_bias": True}),
        ("qwen3.5", {"linear_value_head_dim": 32}),
        ("gemma4", {"num_kv_shared_layers": 1}),
        ("gemma4", {"vocab_size_per_layer_input": 600}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gpt-oss", {"swiglu_limit": 5}),
    ],
    ids=str,
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused_by_name(name, change, tiny):
    with pytest.raises(ModelyardError, match=next(iter(change))) as refusal:
        architecture_of(config_of(tiny(name), **change), name).shape()

    assert refusal.value.is_a(Code.UNSUPPORTED)


@pytest.mark.parametrize(
    ("name", "keys"), [("lfm2", 32), ("qwen3.5", 64), ("granite4-h", 32), ("gemma4", 32 + 64)]
)
def test_only_layers_with_their_own_keys_count_towards_the_kv_cache(name, keys, tiny):
    assert architecture_of(config_of(tiny(name)), name).shape().cache_bytes_per_token == 4 * keys


@pytest.mark.parametrize(
    ("name", "elements"),
    [("lfm2", 2 * 64), ("qwen3.5", 3 * 160 + 6 * 16 * 16), ("granite4-h", 3 * 192 + 128 * 16)],
)
def test_a_hybrids_config_its_gguf_file_and_transformers_agree_on_its_memory(
    name, elements, tiny, tmp_path
):
    packaged = Packaged(tiny(name), tmp_path)
    from_config, probed = packaged.inputs.shape, probe.shape_of(config_of(tiny(name)))

    from_file = inspect_checkpoint(packaged.file, tmp_path)[1].shape

    assert from_config.state_bytes_per_slot == from_file.state_bytes_per_slot == 4 * elements
    # transformers keeps one more input for each convolution.
    assert 4 * elements < probed.state_bytes_per_slot <= 6 * elements
    assert len({shape.cache_bytes_per_token for shape in (from_config, from_file, probed)}) == 1


def test_gpt_oss_warns_that_its_published_yarn_is_approximated(tiny, tmp_path):
    published = shutil.copytree(tiny("gpt-oss"), tmp_path / "published")
    rope = config_of(published)["rope_parameters"] | {"truncate": False}
    edit_json(published / "config.json", rope_parameters=rope)

    assert Packaged(tiny("gpt-oss"), tmp_path).manifest.warnings == []
    assert "truncate = false" in Packaged(published, tmp_path).manifest.warnings[0]


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".0.", ".0._checkpoint_wrapped_module._orig_mod."),
    ],
    ids=["compiled", "distributed", "layer"],
)
def test_wrappers_are_removed_for_the_converter_and_the_reference(
    wrapped, checkpoint, tiny, tmp_path
):
    def rename(weights):
        for name in list(weights):
            weights[wrapped(name)] = weights.pop(name)

    edit_weights(checkpoint, rename)

    loaded, plain = (load_decoder(CheckpointView(f)).state_dict() for f in (checkpoint, tiny()))
    assert all(loaded[name].equal(tensor) for name, tensor in plain.items())
    assert (
        Packaged(checkpoint, tmp_path).manifest.digest == Packaged(tiny(), tmp_path).manifest.digest
    )
