"""INT8 quantization of one MatMul, run on ONNX Runtime, and the choice of layers to leave out."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models

from modelyard.engines.onnx.session import open_session
from modelyard.jobs.export.calibration import calibrate_channels
from modelyard.jobs.export.sensitivity import choose_sensitive, measure_errors
from modelyard.packaging.int8 import ChannelStatistics, quantize_matrices


def quantized(weights, calibration, rotate=True):
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["texts", "tokens", len(weights)])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    channels = ChannelStatistics(np.abs(calibration).max((0, 1)), (calibration**2).mean((0, 1)))
    quantize_matrices(model, {"x": channels}, rotate=rotate)
    return model


def run(model, x, may_saturate=False):
    graph = model.SerializeToString()
    return open_session(Path("model.onnx"), 1, graph, may_saturate=may_saturate).run(
        None, {"x": x}
    )[0]


def error(model, weights, x, **options):
    return np.linalg.norm(run(model, x, **options) - x @ weights) / np.linalg.norm(x @ weights)


def normal(*shape, seed=0):
    return np.float32(np.random.RandomState(seed).standard_normal(shape))


@pytest.mark.parametrize("width", [33, 40, 96, 256])
def test_the_product_is_kept_at_any_width(width):
    weights, calibration = normal(width, 32), normal(1, 64, width, seed=1)

    assert error(quantized(weights, calibration), weights, normal(3, 5, width, seed=2)) < 0.015


def test_rotation_handles_outliers_that_calibration_did_not_see():
    weights, calibration, x = normal(256, 32), normal(1, 64, 256, seed=1), normal(1, 256, 256)
    x[0] += 100 * np.eye(256, dtype=np.float32)

    plain, rotated = (quantized(weights, calibration, rotate) for rotate in (False, True))

    assert error(rotated, weights, x) < error(plain, weights, x, may_saturate=True) / 2


def test_channels_that_are_zero_in_calibration_or_in_the_weights_do_no_harm():
    weights, calibration = normal(64, 32), normal(1, 64, 64, seed=1)
    weights[0], weights[:, 0], calibration[..., :2] = 0, 0, 0
    model, x = quantized(weights, calibration), normal(1, 8, 64, seed=2)

    assert error(model, weights, x) < 0.015
    assert not run(model, x * 0).any()


def test_no_sum_of_two_products_can_overflow_16_bits():
    model = quantized(normal(256, 512), normal(1, 64, 256, seed=1))
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    pairs = stored["y.weights"].astype(int).reshape(-1, 2, 512)
    largest_code = int(stored["int8.zero"]) + round(1 / float(stored["int8.step"]))
    spikes = np.eye(256, dtype=np.float32)[None]  # Each rotates into a block of extreme codes.

    assert largest_code * np.abs(pairs.sum(1)).max() < 2**15
    np.testing.assert_array_equal(run(model, spikes), run(model, spikes, may_saturate=True))


def test_a_token_does_not_depend_on_its_batch():
    model, x = quantized(normal(128, 32), normal(1, 64, 128, seed=1)), normal(4, 7, 128, seed=2)
    x[1:] *= 1000

    np.testing.assert_array_equal(run(model, x[:1, :3]), run(model, x)[:1, :3])


def test_without_rotation_the_graph_has_the_bytes_that_earlier_releases_stored():
    model = quantized(normal(64, 32), normal(1, 64, 64, seed=1), rotate=False)

    assert hashlib.sha256(model.graph.SerializeToString()).hexdigest()[:16] == "f886636c0c124d58"


@pytest.mark.parametrize(
    ("errors", "kept"),
    [
        pytest.param([1, 1, 2, 12], [], id="none stands out"),
        pytest.param([0, 0, 0, 0], [], id="no error"),
        pytest.param([1, 5, 4, 1], ["b", "c", "a"], id="most error per weight first"),
        pytest.param([0, 17, 0, 240], ["b"], id="a layer past the budget is passed over"),
    ],
)
def test_the_layers_with_the_most_error_per_weight_stay_in_f32(errors, kept):
    weights = {"a": 1, "b": 1, "c": 2, "d": 12}

    assert choose_sensitive(dict(zip(weights, errors, strict=True)), weights) == kept


def test_the_measured_error_points_to_the_layer_that_decides_the_output(tmp_path):
    tensors = {"table": normal(2, 64), "loud": normal(64, 64) * 10, "quiet": normal(64, 64, seed=1)}
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "input_ids"], ["a"]),
            helper.make_node("Neg", ["a"], ["b"]),
            helper.make_node("MatMul", ["a", "quiet"], ["c"]),
            helper.make_node("MatMul", ["b", "loud"], ["d"]),
            helper.make_node("Add", ["c", "d"], ["output"]),
        ],
        "two layers",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in tensors.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "unknown": 1}, "unknown"))
    statistics = calibrate_channels(model, ["a", "b"], tokenizer, 16, tmp_path)

    errors = measure_errors(model, statistics, tokenizer, 16, tmp_path)

    assert 30 < errors["b"] / errors["a"] < 300  # Ten times the weights give a hundred times.
