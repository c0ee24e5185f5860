"""A user's own ONNX model, over the Open Inference Protocol."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from modelyard import Client, ModelyardError
from modelyard.core.telemetry import NO_TELEMETRY

X = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2], [3, 4.5]]}
N = {"name": "n", "datatype": "INT8", "shape": [1], "data": [-3]}


@pytest.fixture(scope="module")
def release(yard, tmp_path_factory):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        graph (float[B, 2] x, int8[1] n) => (float[B, 1] y, int8[1] m) {
            y = MatMul(x, w)
            m = Abs(n)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([[1], [10]]), "w"))
    file = tmp_path_factory.mktemp("onnx") / "own model.onnx"
    onnx.save(
        model, file, save_as_external_data=True, location=f"{file.name}.data", size_threshold=0
    )
    uploader = Client(yard.url, yard.client.create_key("brings-onnx", "submitter").key)
    return uploader.release(
        file, samples=[{"inputs": [X, N]}], checks={"profile": {"seconds": 0.1}}
    )


def test_it_is_timed_on_its_samples_and_served(release, yard):
    reply = yard.post(
        "/v2/models/own-model/versions/1/infer", id="7", inputs=[X, N], outputs=[{"name": "y"}]
    )

    assert (release.task, release.live, release.checks["stress"].verdict) == (
        "tensor",
        True,
        "measured",
    )
    assert reply == {
        "id": "7",
        "model_name": "own-model",
        "model_version": "1",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 1], "data": [21, 48]}],
    }
    assert yard.http.get("/v2/models/own-model").json()["inputs"][0]["shape"] == [-1, 2]
    ready = ("health/ready", "models/own-model/ready", "models/nobody/ready")
    assert [yard.http.get(f"/v2/{path}").status_code for path in ready] == [200, 200, 404]


def test_responses_match_the_protocols_schema(release, yard, conforms_to_open_inference):
    for reply, name in [
        (yard.http.get("/v2").json(), "metadata_server_response"),
        (yard.http.get("/v2/models/own-model").json(), "metadata_model_response"),
        (yard.http.get("/v2/models/nobody").json(), "metadata_model_error_response"),
        (yard.post("/v2/models/own-model/infer", inputs=[X, N]), "inference_response"),
    ]:
        conforms_to_open_inference(reply, name)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], "inputs are: n (INT8), x (FP32)"),
        ([X | {"datatype": "FP64"}, N], "inputs are"),
        ([X | {"shape": [10**9, 10**9]}, N], "'x' is not valid"),
        ([X | {"shape": [1, 4]}, N], "invalid dimensions"),
        ([X | {"data": [1, 2, 3, "4"]}, N], "not all FP32"),
        ([X | {"data": [[1, 2, 3], [4]]}, N], "'x' is not valid"),
        ([X, N | {"data": [1.5]}], "not all INT8"),
        ([X, N | {"data": [300]}], "out of bounds"),
    ],
)
def test_a_bad_tensor_is_a_400_that_names_it(inputs, message, release, yard):
    response = yard.http.post("/v2/models/own-model/infer", json={"inputs": inputs})

    assert (response.status_code, message in response.json()["error"]) == (400, True), response.text


def test_a_file_that_is_not_a_model_fails_with_the_cause(yard, name, tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")

    release = yard.client.release(tmp_path, name=name)

    assert (release.status, release.error.code) == ("failed", "invalid_checkpoint")
    assert "ONNX Runtime cannot load model.onnx" in release.error.message


def test_onnx_runtime_writes_no_telemetry_files(tmp_path):
    program = "from modelyard.engines.onnx.session import *; open_session(Path('no.onnx'), 1)"
    env = {k: v for k, v in os.environ.items() if k not in (*NO_TELEMETRY, "CI", "XDG_CACHE_HOME")}

    done = subprocess.run(
        [sys.executable, "-c", program], env=env | {"HOME": str(tmp_path)}, capture_output=True
    )

    assert (b"cannot load no.onnx" in done.stderr, list(tmp_path.iterdir())) == (True, [])


def test_the_python_client_runs_tensors(release, yard):
    outputs = yard.client.inference.infer("own-model", [X, N])

    assert (outputs["y"]["data"], outputs["m"]["data"]) == ([21, 48], [3])


def test_the_python_client_raises_the_protocols_errors(yard):
    with pytest.raises(ModelyardError) as raised:
        yard.client.inference.infer("nobody", [X])

    assert raised.value.code == "model_not_found"


def test_a_retry_does_not_meet_a_new_latency_limit_with_the_submitters_samples(release, yard, name):
    submitter = Client(yard.url, yard.client.create_key(name, "submitter").key)
    keys = {"samples": [{"inputs": [X, N]}], "checks": {"stress": {"max_latency": 1e-9}}}
    failed = submitter.release(release.spec["source"], name=name, **keys)
    yard.client.set_policy(name, checks={"stress": {"max_latency": 10}})

    with pytest.raises(ModelyardError) as refusal:
        submitter.retry(failed.id)

    assert refusal.value.code == "forbidden"
