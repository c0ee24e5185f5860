"""Checkpoints on the Hugging Face Hub, pinned to a commit. Only huggingface_hub reads the token."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import huggingface_hub as hub
from huggingface_hub.errors import CacheNotFound
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.sources.base import Source
from modelyard.packaging.sources.downloads import (
    TIMEOUT,
    HubBusyError,
    cache_folder,
    cached,
    download,
    with_retries,
)
from modelyard.packaging.sources.licenses import license_in, license_in_card
from modelyard.schemas.checkpoint import SHA256, File
from modelyard.schemas.layout import find_layout, is_gguf, is_onnx, is_weights
from modelyard.storage.checksums import Checksums

_PART = r"[A-Za-z0-9_][\w.-]{0,95}"


class HubId(NamedTuple):
    """A Hub id: `owner/name[/file.gguf|/file.onnx][@revision]`."""

    repo: str
    file: str | None
    revision: str | None

    @property
    def ref(self) -> str:
        return (self.revision or "main").strip("/")

    @classmethod
    def parse(cls, text: str) -> Self:
        normalized = re.sub(r"^(https?://)?(huggingface\.co|hf\.co)/|^hf://", "", text.strip())
        # Accept a URL copied from the browser's address bar.
        normalized = re.sub(
            r"^([^/]+/[^/]+)/(?:tree|blob|resolve)/([^/]+)(.*)$", r"\1\3@\2", normalized
        )
        match = re.fullmatch(
            rf"({_PART}(?:/{_PART})?)(?:/([^@]+))?(?:@([\w./-]+))?", normalized, re.ASCII
        )
        if not match or (match[2] and not (is_gguf(match[2]) or is_onnx(match[2]))):
            raise ModelyardError(
                Code.SOURCE_NOT_FOUND,
                f"{text!r:.200} is neither a folder here nor a hub id.",
                "For an external endpoint, add --model."
                if "://" in text
                else "Check the path; a hub id looks like owner/name.",
            )
        return cls(match[1], match[2], match[3])


def find_on_hub(text: str, quant: str | None, checksums: Checksums) -> Source:
    """Resolve a Hub id to a commit. If the Hub is unreachable, fall back to the local cache."""
    id = HubId.parse(text)

    def fetch_info() -> Any:
        return hub.model_info(id.repo, revision=id.revision, timeout=TIMEOUT)

    try:
        info = with_retries(fetch_info, id.repo, if_unreachable=False)
    except ModelyardError as error:
        if not error.is_a(Code.NETWORK_FAILED):
            raise
        if cached_source := _find_in_cache(id, quant, checksums):
            return cached_source
        if isinstance(error, HubBusyError) or hub.is_offline_mode():
            error.hint = f"{error.hint} {_describe_cached_commits(id)}".strip()
            raise
        info = with_retries(fetch_info, id.repo)
    _record_ref(id, info.sha)
    names = [sibling.rfilename for sibling in info.siblings or []]
    source = HubSource(id, info.sha, names, quant, checksums)
    source.license = license_in(info.card_data and info.card_data.to_dict())
    return source


class HubSource(Source):
    origin = "hub"
    commit: str

    def __init__(
        self, id: HubId, commit: str, names: list[str], quant: str | None, checksums: Checksums
    ) -> None:
        self.location, self.commit = id.repo, commit
        self._checksums = checksums
        self._metadata = cache(self._fetch_metadata)
        self.layout = find_layout(id.repo, names, self.read, file=id.file, quant=quant)

    def open(self, name: str) -> BinaryIO:
        if is_weights(name) and not cached(self.location, self.commit, name):
            remote = _RemoteFile(self.location, self._url(name), self._metadata(name).size)
            return io.BufferedReader(remote, buffer_size=1 << 20)
        return download(self.location, self.commit, name).open("rb")

    def file_info(self, name: str) -> File:
        if is_weights(name):  # the Hub reports a large file's checksum, so skip the download
            metadata = self._metadata(name)
            if re.fullmatch(SHA256, metadata.etag or ""):
                return File(name=name, bytes=metadata.size, sha256=metadata.etag)
        return self._downloaded_file_info(name)

    def files(self) -> list[File]:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self.file_info, self.layout.names))

    def _downloaded_file_info(self, name: str) -> File:
        path = download(self.location, self.commit, name)
        return File(name=name, bytes=path.stat().st_size, sha256=self._checksums.of(path))

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.location, name, revision=self.commit)

    def _fetch_metadata(self, name: str) -> Any:
        url = self._url(name)
        return with_retries(lambda: hub.get_hf_file_metadata(url, timeout=TIMEOUT), self.location)


class _CachedHubSource(HubSource):
    """The files of a commit that are in the Hub cache. Reading them makes no request."""

    def __init__(
        self, id: HubId, revision: hub.CachedRevisionInfo, quant: str | None, checksums: Checksums
    ) -> None:
        snapshot = revision.snapshot_path
        names = [file.file_path.relative_to(snapshot).as_posix() for file in revision.files]
        super().__init__(id, revision.commit_hash, names, quant, checksums)
        self.license = license_in_card(snapshot / "README.md")

    def file_info(self, name: str) -> File:
        return self._downloaded_file_info(name)


class _RemoteFile(io.RawIOBase):
    """A file that is read with HTTP range requests, to parse a header without the weights."""

    def __init__(self, repo: str, url: str, size: int) -> None:
        self._repo, self._url, self._size, self._position = repo, url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        data = with_retries(lambda: self._read_range(count), self._repo)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_range(self, count: int) -> bytes:
        headers = build_hf_headers()
        headers["Range"] = f"bytes={self._position}-{self._position + count - 1}"
        with hub.get_session().stream(
            "GET", self._url, headers=headers, timeout=TIMEOUT, follow_redirects=True
        ) as response:
            hub.hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else self._position  # a mirror without ranges
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + count:
                    break
            return bytes(data[skip : skip + count])


def _repo_cache(id: HubId) -> Path:
    return cache_folder() / repo_folder_name(repo_id=id.repo, repo_type="model")


def _record_ref(id: HubId, commit: str) -> None:
    """Note the commit of a branch or tag, which the library does not when it fetches by commit."""
    if ".." not in id.ref.split("/"):  # A commit gets a ref too, so it is never taken for `main`.
        with suppress(OSError):  # The cache may be read-only.
            (_repo_cache(id) / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
            (file := _repo_cache(id) / "refs" / id.ref).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(commit)


def _cached_revisions(id: HubId) -> list[hub.CachedRevisionInfo]:
    with suppress(CacheNotFound):
        repos = (repo for repo in hub.scan_cache_dir().repos if repo.repo_path == _repo_cache(id))
        return [revision for repo in repos for revision in repo.revisions if revision.files]
    return []


def _find_in_cache(id: HubId, quant: str | None, checksums: Checksums) -> Source | None:
    """Return the commit that the revision had when the Hub was last asked, if it is cached."""
    revisions = _cached_revisions(id)
    # Version 0.1.0 recorded no refs. If it fetched only one commit, that is taken to be `main`.
    is_only_one = len(revisions) == 1 and not revisions[0].refs and id.ref == "main"
    for revision in revisions:
        if id.ref in (commit := revision.commit_hash, *revision.refs) or is_only_one:
            with suppress(ModelyardError):  # Some of its files were never downloaded.
                source = _CachedHubSource(id, revision, quant, checksums)
                if id.ref != commit:
                    source.warning = (
                        f"The Hub could not be reached, so {id.repo}@{id.ref} is the cached "
                        f"commit {commit[:12]}, which may be out of date."
                    )
                return source
    return None


def _describe_cached_commits(id: HubId) -> str:
    commits = ", ".join(f"{id.repo}@{each.commit_hash}" for each in _cached_revisions(id)[:3])
    return f"Or name a cached commit: {commits}." if commits else ""
