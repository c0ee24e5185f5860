"""The files of batches, in a bucket. The local folder holds drafts and cached copies."""

from collections.abc import Collection
from pathlib import Path

from modelyard.storage.files import STRAY_SECONDS, Files
from modelyard.storage.s3.bucket import Bucket


class S3Files(Files):
    def __init__(self, folder: Path, bucket: Bucket) -> None:
        super().__init__(folder)
        self._bucket = bucket

    def fetch(self, name: str) -> Path:
        # Every server caches copies but only the leader runs cleanup, so expire old ones here.
        super().remove_strays(())
        if not (path := super().fetch(name)).exists():
            self._bucket.download(f"files/{name}", path)
        path.touch()
        return path

    def names(self) -> list[str]:
        return list(self._bucket.list_objects("files/"))

    def keep(self, draft: Path, name: str) -> None:
        self._bucket.upload(f"files/{name}", draft)
        draft.unlink()

    def remove(self, name: str) -> None:
        self._bucket.remove(f"files/{name}")
        super().remove(name)

    def remove_strays(self, known: Collection[str], before: float = 0) -> None:
        super().remove_strays((), before)
        for name, info in self._bucket.list_objects("files/").items():
            if name not in known and info.age > STRAY_SECONDS:
                self.remove(name)
