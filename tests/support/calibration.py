"""Calibrating tiny random models, and measuring what that gains."""

from functools import partial

import numpy as np
import torch

from modelyard.core.progress import ignore_progress
from modelyard.jobs.audit.dequantized import Dequantized
from modelyard.jobs.calibration import calibrate
from modelyard.packaging import to_gguf
from modelyard.packaging.calibration_prompts import CALIBRATION_PROMPTS
from modelyard.schemas.calibration import TEXT_SIZES, CalibrationPlan, TextSize
from tests.support import checkpoints

# Each has a layout of its own: permuted rows, Conv1D, permuted columns, split rows, and experts.
DISTINCT = ("llama-tied-biased", "gpt2", "qwen3.5", "granite4-h", "gpt-oss", "gemma4")


def shorten_calibration_text(monkeypatch):
    monkeypatch.setitem(TEXT_SIZES, "gptq", TextSize(40, 8, 48))
    monkeypatch.setitem(TEXT_SIZES, "importance", TextSize(16, 0, 48))


def with_outliers(name, folder):
    """Write a model in which some channels matter far more than others, as in trained models."""
    offset = name.startswith(("qwen3.5", "gemma2", "gemma3"))  # These store a norm's weight less 1.

    def spread_norms(weights):
        generator = torch.Generator().manual_seed(0)
        for key, weight in weights.items():
            if key.endswith(("input_layernorm.weight", "ln_1.weight", "operator_norm.weight")):
                factors = torch.randn(weight.shape, generator=generator).exp()
                factors /= factors.square().mean().sqrt()
                weight.copy_((weight + int(offset)) * factors - int(offset))

    checkpoints.edit_weights(checkpoints.write(name, folder), spread_norms)
    return folder


def convert(
    view, folder, quant="q4_0", method=None, *, progress=ignore_progress, tool=None, **keys
):
    folder.mkdir()
    keys = {"version": 1, "prompts": CALIBRATION_PROMPTS} | keys
    plan = method and CalibrationPlan(method=method, **keys)
    calibrator = plan and partial(calibrate, view, plan, quant)
    return to_gguf.convert(view, quant, folder, progress, tool, calibrator)


def divergences(view, *folders):
    """Return the KL of each folder's file from the first one's, on tokens that none has seen."""
    rows = np.random.default_rng(0).integers(5, 600, (4, 100)).tolist()

    def logprobs(folder):
        model = Dequantized(view, folder / "model.gguf")
        logits = [each for row in rows for each in model.read([checkpoints.BOS], row)]
        return torch.tensor(np.array(logits)).log_softmax(-1)

    source, *others = map(logprobs, folders)
    return [float((other.exp() * (other - source)).sum(-1).mean()) for other in others]


def gain_over_rounding(view, tmp_path, method, quant="q4_0", **plan):
    convert(view, tmp_path / "exact", "f32")
    rounded = convert(view, tmp_path / "rounded", quant)
    calibrated = convert(view, tmp_path / "calibrated", quant, method, **plan)
    assert (calibrated.bytes, calibrated.tensor_types) == (rounded.bytes, rounded.tensor_types)
    before, after = divergences(view, *(tmp_path / f for f in ("exact", "rounded", "calibrated")))
    return after / before
