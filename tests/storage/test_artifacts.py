import hashlib
import os

import pytest

from modelyard import ModelyardError
from modelyard.domain.artifact import Contents, Provenance, Recipe
from modelyard.domain.progress import unreported
from modelyard.storage import artifacts, checksums
from modelyard.storage.artifacts import ArtifactStore

CONTENTS = Contents(
    task="chat", weights="w", quant="q8_0", bytes=7, bits_per_weight=8.5, tensor_types={}
)
ORIGIN = Provenance(
    source="a/b", commit="c0", checkpoint="x", recipe=Recipe(quant="q8_0", packager=1)
)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def store(tmp_path):
    return ArtifactStore(tmp_path)


def publish(store, data=b"weights"):
    made = store.work_folder("release") / "made"
    made.mkdir(parents=True, exist_ok=True)
    (made / "w").unlink(missing_ok=True)
    (made / "w").write_bytes(data)
    return store.publish(made, CONTENTS, ORIGIN, unreported)


def test_an_artifact_is_named_by_its_content_and_says_where_it_came_from(store):
    first, again, other = publish(store), publish(store), publish(store, b"other")

    assert first.digest == again.digest != other.digest
    stored = store.manifest(first.digest)
    assert (stored.source, stored.commit, stored.recipe.quant) == ("a/b", "c0", "q8_0")
    assert stored.files[0].sha256 == sha256(b"weights")


def test_half_an_artifact_is_never_seen(store, monkeypatch):
    def full_disk(path):
        raise OSError("No space left on device")

    monkeypatch.setattr(artifacts, "_sync", full_disk)

    with pytest.raises(OSError, match="No space"):
        publish(store)
    assert store.digests() == []


def test_a_damaged_artifact_counts_as_missing_and_is_replaced(store):
    digest = publish(store).digest
    (store.folder(digest) / "w").write_bytes(b"cut")

    assert store.manifest(digest) is None
    assert store.manifest(publish(store).digest)


def test_an_upload_takes_each_part_once(store):
    name = sha256(b"abcdef")

    states = [
        store.uploads.append(name, 6, *part)
        for part in ((0, b"abc"), (0, b"abc"), (5, b"f"), (3, b"def"))
    ]

    assert [(s.received, s.complete) for s in states] == [
        (3, False),
        (3, False),
        (3, False),
        (6, True),
    ]
    assert store.uploads.path(name).read_bytes() == b"abcdef"


def test_an_upload_that_is_not_what_it_claims_is_dropped(store):
    with pytest.raises(ModelyardError, match="checksum"):
        store.uploads.append(sha256(b"right"), 5, 0, b"wrong")
    assert store.uploads.state(sha256(b"right")).received == 0


def test_a_remembered_checksum_lasts_only_while_the_file_is_untouched(store, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_SETTLED_SECONDS", -1)
    file = tmp_path / "weights"
    file.write_bytes(b"a" * 2_000_000)
    first, times = store.checksums.of(file), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "sha256_of", None)
        assert store.checksums.of(file) == first

    while file.stat().st_ctime_ns == times.st_ctime_ns:
        file.write_bytes(b"b" * 2_000_000)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))

    assert store.checksums.of(file) == sha256(b"b" * 2_000_000)
