"""Artifacts in a bucket, with the same layout as the local store.

The manifest is written last and removed first, so a partial artifact is never visible. The local
folder caches the files that this machine has fetched.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import sha256_of, sha256_of_stream
from modelyard.core.progress import Meter, Progress, ignore_progress
from modelyard.schemas.artifact import MANIFEST, Manifest
from modelyard.schemas.checkpoint import File
from modelyard.schemas.layout import is_weights
from modelyard.storage.artifacts import ArtifactStore, damaged_error, parse_manifest
from modelyard.storage.s3.bucket import Bucket
from modelyard.storage.s3.files import S3Files
from modelyard.storage.s3.uploads import S3Uploads

_DAMAGED = ".damaged"  # An object beside the manifest, which makes the next release rebuild.


class S3Store(ArtifactStore):
    def __init__(self, root: Path, url: str) -> None:
        super().__init__(root)
        self._bucket = Bucket(url)
        self.bucket = self._bucket.url
        self.uploads = S3Uploads(root / "uploads", self._bucket)
        self.files = S3Files(root / "files", self._bucket)
        self._fetched: dict[str, Manifest] = {}

    def create(self) -> None:
        self._bucket.create()

    def location(self, digest: str) -> str:
        return self._bucket.url + _key(digest)

    def fetch(
        self, digest: str, progress: Progress = ignore_progress, *, weights: bool = True
    ) -> Path:
        def wanted(manifest: Manifest) -> list[File]:
            return [file for file in manifest.files if weights or not is_weights(file.name)]

        # A verified copy needs no bucket, so a replica can restart while that is unreachable.
        if (known := self._fetched.get(digest)) and all(
            self._matches(digest, file) for file in wanted(known)
        ):
            return self.folder(digest)
        if not (manifest := self.manifest(digest)):
            raise damaged_error(self.location(digest))
        if not (folder := self.folder(digest)).exists():
            # Evict cached artifacts that another server has removed from the bucket.
            for removed in set(super().digests()) - set(self.digests()):
                super().remove(removed)
            folder.mkdir(parents=True, exist_ok=True)
        files = wanted(manifest)
        meter = Meter(progress, sum(file.bytes for file in files), "downloading")
        for file in files:
            with FileLock(folder / f".{file.name}.lock"):
                if not self._matches(digest, file):
                    self._download(digest, file, meter)
        self._fetched[digest] = manifest
        return folder

    def open(self, digest: str, file: File) -> BinaryIO:
        return self._bucket.open(_key(digest, file.name), file.bytes)

    def manifest(self, digest: str) -> Manifest | None:
        if not (
            manifest := parse_manifest(self._bucket.read(_key(digest, MANIFEST)) or b"", digest)
        ):
            return None
        sizes = {name: info.bytes for name, info in self._bucket.list_objects(_key(digest)).items()}
        return manifest if all(sizes.get(f.name) == f.bytes for f in manifest.files) else None

    def is_usable(self, digest: str) -> bool:
        """An object's checksum is verified only when it is downloaded, which marks a mismatch."""
        return bool(self.manifest(digest)) and self._bucket.read(_key(digest, _DAMAGED)) is None

    def digests(self) -> list[str]:
        return sorted(
            {f"sha256:{key.partition('/')[0]}" for key in self._bucket.list_objects("sha256/")}
        )

    def put(self, source: Path, manifest: Manifest, progress: Progress) -> None:
        digest = manifest.digest
        meter = Meter(progress, sum(file.bytes for file in manifest.files), "uploading")
        self._bucket.remove(_key(digest, MANIFEST))  # There may be a damaged copy.
        for file in manifest.files:
            self._bucket.upload(_key(digest, file.name), source / file.name, meter.advance)
        self._bucket.write(_key(digest, MANIFEST), manifest.model_dump_json(indent=2).encode())
        self._bucket.remove(_key(digest, _DAMAGED))
        self._bucket.abort_uploads(_key(digest))  # An earlier attempt may have left parts.

    def is_intact(self, digest: str) -> bool:
        def matches_checksum(file: File) -> bool:
            with self.open(digest, file) as stream:
                return sha256_of_stream(stream) == file.sha256

        return bool(
            (manifest := self.manifest(digest)) and all(map(matches_checksum, manifest.files))
        )

    def size(self, digest: str) -> int:
        return sum(info.bytes for info in self._bucket.list_objects(_key(digest)).values())

    def remove(self, digest: str) -> None:
        self._bucket.remove(_key(digest, MANIFEST))
        self._bucket.remove_prefix(_key(digest))
        shutil.rmtree(self.folder(digest), ignore_errors=True)

    def remove_broken(self, idle_seconds: float) -> None:
        self._bucket.abort_uploads("", idle_seconds)

    def work_location(self, file: Path) -> str:
        return self._bucket.url + _work_key(file)

    def write_work(self, file: Path, text: str) -> None:
        self._bucket.write(_work_key(file), text.encode())

    def read_work(self, file: Path) -> bytes | None:
        return self._bucket.read(_work_key(file))

    def forget_work(self, file: Path) -> None:
        self._bucket.remove(_work_key(file))

    def work_names(self) -> list[str]:
        in_bucket = (key.partition("/")[0] for key in self._bucket.list_objects("work/"))
        return list({*super().work_names(), *in_bucket})

    def remove_work(self, name: str) -> None:
        super().remove_work(name)
        self._bucket.remove_prefix(f"work/{name}/")

    def _download(self, digest: str, file: File, meter: Meter) -> None:
        staging = self.folder(digest) / f".{file.name}"
        self._bucket.download(_key(digest, file.name), staging, meter.advance)
        if sha256_of(staging) != file.sha256:
            staging.unlink()
            with suppress(ModelyardError):  # A pod may have only read access.
                self._bucket.write(_key(digest, _DAMAGED), file.name.encode())
            raise ModelyardError(
                Code.UNAVAILABLE,
                f"{self.location(digest)}{file.name} does not match its checksum.",
                "Deactivate and redeploy its releases, which rebuilds it.",
            )
        staging.replace(staging.with_name(file.name))


def _key(digest: str, name: str = "") -> str:
    return f"sha256/{digest.removeprefix('sha256:')}/{name}"


def _work_key(file: Path) -> str:
    return f"work/{file.parent.name}/{file.name}"
