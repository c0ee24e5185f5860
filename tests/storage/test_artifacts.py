import fcntl
import hashlib
import json
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from modelyard import ModelyardError
from modelyard.core import files
from modelyard.core.progress import ignore_progress
from modelyard.schemas.artifact import Contents, Provenance, Recipe
from modelyard.storage import artifacts, checksums
from modelyard.storage.stores import store_at

CONTENTS = Contents(
    task="chat", weights="w", quant="q8_0", bytes=7, bits_per_weight=8.5, tensor_types={}
)
PROVENANCE = Provenance(
    source="a/b", commit="c0", checkpoint="x", recipe=Recipe(quant="q8_0", packager=1)
)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    bucket = request.getfixturevalue("s3").new_bucket() if request.param == "bucket" else None
    store = store_at(tmp_path, bucket)
    store.create()
    return store


with_stores = partial(pytest.mark.parametrize, "store", indirect=True)


def publish(store, data=b"weights", progress=ignore_progress):
    source = store.work_folder("release") / "made"
    source.mkdir(parents=True, exist_ok=True)
    (source / "w").unlink(missing_ok=True)
    (source / "w").write_bytes(data)
    return store.publish(source, CONTENTS, PROVENANCE, progress)


def test_an_artifact_is_content_addressed_and_records_its_provenance(store):
    first, again, other = publish(store), publish(store), publish(store, b"other")

    assert first.digest == again.digest != other.digest
    stored = store.manifest(first.digest)
    assert (stored.source, stored.commit, stored.recipe.quant) == ("a/b", "c0", "q8_0")
    assert stored.files[0].sha256 == sha256(b"weights")


@with_stores(["folder"])
def test_a_partial_artifact_is_never_visible(store, monkeypatch):
    def full_disk(path):
        raise OSError("No space left on device")

    monkeypatch.setattr(artifacts, "fsync", full_disk)

    with pytest.raises(OSError, match="No space"):
        publish(store)
    assert store.digests() == []


@with_stores(["folder"])
def test_publishing_flushes_only_what_windows_can(store, monkeypatch):
    flushed = []

    def open_as_windows(path, flags):
        if path.is_dir():
            raise PermissionError(path)
        return os.open(path, flags)

    def record_mode(descriptor):
        flushed.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)

    windows = vars(os) | {"open": open_as_windows, "fsync": record_mode}
    monkeypatch.setattr(files, "os", SimpleNamespace(**windows))
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))

    assert store.is_intact(publish(store).digest)
    assert flushed == [os.O_RDWR] * 2


def overwrite(request, store, digest, data):
    if store.bucket:
        bucket, _, prefix = store.location(digest).removeprefix("s3://").partition("/")
        request.getfixturevalue("s3").client.put_object(Bucket=bucket, Key=f"{prefix}w", Body=data)
    else:
        (store.folder(digest) / "w").write_bytes(data)


def test_a_damaged_artifact_counts_as_missing_and_is_replaced(store, request):
    digest = publish(store).digest
    overwrite(request, store, digest, b"cut")

    assert store.manifest(digest) is None
    assert store.manifest(publish(store).digest)


def test_damage_that_keeps_the_size_is_never_fetched_and_is_repaired(store):
    digest = publish(store).digest
    (store.fetch(digest) / "w").write_bytes(b"\0eights")

    if not store.bucket:  # With a bucket, that was only this machine's copy.
        with pytest.raises(ModelyardError, match="w is missing or damaged"):
            store.fetch(digest)
        publish(store)
    assert (store.fetch(digest) / "w").read_bytes() == b"weights"


@with_stores(["folder"])
def test_a_manifest_cannot_be_edited_to_match_other_weights(store):
    digest = publish(store).digest
    (store.folder(digest) / "w").write_bytes(b"\0eights")
    manifest = store.folder(digest) / "manifest.json"
    manifest.write_text(manifest.read_text().replace(sha256(b"weights"), sha256(b"\0eights")))

    assert not store.is_usable(digest)


@with_stores(["folder"])
def test_unchanged_weights_are_not_read_again_to_verify_them(store, monkeypatch):
    monkeypatch.setattr("modelyard.storage.checksums._SETTLED_SECONDS", -1)
    digest = publish(store, bytes(2_000_000)).digest
    store.fetch(digest)

    monkeypatch.setattr("modelyard.storage.checksums.sha256_of", None)

    assert store.is_usable(digest)


def test_an_upload_ignores_repeated_and_out_of_order_parts(store):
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
    assert store.uploads.fetch(name).read_bytes() == b"abcdef"


@with_stores(["folder"])
def test_listing_uploads_skips_one_that_is_renamed_meanwhile(store, monkeypatch):
    store.uploads.append(name := sha256(b"abc"), 3, 0, b"abc")
    whole = store.uploads.fetch(name)
    monkeypatch.setattr(Path, "glob", lambda *_: [whole.with_suffix(".partial"), whole])

    assert store.uploads.idle(0) == {name: 3}


@with_stores(["folder"])
def test_a_stray_file_among_the_artifacts_is_not_one(store):
    digest = publish(store).digest
    store.folder(digest).with_name(".DS_Store").touch()

    assert store.digests() == [digest]


