"""fp8 and MXFP4 checkpoints: dequantized for the converters, or given to vLLM unchanged."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

from modelyard import ModelyardError
from modelyard.core.errors import Code
from modelyard.engines.transformers.loading import load_model
from modelyard.jobs.reference.decoder import load_decoder
from modelyard.jobs.specs import memory_to_load
from modelyard.packaging.dequantize import dequantize
from modelyard.packaging.gguf.quantize import encode
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.tensor import FP8, LazyTensor, constant
from modelyard.pipeline.planning import artifact_bytes
from tests.support import checkpoints, quantized
from tests.support.packaged import Packaged, inspect_checkpoint

LAYOUTS = list(quantized.fp8_layouts(32))
MXFP4 = gguf.GGMLQuantizationType.MXFP4


@pytest.fixture(scope="module")
def gpt_oss(tiny, tmp_path_factory):
    """The published layout, and what transformers' own dequantization makes of it."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    packed = quantized.write_mxfp4(tiny("gpt-oss"), folder)
    settings = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(packed, quantization_config=settings)
    plain = checkpoints.write("gpt-oss", folder / "plain")
    checkpoints.edit_weights(plain, lambda weights: weights.update(model.state_dict()))
    return packed, plain


def values_in(file):
    tensors = gguf.GGUFReader(file).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def assert_same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert torch.equal(ours[name], weight.to(ours[name].dtype)), name


@pytest.mark.parametrize(
    ("name", "layout"), [*(("qwen3", layout) for layout in LAYOUTS), ("qwen3-moe", "block")]
)
def test_fp8_converts_to_the_weights_that_it_stands_for(name, layout, tiny, tmp_path):
    packed, plain = quantized.write_fp8(layout, tiny(name), tmp_path)

    files = [Packaged(folder, tmp_path).file for folder in (packed, plain)]

    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_reference_applies_the_scales_of_every_fp8_layout(name, layout, tiny, tmp_path):
    packed, plain = quantized.write_fp8(layout, tiny(name), tmp_path)

    assert_same_weights(load_decoder(CheckpointView(packed)), load_model(plain, torch.float32))


@pytest.mark.parametrize(("name", "layout"), [("qwen3.5", "block"), ("ministral3", "tensor")])
def test_a_multimodal_fp8_checkpoint_is_converted_and_referenced(name, layout, tiny, tmp_path):
    source = checkpoints.write_multimodal(name, tiny(name), tmp_path / "multimodal")
    packed, plain = quantized.write_fp8(layout, source, tmp_path, block=16)

    files = [Packaged(folder, tmp_path).file for folder in (packed, plain)]

    assert files[0].read_bytes() == files[1].read_bytes()
    assert_same_weights(load_decoder(CheckpointView(packed)), load_model(plain, torch.float32))


async def test_an_adapter_on_an_fp8_base_is_merged_and_verified(tiny, tmp_path):
    packed, plain = quantized.write_fp8("block", tiny("qwen3"), tmp_path)
    adapter = checkpoints.write_adapter(plain, tmp_path / "adapter")

    evidence = await Packaged(adapter, tmp_path, base=str(packed)).verified()

    assert evidence.verdict == "passed", evidence


def test_blocks_at_the_edge_of_a_matrix_may_be_partial():
    ones = LazyTensor((3, 3), FP8, lambda start, stop: np.ones((stop - start, 3), np.float32))
    tensors = {"weight": ones, "weight_scale_inv": constant(np.array([[1, 2], [3, 4]]))}

    folded = dequantize(tensors, {"quantization_config": {"weight_block_size": [2, 2]}})

    assert folded["weight"].read(1, 3).tolist() == [[1, 1, 2], [3, 3, 4]]


def test_a_block_of_rows_reads_only_its_own_scales():
    ones = LazyTensor((6, 2), FP8, lambda start, stop: np.ones((stop - start, 2), np.float32))
    scales, reads = constant(np.array([[1], [2], [3]])), []
    spied = scales.map(lambda rows: reads.append(len(rows)) or rows)
    config = {"quantization_config": {"weight_block_size": [2, 2]}}

    rows = dequantize({"weight": ones, "weight_scale_inv": spied}, config)["weight"].read(3, 5)

    assert rows.tolist() == [[2, 2], [3, 3]]
    assert reads == [2]


def test_stacked_experts_each_have_their_own_scales():
    ones = LazyTensor((2, 1, 4), FP8, lambda start, stop: np.ones((stop - start, 1, 4), np.float32))
    tensors = {"down_proj": ones, "down_proj_scale_inv": constant(np.array([[[1, 2]], [[3, 4]]]))}

    folded = dequantize(tensors, {"quantization_config": {"weight_block_size": [2, 2]}})

    assert folded["down_proj"].read(1, 2).tolist() == [[[3, 3, 4, 4]]]


