"""Our own parsers under atheris, with a cap on memory and on the time for one input."""

import io
import json
import subprocess
import sys

import pytest

from modelyard import ModelyardError
from modelyard.packaging import safetensors
from modelyard.packaging.gguf import header as gguf_header
from modelyard.packaging.gguf import prebuilt
from tests.fuzzing.targets import TARGETS

BRIEF, LONG = "-runs=3000", "-max_total_time=180"
CAPS = "-rss_limit_mb=1024", "-timeout=10", "-max_len=4096"


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_is_accepted(name):
    target = TARGETS[name]

    assert [seed for seed in target.seeds if not target.run(seed)] == []


@pytest.mark.parametrize("effort", [BRIEF, pytest.param(LONG, marks=pytest.mark.soak)])
@pytest.mark.parametrize("name", TARGETS)
def test_no_input_crashes_hangs_or_exhausts_memory(name, effort, tmp_path):
    pytest.importorskip("atheris")
    (corpus := tmp_path / "corpus").mkdir()
    for number, seed in enumerate(TARGETS[name].seeds):
        (corpus / str(number)).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in TARGETS[name].words)
    (words := tmp_path / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    options = "-seed=1", f"-dict={words}", f"-artifact_prefix={tmp_path}/", effort, *CAPS

    # A shell starts it, or else it would inherit this process's peak memory as its own.
    shell = "sh", "-c", '"$@"; exit', "sh"

    done = subprocess.run(
        [*shell, sys.executable, "-m", "tests.fuzzing.targets", name, *options, corpus],
        capture_output=True,
        text=True,
        errors="replace",
    )

    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1500:]
    print(done.stderr.strip().splitlines()[-1])


def test_a_tensor_whose_shape_would_read_its_neighbours_bytes_is_refused():
    header = json.dumps({"a": {"dtype": "F32", "shape": [4], "data_offsets": [0, 8]}}).encode()
    file = io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(64))

    with pytest.raises(ModelyardError, match="the size of 'a' does not match its shape"):
        safetensors.read_header(file, "model.safetensors")


def test_a_gguf_field_of_the_wrong_type_is_named():
    found = gguf_header.read_header(io.BytesIO(TARGETS["gguf"].seeds[0]), "model.gguf")
    found.fields["a.embedding_length"] = "wide"

    with pytest.raises(ModelyardError, match=r"no valid a\.embedding_length"):
        prebuilt.shape_of([found], "model.gguf")