def on_s3_reply(store, listen):
    store._bucket._s3.meta.events.register("after-call.s3", listen)


@with_stores(["bucket"])
def test_a_part_of_an_upload_does_not_list_the_earlier_ones(store):
    data, listed = bytes(range(12)), []
    on_s3_reply(store, lambda parsed, **_: listed.append(len(parsed.get("Contents", ()))))

    for offset in range(11):
        store.uploads.append(sha256(data), 12, offset, data[offset : offset + 1])

    assert max(listed) == 1
    assert store.uploads.append(sha256(data), 12, 3, data[3:4]).received == 11
    assert store.uploads.append(sha256(data), 12, 11, b"").received == 11
    assert store.uploads.append(sha256(data), 12, 11, data[11:]).complete


@with_stores(["bucket"])
def test_an_upload_that_an_earlier_version_began_is_resumed(store):
    name = sha256(b"abcdef")
    store._bucket.write(f"uploads/{name}.partial/0", b"ab")

    store.uploads.append(name, 6, 2, b"cd")
    store.uploads.append(name, 6, 4, b"ef")

    assert store.uploads.fetch(name).read_bytes() == b"abcdef"


IAM_ACTIONS = {
    **dict.fromkeys(("HeadBucket", "ListObjectsV2"), "ListBucket"),
    **dict.fromkeys(
        ("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"), "PutObject"
    ),
    "HeadObject": "GetObject",
    "ListMultipartUploads": "ListBucketMultipartUploads",
}


@with_stores(["bucket"])
def test_the_shipped_iam_policy_has_exactly_the_actions_that_the_store_uses(store):
    policy = json.loads((Path(__file__).parents[2] / "deploy" / "s3-policy.json").read_text())
    store._bucket._call("create_multipart_upload", Key="yard/interrupted")
    calls = set()
    on_s3_reply(store, lambda model, **_: calls.add(model.name))

    store.create()
    store.fetch(digest := publish(store).digest)
    store.remove(digest)
    store.remove_broken(0)

    allowed = {action for each in policy["Statement"] for action in each["Action"]}
    assert {f"s3:{IAM_ACTIONS.get(call, call)}" for call in calls} == allowed


def test_the_region_may_come_from_aws_region(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    monkeypatch.setenv("AWS_REGION", "eu-north-1")

    assert store_at(tmp_path, "s3://models")._bucket._s3.meta.region_name == "eu-north-1"


def test_an_upload_with_the_wrong_checksum_is_discarded(store):
    with pytest.raises(ModelyardError, match="checksum"):
        store.uploads.append(sha256(b"right"), 5, 0, b"wrong")
    assert store.uploads.state(sha256(b"right")).received == 0


@with_stores(["folder"])
def test_a_cached_checksum_is_invalidated_when_the_file_changes(store, tmp_path, monkeypatch):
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


def test_weights_support_range_reads_and_removal_leaves_nothing(store):
    manifest = publish(store, data := os.urandom(3_000_000))
    with store.opener(manifest)() as weights:
        weights.seek(-10, os.SEEK_END)
        assert weights.read() == data[-10:]

    store.remove(manifest.digest)

    assert (store.digests(), store.manifest(manifest.digest)) == ([], None)


@with_stores(["bucket"])
def test_a_missing_bucket_is_created_and_wrong_credentials_are_reported(
    store, s3, monkeypatch, tmp_path
):
    assert store.bucket.split("/")[2] in [b["Name"] for b in s3.client.list_buckets()["Buckets"]]

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ModelyardError, match="Cannot use s3://") as raised:
        store_at(tmp_path, store.bucket).create()
    assert "credentials" in raised.value.hint


@with_stores(["bucket"])
def test_a_download_that_does_not_match_its_checksum_is_discarded(store, request):
    digest = publish(store).digest
    overwrite(request, store, digest, b"weighty")

    with pytest.raises(ModelyardError, match="checksum"):
        store.fetch(digest)
    assert (store.is_intact(digest), (store.folder(digest) / "w").exists()) == (False, False)
    assert not store.is_usable(digest)
    assert store.is_intact(publish(store).digest)
    assert store.is_usable(digest)


@with_stores(["bucket"])
@pytest.mark.slow
def test_an_s3_outage_mid_upload_publishes_nothing_and_a_retry_succeeds(store, s3):
    data, fractions, bucket = os.urandom(150_000_000), [], store.bucket.split("/")[2]

    def kill_midway(fraction, detail):
        if fraction > 0.75:
            s3.kill()

    try:
        with pytest.raises(ModelyardError, match="Cannot use s3://"):
            publish(store, data, kill_midway)
    finally:
        s3.start()
    assert store.digests() == []

    digest = publish(store, data, lambda fraction, detail: fractions.append(fraction)).digest

    assert (store.fetch(digest) / "w").read_bytes() == data
    assert (fractions == sorted(fractions), fractions[-1]) == (True, 1)
    key = f"yard/sha256/{digest.removeprefix('sha256:')}/w"
    assert s3.client.head_object(Bucket=bucket, Key=key)["ETag"].endswith('-9"')  # 9 parts.
    assert not s3.client.list_multipart_uploads(Bucket=bucket).get("Uploads")
