"""Calibrated quantization on an NVIDIA GPU, on tiny random models."""

import pytest
import torch

from modelyard.packaging.sources.view import CheckpointView
from tests.support.calibration import (
    DISTINCT,
    convert,
    divergences,
    gain_over_rounding,
    shorten_calibration_text,
    with_outliers,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no NVIDIA GPU."),
]


@pytest.fixture(autouse=True)
def never_falls_back_to_the_cpu(monkeypatch, capsys):
    shorten_calibration_text(monkeypatch)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    yield
    assert "instead of the GPU" not in capsys.readouterr().out
    assert torch.cuda.max_memory_allocated() > before


@pytest.mark.parametrize("method", ["gptq", "importance"])
@pytest.mark.parametrize("name", DISTINCT)
def test_calibration_beats_rounding(name, method, tmp_path):
    view = CheckpointView(with_outliers(name, tmp_path / "source"))
    assert gain_over_rounding(view, tmp_path, method, on_gpu=True) < 0.9


def test_a_mixture_spends_more_bits_for_a_lower_limit(tmp_path):
    view = CheckpointView(with_outliers("llama", tmp_path / "source"))
    convert(view, tmp_path / "exact", "f32")
    for name, max_kl in {"loose": 100, "tight": 0.04}.items():
        convert(view, tmp_path / name, "mixed", "gptq", max_kl=max_kl, on_gpu=True)

    loose, tight = divergences(view, *(tmp_path / f for f in ("exact", "loose", "tight")))

    assert tight < 0.7 * loose


def test_calibrating_twice_gives_the_same_bytes(tmp_path):
    view = CheckpointView(with_outliers("llama", tmp_path / "source"))
    for name in "ab":
        convert(view, tmp_path / name, "q5_0", "gptq", on_gpu=True)

    assert (tmp_path / "a/model.gguf").read_bytes() == (tmp_path / "b/model.gguf").read_bytes()