@pytest.mark.parametrize("scales", [None, torch.ones(3, 5)], ids=["missing", "misshapen"])
def test_fp8_without_usable_scales_is_refused_by_name(scales, tiny, tmp_path):
    packed, _ = quantized.write_fp8("block", tiny(), tmp_path)
    name = "model.layers.1.mlp.up_proj.weight_scale_inv"
    checkpoints.edit_weights(
        packed,
        lambda weights: weights.pop(name) if scales is None else weights.update({name: scales}),
    )

    with pytest.raises(ModelyardError, match=r"layers\.1\.mlp\.up_proj\.weight has") as refusal:
        Packaged(packed, tmp_path)

    assert refusal.value.is_a(Code.INVALID_CHECKPOINT)


@pytest.mark.usefixtures("quick_probe")
@pytest.mark.parametrize(
    ("name", "layout"), [("qwen3", "compressed-channel"), ("gpt_neox", "block")]
)
def test_vllm_gets_fp8_unchanged_and_it_is_its_own_reference(name, layout, tiny, tmp_path):
    packed, _ = quantized.write_fp8(layout, tiny(name), tmp_path)

    packaged = Packaged(packed, tmp_path, engine="vllm")

    assert packaged.manifest.quant == "fp8"
    assert packaged.file.read_bytes() == (packed / "model.safetensors").read_bytes()
    assert artifact_bytes(packaged.inputs, "fp8") == packaged.manifest.bytes
    assert packaged.inputs.original == packaged.inputs.checkpoint


@pytest.mark.usefixtures("quick_probe")
@pytest.mark.parametrize(
    ("name", "keys"),
    [("gpt_neox", {}), ("qwen3-moe", {"engine": "transformers"}), ("qwen3", {"engine": "vllm"})],
)
def test_fp8_that_is_widened_is_no_longer_declared_as_fp8(name, keys, tiny, tmp_path):
    packed, plain = quantized.write_fp8("block", tiny(name), tmp_path)

    folder = Packaged(packed, tmp_path, quant="bf16", **keys).folder

    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert_same_weights(load_model(folder, torch.bfloat16), load_model(plain, torch.float32))


def test_a_quantized_encoder_is_refused_and_never_taken_for_a_chat_model(tiny, tmp_path):
    packed, _ = quantized.write_fp8("block", tiny("qwen3"), tmp_path)
    checkpoints.edit_json(packed / "config.json", architectures=["Qwen3ForSequenceClassification"])

    with pytest.raises(ModelyardError, match="an encoder that is already quantized, with fp8"):
        inspect_checkpoint(packed, tmp_path)


def test_scoring_is_given_memory_for_the_dequantized_weights(tiny, tmp_path):
    packed, _ = quantized.write_fp8("block", tiny(), tmp_path)

    _, inputs = inspect_checkpoint(packed, tmp_path)

    assert memory_to_load(inputs.original) - memory_to_load() >= 2 * inputs.shape.parameters


def test_mxfp4_experts_are_kept_and_equal_transformers_dequantization(gpt_oss, tmp_path):
    packed, plain = gpt_oss

    packaged = Packaged(packed, tmp_path, quant="q8_0")

    ours, theirs = values_in(packaged.file), values_in(Packaged(plain, tmp_path).file)
    experts = [name for name in theirs if name.endswith("_exps.weight")]
    assert packaged.manifest.tensor_types["mxfp4"] == len(experts) == 6
    assert all(np.array_equal(ours[name], theirs[name]) for name in experts)
    assert artifact_bytes(packaged.inputs, "q8_0") == pytest.approx(
        packaged.manifest.bytes, rel=0.15
    )


@pytest.mark.parametrize(("quant", "max_kl"), [("f32", 0.002), ("q8_0", 0.05)])
async def test_published_gpt_oss_is_verified_on_llama_cpp(quant, max_kl, gpt_oss, tmp_path):
    evidence = await Packaged(gpt_oss[0], tmp_path, quant=quant).verified(max_kl)

    print(evidence.metrics)
    assert evidence.verdict == "passed", evidence


@pytest.mark.parametrize(
    ("lora", "kept"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, 6),
        ({"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}, 5),
    ],
    ids=["attention", "experts"],
)
async def test_only_experts_that_an_adapter_changes_leave_mxfp4(lora, kept, gpt_oss, tmp_path):
    packed, plain = gpt_oss
    adapter = checkpoints.write_adapter(plain, tmp_path / "adapter", **lora)

    packaged = Packaged(adapter, tmp_path, base=str(packed), quant="q8_0")

    assert packaged.manifest.tensor_types["mxfp4"] == kept
    assert (await packaged.verified(0.05)).verdict == "passed"


def test_vllm_gets_published_gpt_oss_unchanged(gpt_oss, tmp_path):
    packaged = Packaged(gpt_oss[0], tmp_path, engine="vllm")

    assert packaged.manifest.quant == "mxfp4"
    assert packaged.file.read_bytes() == (gpt_oss[0] / "model.safetensors").read_bytes()
    assert packaged.inputs.original == packaged.inputs.checkpoint


def test_our_mxfp4_encoder_writes_the_bytes_that_the_gguf_library_does():
    random = np.random.default_rng(0)
    ties = random.integers(-31, 32, (64, 64)) / 4
    rows = np.vstack([random.normal(0, 0.02, (64, 64)), ties, np.zeros((1, 64))]).astype(np.float32)

    assert encode(rows, MXFP4) == gguf.quants.quantize(rows, MXFP4).tobytes()
