"""Which releases and keys may export, and how the files reach their folder."""

import hashlib
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaml
from filelock import FileLock

from modelyard import ModelyardError
from modelyard.client.exports import STAGING
from modelyard.packaging.exports.base import FileCopy
from modelyard.pipeline.export import Download
from modelyard.schemas.checkpoint import File
from modelyard.storage.stores import store_at
from tests.storage.test_artifacts import publish
from tests.support import graphs
from tests.support.mock_server import mock_server, plain_chat
from tests.support.servers import UNCHECKED

NAMES = ["Modelfile", "README.md", "model.gguf"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    (file := tmp_path_factory.mktemp("eval") / "cases.jsonl").write_text(
        '{"prompt": "A secret question", "expected": "nothing that it will say"}\n'
        '{"prompt": "Any reply will do", "grader": "regex", "expected": ".*"}'
    )
    return str(file)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    folder = Path(shutil.copytree(tiny(), tmp_path_factory.mktemp("private") / "bot"))
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Bot")
    return folder


@pytest.fixture(scope="module")
def release(yard, source, cases):
    generation = {"truncate": True, "max_input_tokens": 100, "max_tokens": 4}
    checks = UNCHECKED | {"eval": {"file": cases, "min_score": 0.5}}
    return yard.client.release(source, name="exported", generation=generation, checks=checks)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def error_of(call, *arguments, **options):
    with pytest.raises(ModelyardError) as raised:
        call(*arguments, **options)
    return raised.value


def interrupt(yard, release, folder):
    """Stop an export during its download, and return the partial file."""

    def stop(fraction, detail):
        if fraction:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        yard.client.export(release.id, folder, on_progress=stop)
    (partial,) = (path for path in (folder / STAGING).iterdir() if path.stat().st_size)
    return partial


def test_the_command_writes_the_files_that_its_json_lists(yard, release, tmp_path):
    done = yard.run("export", "exported", tmp_path / "new" / "out", "--json")

    files = {path.name: path.read_bytes() for path in (tmp_path / "new" / "out").iterdir()}
    assert (done.returncode, done.json["release"], sorted(files)) == (0, release.id, NAMES)
    assert {file["name"]: file["sha256"] for file in done.json["files"]} == {
        name: hashlib.sha256(data).hexdigest() for name, data in files.items()
    }


def test_the_card_has_the_evidence_and_says_what_was_not_verified_or_exported(
    yard, release, source, tmp_path
):
    exported = yard.client.export(release.id, tmp_path)

    _, front_matter, card = (tmp_path / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front_matter)["license"] == "apache-2.0"
    assert "| passed |" in next(line for line in card.splitlines() if "| eval |" in line)
    assert "not verified against a source checkpoint" in card
    assert exported.files[0].sha256 in card
    assert source.parent.name not in card
    assert "secret" not in card
    assert [w.split()[0] for w in exported.warnings if "is not exported" in w] == [
        "generation.truncate",
        "generation.max_input_tokens",
    ]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_interrupted_export_has_no_file_under_its_name_and_resumes(
    yard, release, tmp_path, is_damaged
):
    partial = interrupt(yard, release, tmp_path)
    assert names_in(tmp_path) == [STAGING]
    partial.write_bytes(bytes(1000) if is_damaged else partial.read_bytes()[:1000])
    shares = []

    exported = yard.client.export(release.id, tmp_path, on_progress=lambda f, _: shares.append(f))

    assert shares[1] == 1000 / sum(file.bytes for file in exported.files)
    assert names_in(tmp_path) == NAMES
    weights = (tmp_path / "model.gguf").read_bytes()
    assert hashlib.sha256(weights).hexdigest() == exported.files[0].sha256


def test_another_file_is_overwritten_only_by_force(yard, release, tmp_path):
    (tmp_path / "README.md").write_text("Mine.")

    assert error_of(yard.client.export, release.id, tmp_path).code == "conflict"
    assert (names_in(tmp_path), (tmp_path / "README.md").read_text()) == (["README.md"], "Mine.")

    yard.client.export(release.id, tmp_path, force=True)
    written = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    yard.client.export(release.id, tmp_path)

    assert (tmp_path / "README.md").read_text().startswith("---")
    assert {path: path.stat().st_ino for path in tmp_path.iterdir()} == written


def test_a_folder_that_is_a_file_or_is_in_use_is_refused(yard, release, tmp_path):
    (tmp_path / "file").touch()

    with FileLock(tmp_path / STAGING / "lock"):
        assert error_of(yard.client.export, release.id, tmp_path).code == "conflict"
    assert error_of(yard.client.export, release.id, tmp_path / "file").code == "invalid_file"


def test_damaged_weights_are_never_written(yard, release, tmp_path):
    yard.client.export(release.id, tmp_path / "first")  # The server has cached the checksum.
    folder = yard.home / "artifacts" / "sha256" / release.artifact.digest.removeprefix("sha256:")
    weights = (folder / "model.gguf").read_bytes()
    (folder / "model.gguf").rename(tmp_path / "kept")  # The engine has it mapped.
    try:
        (folder / "model.gguf").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
        error = error_of(yard.client.export, release.id, tmp_path / "second")
    finally:
        (tmp_path / "kept").replace(folder / "model.gguf")

    assert (error.exit_status, names_in(tmp_path / "second")) == (3, [STAGING])


def test_a_download_honours_ranges(yard, release):
    def get(range, name="model.gguf"):
        return yard.http.get(f"/api/releases/exported/export/{name}", headers={"Range": range})

    whole = get("").content

    assert get("bytes=4-99").content == whole[4:100]
    assert get(f"bytes={len(whole) - 9}-").content == whole[-9:]
    assert get(f"bytes={len(whole)}-").status_code == 416
    assert get("", "manifest.json").status_code == 404


@pytest.mark.parametrize(
    ("role", "models", "status"),
    [
        ("submitter", None, 200),
        ("inference", None, 403),
        ("inference", ["other"], 403),
        ("worker", None, 403),
    ],
)
def test_only_a_key_that_manages_releases_may_export(yard, release, name, role, models, status):
    headers = {"Authorization": f"Bearer {yard.client.create_key(name, role, models=models).key}"}

    for path in ("export", "export/model.gguf"):
        response = yard.http.get(f"/api/releases/exported/{path}", headers=headers)
        assert response.status_code == status


def test_a_release_that_failed_or_is_unfinished_is_refused(yard, cases, tiny, name, tmp_path):
    checks = UNCHECKED | {"eval": {"file": cases, "min_score": 1}}
    failed = yard.client.release(tiny(), name=name, checks=checks)
    unfinished = yard.client.release(tiny(), name=name, quant="f16", wait=False)
    yard.client.cancel(unfinished.id)

    errors = [error_of(yard.client.export, r.id, tmp_path) for r in (failed, unfinished)]

    assert [(e.code, e.exit_status) for e in errors] == [("check_failed", 1), ("conflict", 2)]
    assert yard.http.get(f"/api/releases/{failed.id}/export/model.gguf").status_code == 422
    assert names_in(tmp_path) == []


def test_a_release_that_was_only_checked_is_exported(yard, tiny, name, tmp_path):
    checked = yard.client.release(tiny(), name=name, check_only=True, checks=UNCHECKED)

    yard.client.export(checked.id, tmp_path)

    assert (checked.status, names_in(tmp_path)) == ("inactive", NAMES)


def test_a_flow_and_an_external_endpoint_have_nothing_to_export(yard, name, tmp_path):
    (tmp_path / "flow.py").write_text("def predict(requests):\n    return requests\n")
    flow = yard.client.release(tmp_path / "flow.py", name=f"{name}-flow", wait=False)
    yard.client.cancel(flow.id, force=True)
    with mock_server(plain_chat) as (url, _):
        external = yard.client.release(url, name=name, outside={"model": "m"}, checks=UNCHECKED)

    for each in (flow, external):
        assert error_of(yard.client.export, each.id, tmp_path).code == "unsupported"


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_file_is_streamed_from_the_store_in_bounded_memory(request, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("modelyard.packaging.exports.base._READ_BYTES", 1 << 20)
    bucket = request.getfixturevalue("s3").new_bucket() if kind == "bucket" else None
    (store := store_at(tmp_path, bucket)).create()
    data = bytes(range(251)) * 100_000
    manifest = publish(store, data)
    copy = FileCopy(manifest.files[0], b"new header", skipped=3)
    expected = hashlib.sha256(b"new header" + data[3:]).hexdigest()

    tracemalloc.start()
    listed = Download(store, manifest.digest, copy).checksum()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert listed.sha256 == expected
    assert peak < len(data) / 2
    assert b"".join(Download(store, manifest.digest, copy).blocks(4, 12)) == b"header\3\4"
    other = copy._replace(file=File(name="w", bytes=len(data), sha256="0" * 64))
    assert error_of(Download(store, manifest.digest, other).checksum).code == "unavailable"


def test_a_users_own_graph_is_exported_with_its_external_data(yard, name, tmp_path, run_example):
    graphs.write(tmp_path)
    yard.client.release(tmp_path / "model.onnx", name=name, checks=UNCHECKED)

    yard.client.export(name, tmp_path / "out")

    session = run_example(tmp_path / "out")["session"]
    (output,) = session.run(None, dict(np.load(tmp_path / "inputs.npz")))
    np.testing.assert_allclose(output, np.load(tmp_path / "reference.npz")["y"], atol=1e-5)
