"""Calibrated quantization, on tiny random models."""

import shutil

import gguf
import numpy as np
import pytest
import torch

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import ignore_progress
from modelyard.jobs.calibration.blocks import CODE_RANGES, fit_grid
from modelyard.jobs.calibration.gptq import Hessian
from modelyard.jobs.calibration.mixture import allocate_bits, measure_sensitivity
from modelyard.jobs.calibration.source import SourceModel
from modelyard.jobs.calibration.text import encode_prompts
from modelyard.jobs.reference.tokenizers import load_tokenizers
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.weights import CheckedWeights
from tests.support import checkpoints
from tests.support.calibration import (
    DISTINCT,
    convert,
    divergences,
    gain_over_rounding,
    shorten_calibration_text,
    with_outliers,
)

OTHERS = [name for name in checkpoints.KINDS if name not in (*DISTINCT, "gpt_neox")]


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    shorten_calibration_text(monkeypatch)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return CheckpointView(with_outliers("llama", tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize("type", CODE_RANGES, ids=lambda type: type.name)
def test_packed_blocks_hold_the_values_that_calibration_computed_with(type):
    matrix = torch.randn(6, 96, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1, :32] = 0, 0.5
    grid = fit_grid(matrix, torch.ones(96), type)
    codes = grid.round(matrix)
    stored = gguf.dequantize(np.frombuffer(grid.pack(codes), np.uint8).reshape(6, -1), type)
    np.testing.assert_allclose(stored, grid.values(codes), atol=1e-6)
    rounded = gguf.dequantize(gguf.quantize(matrix.numpy(), type), type)
    assert np.linalg.norm(stored - matrix.numpy()) < np.linalg.norm(rounded - matrix.numpy())


@pytest.mark.parametrize("type", CODE_RANGES, ids=lambda type: type.name)
def test_error_feedback_exploits_correlated_inputs(type):
    torch.manual_seed(0)
    inputs = torch.randn(2000, 16) @ torch.randn(16, 96) + torch.randn(2000, 96)
    inputs[:, 5] = 0
    matrix = torch.randn(24, 96)
    grid, codes, _ = Hessian(inputs).round(matrix, type, lambda: None)
    nearest = fit_grid(matrix, inputs.square().mean(0), type)
    fed_back, plain = grid.values(codes) - matrix, nearest.values(nearest.round(matrix)) - matrix
    assert (inputs @ fed_back.T).square().sum() < 0.4 * (inputs @ plain.T).square().sum()


@pytest.mark.parametrize(
    "name", [*DISTINCT, *(pytest.param(name, marks=pytest.mark.soak) for name in OTHERS)]
)
def test_gptq_beats_rounding_in_every_architecture(name, tmp_path):
    view = CheckpointView(with_outliers(name, tmp_path / "source"))
    assert gain_over_rounding(view, tmp_path, "gptq") < 0.9


def test_statistics_follow_columns_that_gguf_reorders(tmp_path):
    view = CheckpointView(checkpoints.write("qwen3.5", tmp_path))
    source = SourceModel(view, CheckedWeights(view), "cpu")
    (weight,) = (each for each in source.weights.tensors if each.name == "blk.0.ssm_out.weight")
    stored = source.module_of(weight.name).weight.float()
    assert not stored.equal(source.matrix(weight))
    assert stored[:, source.input_order(weight)].equal(source.matrix(weight))


def test_importance_weights_alone_beat_rounding(llama, tmp_path):
    assert gain_over_rounding(llama, tmp_path, "importance", "q5_1") < 0.85


def test_an_adapter_is_calibrated_as_merged(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "a", ignore=lambda *_: ["model.safetensors"])
    checkpoints.write_adapter(llama.folder, folder, target_modules="all-linear", new_tokens=32)
    assert gain_over_rounding(CheckpointView(folder, llama.folder), tmp_path, "gptq") < 0.9


def test_an_adapter_of_experts_is_calibrated_as_merged(tmp_path):
    base = with_outliers("qwen3-moe", tmp_path / "base")
    folder = shutil.copytree(base, tmp_path / "a", ignore=lambda *_: ["model.safetensors"])
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    checkpoints.write_adapter(base, folder, target_modules=["v_proj"], target_parameters=targets)
    assert gain_over_rounding(CheckpointView(folder, base), tmp_path, "gptq") < 0.9


def test_calibrating_twice_gives_the_same_bytes_and_steady_progress(llama, tmp_path):
    steps = []
    first = convert(llama, tmp_path / "a", "q5_0", "gptq", progress=lambda s, _: steps.append(s))
    convert(llama, tmp_path / "b", "q5_0", "gptq", on_gpu=not torch.cuda.is_available())
    assert (tmp_path / "a/model.gguf").read_bytes() == (tmp_path / "b/model.gguf").read_bytes()
    assert first.method.startswith("GPTQ, on 1,536 tokens")
    assert steps == sorted(steps)
    assert max(np.diff(steps)) < 0.2
    assert all(file.is_file() for file in (tmp_path / "a").iterdir())


def test_a_mixture_spends_more_bits_for_a_lower_limit(llama, tmp_path):
    convert(llama, tmp_path / "exact", "f32")
    loose = convert(llama, tmp_path / "loose", "mixed", "gptq", max_kl=100)
    tight = convert(llama, tmp_path / "tight", "mixed", "gptq", max_kl=0.04)
    loose_kl, tight_kl = divergences(llama, *(tmp_path / f for f in ("exact", "loose", "tight")))
    assert "q5_0" not in loose.tensor_types
    assert {"q4_0", "q5_0"} <= set(tight.tensor_types)
    assert tight_kl < 0.7 * loose_kl


@pytest.mark.parametrize(
    "name", [*DISTINCT, *(pytest.param(name, marks=pytest.mark.soak) for name in OTHERS)]
)
def test_every_matrix_of_every_architecture_has_a_sensitivity(name, tiny):
    view = CheckpointView(tiny(name))
    source = SourceModel(view, CheckedWeights(view), "cpu")
    ids = torch.arange(5, 53).view(2, 24)

    sensitivity = measure_sensitivity(source, ids, ignore_progress)

    assert set(sensitivity) == {w.name for each in source.projections for w in each.weights}
    assert all(0 < value < np.inf for value in sensitivity.values())


def test_bits_go_to_the_most_damaged_tensors_and_those_fused_with_them():
    damage = {"attn_q": 0, "attn_k": 0, "attn_v": 30, "ffn_down": 60, "attn_output": 10}
    damage = {f"blk.0.{name}.weight": value for name, value in damage.items()}

    def types(share):
        return [t.name for t in allocate_bits(damage, dict.fromkeys(damage, 64), share).values()]

    assert types(1) == ["Q4_0"] * 5
    assert types(0.6) == ["Q4_0", "Q4_0", "Q4_0", "Q5_0", "Q4_0"]
    assert types(0.35) == ["Q5_0", "Q5_0", "Q5_0", "Q5_0", "Q4_0"]
    assert types(0.001) == ["Q8_0"] * 5


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_k_quants_get_an_importance_matrix(name, tmp_path, llama_cpp):
    llama_quantize = llama_cpp / "llama-quantize"
    view = CheckpointView(with_outliers(name, tmp_path / "source"))
    convert(view, tmp_path / "exact", "f32")
    convert(view, tmp_path / "rounded", "q4_k_m", tool=llama_quantize)
    for folder in ("a", "b"):
        convert(view, tmp_path / folder, "q4_k_m", "importance", tool=llama_quantize)
    before, after = divergences(view, *(tmp_path / f for f in ("exact", "rounded", "a")))
    assert after < before
    assert (tmp_path / "a/model.gguf").read_bytes() == (tmp_path / "b/model.gguf").read_bytes()


def test_long_prompts_are_split_and_few_are_repeated(llama):
    _, tokenizer = load_tokenizers(llama.folder)
    prompt = " ".join(map(str, range(40)))
    starts = encode_prompts(tokenizer, [prompt], count=8, length=48)
    pieces = starts[: starts.index(starts[0], 1)]
    assert len(starts) == 8
    assert max(map(len, starts)) == 48
    assert {start[0] for start in starts} == {checkpoints.BOS}
    assert prompt in tokenizer.decode([id for piece in pieces for id in piece[1:]])


def test_the_text_does_not_depend_on_todays_date_or_on_having_a_template(llama):
    _, tokenizer = load_tokenizers(llama.folder)

    def text(template):
        tokenizer.chat_template = template
        return tokenizer.decode(encode_prompts(tokenizer, ["Why?"], count=1, length=48)[0])

    assert text("{{ strftime_now('%Y-%m-%d') }}") == "2026-01-15"
    assert text(None) == text("{{ raise_exception('No.') }}") == "<s>Why?"


def test_a_weight_that_is_not_finite_is_named_before_calibration(tmp_path):
    source, name = checkpoints.write("llama", tmp_path / "s"), "layers.1.mlp.up_proj.weight"
    checkpoints.edit_weights(source, lambda weights: weights[f"model.{name}"].fill_(torch.nan))
    with pytest.raises(ModelyardError, match=name) as raised:
        convert(CheckpointView(source), tmp_path / "a", "q4_0", "gptq")
    assert raised.value.is_a(Code.INVALID_CHECKPOINT)
