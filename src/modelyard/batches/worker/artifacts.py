"""A worker's LRU cache of artifacts, with resumable, checksummed downloads."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from modelyard.client.downloads import download_verified
from modelyard.client.transport import Transport
from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.artifact import Manifest, artifact_digest
from modelyard.schemas.checkpoint import File
from modelyard.storage.artifacts import ArtifactStore

_CACHE_SIZE = 3


class Artifacts:
    def __init__(
        self, store: ArtifactStore, transport: Transport, say: Callable[[str], None]
    ) -> None:
        self._store, self._transport, self._say = store, transport, say
        self._verified: set[str] = set()

    def fetch(self, manifest: Manifest, attempt: int) -> None:
        """Download an artifact, or verify the cached copy: a bad byte would fail every audit."""
        digest, names = manifest.digest, [file.name for file in manifest.files]
        is_plain = all(re.fullmatch(r"[^./][^/]*", name) for name in names)
        if (
            digest != artifact_digest(manifest.files)
            or manifest.weights not in names
            or not is_plain
        ):
            raise ModelyardError(Code.INVALID_FILE, "The manifest does not match the artifact.")
        if digest not in self._verified and not self._store.is_intact(digest):
            self._evict(draft := self._store.work_folder(digest.removeprefix("sha256:")))
            for file in manifest.files:
                route = f"/api/work/attempts/{attempt}/files/{file.name}"
                self._download(route, file, draft / file.name)
            self._store.adopt(draft, manifest)
        self._store.folder(digest).touch()
        self._verified.add(digest)

    def _download(self, route: str, file: File, path: Path) -> None:
        def announce(offset: int) -> None:
            resumed = f", from byte {offset:,}" if offset else ""
            self._say(f"Downloading {file.name}{resumed}.")

        download_verified(self._transport, route, file, path, on_start=announce)

    def _evict(self, draft: Path) -> None:
        draft.mkdir(parents=True, exist_ok=True)
        for other in set(draft.parent.iterdir()) - {draft}:
            shutil.rmtree(other)
        by_use = sorted(
            self._store.digests(), key=lambda each: -self._store.folder(each).stat().st_mtime
        )
        for digest in by_use[_CACHE_SIZE - 1 :]:
            self._store.remove(digest)
            self._verified.discard(digest)
