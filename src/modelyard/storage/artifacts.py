"""The artifact store: content-addressed folders, published atomically."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import fsync, link_or_copy, sha256_of, write_atomically
from modelyard.core.progress import Meter, Progress, ignore_progress, subrange
from modelyard.schemas.artifact import MANIFEST, Contents, Manifest, Provenance, artifact_digest
from modelyard.schemas.checkpoint import File
from modelyard.schemas.launch import Opener
from modelyard.schemas.layout import is_weights
from modelyard.storage.checksums import Checksums
from modelyard.storage.files import Files
from modelyard.storage.uploads import Uploads

_REBUILD_HINT = "Deactivate the release and redeploy it, which rebuilds the artifact."


class ArtifactStore:
    """A store on the local disk. In the subclass `S3Store`, any method may block on the network."""

    bucket: str | None = None

    def __init__(self, root: Path) -> None:
        self.root = root
        self.uploads = Uploads(root / "uploads")
        self.files = Files(root / "files")
        self.checksums = Checksums(root / "checksums")
        self._published = root / "sha256"
        self._work = root / "work"

    def create(self) -> None:
        """Create the store if it is missing. Local folders are created on their first write."""

    def folder(self, digest: str) -> Path:
        """Return the local folder in which `fetch` puts an artifact."""
        return self._published / digest.removeprefix("sha256:")

    def location(self, digest: str) -> str:
        return str(self.folder(digest))

    def fetch(
        self, digest: str, progress: Progress = ignore_progress, *, weights: bool = True
    ) -> Path:
        """Return a local folder with an artifact's files, or raise if one fails its checksum.

        With `weights=False`, the weights may be missing or unverified.
        """
        if not (manifest := self._read_manifest(digest)):
            raise damaged_error(f"The manifest of {self.location(digest)}")
        for file in manifest.files:
            if (weights or not is_weights(file.name)) and not self._matches(digest, file):
                raise damaged_error(str(self.folder(digest) / file.name))
        return self.folder(digest)

    def open(self, digest: str, file: File) -> BinaryIO:
        """Open one of an artifact's files for reading, without fetching or verifying it."""
        return (self.folder(digest) / file.name).open("rb")

    def opener(self, manifest: Manifest) -> Opener:
        """Return a function that opens the weights for reading, without fetching them whole."""
        (file,) = (file for file in manifest.files if file.name == manifest.weights)
        return lambda: self.open(manifest.digest, file)

    def manifest(self, digest: str) -> Manifest | None:
        """Return an artifact's manifest, or None if any file is missing or has the wrong size."""
        manifest, folder = self._read_manifest(digest), self.folder(digest)
        with suppress(OSError):
            if manifest and all(
                (folder / f.name).stat().st_size == f.bytes for f in manifest.files
            ):
                return manifest
        return None

    def is_usable(self, digest: str) -> bool:
        """Return whether `fetch` should succeed. Only files that have changed are read again."""
        manifest = self.manifest(digest)
        return bool(manifest and all(self._matches(digest, file) for file in manifest.files))

    def _read_manifest(self, digest: str) -> Manifest | None:
        with suppress(OSError):
            return parse_manifest((self.folder(digest) / MANIFEST).read_bytes(), digest)
        return None

    def _matches(self, digest: str, file: File) -> bool:
        with suppress(OSError):
            return self.checksums.of(self.folder(digest) / file.name) == file.sha256
        return False

    def digests(self) -> list[str]:
        return sorted(f"sha256:{path.name}" for path in self._published.glob("*") if path.is_dir())

    def publish(
        self, source: Path, contents: Contents, provenance: Provenance, progress: Progress
    ) -> Manifest:
        """Hash and store the files in `source`. They stay there too, so this is idempotent."""
        paths = sorted(source.iterdir())
        total = sum(path.stat().st_size for path in paths)
        meter = Meter(subrange(progress, 0, 0.5), total, "checksums")
        files = [
            File(name=path.name, bytes=path.stat().st_size, sha256=sha256_of(path, meter.advance))
            for path in paths
        ]
        manifest = Manifest(
            **dict(contents), **dict(provenance), digest=artifact_digest(files), files=files
        )
        if not self.is_usable(manifest.digest):
            self.put(source, manifest, subrange(progress, 0.5, 1))
        return manifest

    def put(self, source: Path, manifest: Manifest, progress: Progress) -> None:
        """Copy the manifest's files from `source` into the store."""
        self._work.mkdir(parents=True, exist_ok=True)
        # Stage inside the job's work folder, so that a crash's leftovers are removed with it.
        is_in_work = source.is_relative_to(self._work)
        staging = Path(tempfile.mkdtemp(dir=source.parent if is_in_work else self._work))
        copy = link_or_copy if is_in_work else shutil.copyfile
        try:
            for file in manifest.files:
                copy(source / file.name, staging / file.name)
            self.adopt(staging, manifest)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def adopt(self, staging: Path, manifest: Manifest) -> None:
        """Move a folder that holds the manifest's files into the store, atomically and durably."""
        (staging / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        for path in staging.iterdir():
            fsync(path)
        self._published.mkdir(parents=True, exist_ok=True)
        self.remove(manifest.digest)  # There may be a damaged copy.
        staging.rename(self.folder(manifest.digest))
        fsync(self._published)

    def is_intact(self, digest: str) -> bool:
        """Return True if every file matches its checksum. This reads the whole artifact."""
        manifest, folder = self.manifest(digest), self.folder(digest)
        return bool(
            manifest and all(sha256_of(folder / f.name) == f.sha256 for f in manifest.files)
        )

    def size(self, digest: str) -> int:
        return sum(path.stat().st_size for path in self.folder(digest).glob("*"))

    def remove(self, digest: str) -> None:
        # The manifest goes first, so that a partly removed artifact counts as missing.
        (self.folder(digest) / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.folder(digest), ignore_errors=True)

    def remove_broken(self, idle_seconds: float) -> None:
        """Remove the remains of interrupted transfers. A local store has none."""

    def work_folder(self, name: str) -> Path:
        """Return the scratch folder in which one release's jobs exchange files."""
        return self._work / name

    def work_location(self, file: Path) -> str:
        return str(file)

    def write_work(self, file: Path, text: str) -> None:
        """Write a small file to a work folder, so that a job can read it wherever it runs."""
        write_atomically(file, text)

    def read_work(self, file: Path) -> bytes | None:
        return file.read_bytes() if file.exists() else None

    def forget_work(self, file: Path) -> None:
        file.unlink(missing_ok=True)

    def work_names(self) -> list[str]:
        return [folder.name for folder in self._work.glob("*")]

    def remove_work(self, name: str) -> None:
        shutil.rmtree(self.work_folder(name), ignore_errors=True)


def parse_manifest(text: bytes, digest: str) -> Manifest | None:
    """Return the manifest, unless it is malformed or lists other files than the digest names."""
    with suppress(ValueError):
        if artifact_digest((manifest := Manifest.model_validate_json(text)).files) == digest:
            return manifest
    return None


def damaged_error(what: str) -> ModelyardError:
    return ModelyardError(Code.UNAVAILABLE, f"{what} is missing or damaged.", _REBUILD_HINT)


def read_part(folder: Path, name: str) -> str:
    """Return the text of one of an artifact's small files."""
    try:
        return (folder / name).read_text(encoding="utf-8")
    except OSError as error:
        raise ModelyardError(
            Code.UNAVAILABLE,
            f"The artifact's files cannot be read: {error.strerror}.",
            _REBUILD_HINT,
        ) from None
