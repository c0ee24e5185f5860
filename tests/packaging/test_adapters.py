import shutil
from unittest import mock

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from modelyard import ModelyardError
from modelyard.jobs.audit.dequantized import Dequantized
from modelyard.packaging.sources.view import CheckpointView
from tests.support.checkpoints import VOCABULARY, edit_json, write_adapter, write_multimodal
from tests.support.packaged import Packaged, inspect_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(
    ("base", "lora"),
    [
        ("qwen2", {"target_modules": "all-linear"}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 20}},
        ),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "strength": 0.02}),
        ("qwen3", {"target_modules": ["v_proj", "embed_tokens"], "strength": 0.02}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"], "new_tokens": 32}),
        ("qwen3", {"new_tokens": 32}),
        (
            "qwen3",
            {
                "target_modules": ["v_proj"],
                "trainable_token_indices": [*range(5, 645, 3)],
                "new_tokens": 32,
            },
        ),
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
async def test_an_adapter_alone_is_merged_as_peft_applies_it(base, lora, tiny, tmp_path):
    adapter = write_adapter(tiny(base), tmp_path / "adapter", **lora)

    evidence = await Packaged(adapter, tmp_path).verified()

    assert evidence.verdict == "passed", evidence
    assert evidence.metrics["base_kl"] > 10 * evidence.metrics["kl"]


IDS = list(range(300, 340))
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("base", "lora"),
    [
        *((name, {"target_modules": "all-linear"}) for name in ("qwen3.5", "gemma4", "olmo3")),
        ("lfm2", {"target_modules": ["in_proj", "out_proj", "w1"]}),
        ("granite4-h", {"target_modules": ["in_proj", "input_linear"], **EXPERTS}),
        ("qwen3.5-moe", {"target_modules": ["shared_expert_gate"], **EXPERTS}),
        ("gemma4-moe", {"target_modules": ["k_proj"], **EXPERTS}),
        ("gpt-oss", {"target_modules": ["q_proj"], **EXPERTS}),
        ("llama", {"trainable_token_indices": [305, 301]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [305], "lm_head": [7, 9]}}),
        ("gemma3", {"trainable_token_indices": [305, 301]}),
        ("qwen3", {"trainable_token_indices": {"embed_tokens": [305, 301]}}),
    ],
)
def test_the_merged_weights_give_pefts_logits(base, lora, tiny, tmp_path):
    adapter = write_adapter(tiny(base), tmp_path / "adapter", **lora)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(base), dtype=torch.float32)

    merged = Dequantized(CheckpointView(tiny(base)), Packaged(adapter, tmp_path).file)

    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(model, adapter)(torch.tensor([IDS[:-1]])).logits
    assert np.array(list(merged.read(IDS[:1], IDS[1:]))) == pytest.approx(
        expected[0].numpy(), abs=5e-3
    )


def test_a_lora_on_each_separate_expert_is_merged(tiny, tmp_path):
    adapter = write_adapter(tiny("qwen3-moe"), tmp_path / "adapter", target_modules=["q_proj"])
    module, down, up = (
        "model.layers.1.mlp.experts.2.up_proj",
        torch.randn(4, 64),
        torch.randn(96, 4),
    )
    lora = {
        f"base_model.model.{module}.lora_A.weight": down,
        f"base_model.model.{module}.lora_B.weight": up,
    }
    save_file(lora, adapter / "adapter_model.safetensors")

    tensors = gguf.GGUFReader(Packaged(adapter, tmp_path).file).tensors

    (experts,) = (tensor.data for tensor in tensors if tensor.name == "blk.1.ffn_up_exps.weight")
    base = load_file(tiny("qwen3-moe") / "model.safetensors")[f"{module}.weight"]
    assert experts[2] == pytest.approx((base + 12 / 4 * up @ down).numpy(), abs=1e-4)


def test_trainable_tokens_outside_the_vocabulary_are_refused(tiny, tmp_path):
    adapter = write_adapter(tiny(), tmp_path / "adapter", trainable_token_indices=[5])
    edit_json(adapter / "adapter_config.json", trainable_token_indices=[VOCABULARY])

    with pytest.raises(ModelyardError, match="trainable_token_indices do not fit"):
        Packaged(adapter, tmp_path)


def write_multimodal_adapter(name, tiny, folder, **lora):
    base = write_multimodal(name, tiny(name), folder / "base")
    lora = {"auto_class": transformers.AutoModelForImageTextToText, **lora}
    return write_adapter(base, folder / "adapter", **lora)


@pytest.mark.parametrize(
    ("name", "targets", "tower"),
    [
        ("gemma3", ["q_proj", "v_proj"], "vision_tower"),
        ("ministral3", ["q_proj", "v_proj"], "vision_tower"),
        ("qwen3.5", "all-linear", "visual"),
    ],
)
async def test_the_text_part_of_a_multimodal_lora_is_merged(name, targets, tower, tiny, tmp_path):
    packaged = Packaged(
        write_multimodal_adapter(name, tiny, tmp_path, target_modules=targets), tmp_path
    )

    evidence = await packaged.verified()

    assert evidence.verdict == "passed", evidence
    assert evidence.metrics["base_kl"] > 10 * evidence.metrics["kl"]
    assert f"changes to {tower} were left out" in packaged.manifest.warnings[0]


