"""The example suite, on its two published models."""

import re
import shutil
import sys
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper

from tests.support.fixtures import ROOT
from tests.support.servers import environment, modelyard


@pytest.mark.slow
def test_the_example_passes_and_then_names_the_block_of_resnet_50_that_is_broken(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "nightly", tmp_path / "nightly")
    env = {"PATH": f"{Path(sys.executable).parent}:{environment(tmp_path)['PATH']}"}
    suite = folder / "nightly.toml"  # A short context shortens the prompts that the checks use.
    suite.write_text(suite.read_text().replace("context = 2048", "context = 256"))
    first = modelyard("regress", suite, "--accept", home=tmp_path, env=env)
    assert first.returncode == 0, first.stdout
    model = onnx.load(folder / "resnet" / "model.onnx")
    (weight,) = (
        w
        for w in model.graph.initializer
        if w.name.endswith("stages.2.layers.3.layer.1.convolution.weight")
    )
    weight.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(weight).swapaxes(2, 3).copy(), weight.name)
    )
    onnx.save(model, folder / "resnet" / "model.onnx")
    # The chat model keeps only its golden outputs, which is quick.
    suite.write_text(re.sub(r".*(max_kl|input_tokens|memory).*", "", suite.read_text()))

    second = modelyard("regress", suite, home=tmp_path, env=env)

    print(first.stdout, second.stdout)
    assert (second.returncode, "It first diverges at stage3.block4" in second.stdout) == (1, True)
    assert "0 of 3 outputs changed" in second.stdout