def test_a_lora_on_the_vision_tower_alone_is_refused(tiny, tmp_path):
    adapter = write_multimodal_adapter("gemma3", tiny, tmp_path, target_modules=["fc1"])

    with pytest.raises(ModelyardError, match="changes no weight"):
        Packaged(adapter, tmp_path)


async def test_an_artifact_closer_to_the_base_model_fails_even_within_the_limit(tiny, tmp_path):
    adapter = write_adapter(tiny(), tmp_path / "adapter", strength=0.002)

    evidence = await Packaged(tiny(), tmp_path, original=adapter).verified(max_kl=0.05)

    assert evidence.metrics["kl"] < 0.05
    assert evidence.verdict == "failed"
    assert "closer to the base model alone" in evidence.summary


@pytest.fixture
def adapter(tiny, tmp_path):
    return write_adapter(tiny(), tmp_path / "adapter")


def test_a_quantized_base_is_refused_until_another_is_named(adapter, checkpoint, tiny, tmp_path):
    edit_json(checkpoint / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(checkpoint))

    with pytest.raises(ModelyardError, match=r"already quantized, with bitsandbytes.*--base"):
        inspect_checkpoint(adapter, tmp_path)
    assert Packaged(adapter, tmp_path, base=tiny()).inputs.checkpoint.base.location == str(tiny())


def test_a_missing_base_is_refused_with_a_hint(adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/scratch/gone")

    with pytest.raises(ModelyardError, match=r"/scratch/gone.*--base"):
        inspect_checkpoint(adapter, tmp_path)


def test_a_base_named_by_a_relative_path_is_found_beside_the_adapter(adapter, checkpoint, tmp_path):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./checkpoint")

    assert inspect_checkpoint(adapter, tmp_path)[1].checkpoint.base.location == str(checkpoint)


def test_the_wrong_base_is_refused(adapter, tiny, tmp_path):
    with pytest.raises(ModelyardError, match="does not match its base"):
        Packaged(adapter, tmp_path, base=tiny("mistral-nemo"))


@pytest.mark.parametrize("copied", [["tokenizer.json"], []])
def test_the_adapters_template_overrides_the_base_models(copied, adapter, tiny, tmp_path):
    assert (tiny() / "chat_template.jinja").exists()
    for name in (*copied, "tokenizer_config.json"):
        shutil.copy(tiny() / name, adapter)
    edit_json(adapter / "tokenizer_config.json", chat_template="{{ messages[0].content }} tuned")

    packaged = Packaged(adapter, tmp_path)

    assert "tuned" in (packaged.folder / "prompting.json").read_text()
    assert packaged.inputs.shape.vocabulary == VOCABULARY


def test_an_mlx_adapter_is_refused_with_a_hint(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"lora_parameters": {"rank": 8}}')
    (tmp_path / "adapters.safetensors").write_bytes(b"")

    with pytest.raises(ModelyardError, match=r"MLX adapter.*mlx_lm.fuse"):
        inspect_checkpoint(tmp_path, tmp_path)


@pytest.mark.parametrize("change", [{"peft_type": "PREFIX_TUNING"}, {"init_lora_weights": "pissa"}])
def test_other_kinds_of_adapter_are_refused_with_a_hint(change, adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", **change)

    with pytest.raises(ModelyardError, match="merge_and_unload"):
        inspect_checkpoint(adapter, tmp_path)


def test_an_adapter_with_no_tensors_is_refused_at_submission(adapter, tmp_path):
    save_file({}, adapter / "adapter_model.safetensors")

    with pytest.raises(ModelyardError, match="changes no weight"):
        inspect_checkpoint(adapter, tmp_path)


@pytest.mark.parametrize("lora", [{"strength": 0}, {"lora_alpha": 0}], ids=str)
def test_an_adapter_that_changes_nothing_is_never_packaged(lora, tiny, tmp_path):
    adapter = write_adapter(tiny(), tmp_path / "adapter", strength=lora.get("strength", 0.06))
    edit_json(adapter / "adapter_config.json", lora_alpha=lora.get("lora_alpha", 8))

    with pytest.raises(ModelyardError, match="changes no weight"):
        Packaged(adapter, tmp_path)


def test_a_pickled_adapter_and_its_pickled_base_are_each_loaded_once(adapter, checkpoint, tmp_path):
    for weights, pickle in (
        (checkpoint / "model.safetensors", "pytorch_model.bin"),
        (adapter / "adapter_model.safetensors", "adapter_model.bin"),
    ):
        torch.save(load_file(weights), weights.with_name(pickle))
        weights.unlink()

    with mock.patch("torch.load", wraps=torch.load) as load:
        Packaged(adapter, tmp_path, base=str(checkpoint))

    assert load.call_count == 2
