"""Fetching a pinned checkpoint into a local folder that contains only the files that it needs.

As a result, no library ever sees a checkpoint's code or a duplicate copy of its weights.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

from modelyard.client.folders import read_json
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_bytes
from modelyard.core.progress import Meter, Progress
from modelyard.core.text import decode
from modelyard.packaging.sources.downloads import cached, download
from modelyard.schemas.checkpoint import Checkpoint, File
from modelyard.schemas.layout import CONFIG, has_tokenizer, is_tokenizer, is_weights
from modelyard.storage.artifacts import ArtifactStore


class CheckpointView(NamedTuple):
    """A fetched checkpoint. An adapter's folder also has the files that it inherits from `base`."""

    folder: Path
    base: Path | None = None


def fetch(
    checkpoint: Checkpoint, work: Path, store: ArtifactStore, progress: Progress
) -> CheckpointView:
    """Download and verify a checkpoint. This is fast if its files are cached and unmodified."""
    meter = Meter(progress, 2 * sum(file.bytes for part in checkpoint.parts for file in part.files))
    folders = [work / f"checkpoint-{part.content[:12]}" for part in checkpoint.parts]
    for part, folder in zip(checkpoint.parts, folders, strict=True):
        shutil.rmtree(folder, ignore_errors=True)
        for file in part.files:
            _link_file(_fetch_file(part, file, store, meter), folder / file.name)
    if not checkpoint.base:
        return CheckpointView(folders[0])
    base, adapter = folders
    adapter_files = {file.name for file in checkpoint.files}
    config = adapter / "tokenizer_config.json"
    has_template = config.exists() and bool(read_json(config).get("chat_template"))
    for name in {file.name for file in checkpoint.base.files} - adapter_files:
        # A template in a file of its own would win over the one in the adapter's config.
        if _is_inherited(name, adapter_files) and not (has_template and "chat_template" in name):
            _link_file(base / name, adapter / name)
    return CheckpointView(adapter, base)


def bytes_to_download(checkpoint: Checkpoint) -> int:
    if checkpoint.origin != "hub" or not checkpoint.commit:
        return 0
    repo, commit = checkpoint.location, checkpoint.commit
    return sum(file.bytes for file in checkpoint.files if not cached(repo, commit, file.name))


def _is_inherited(name: str, adapter_files: set[str]) -> bool:
    """Return whether an adapter with the given files inherits this file from its base."""
    if is_weights(name) or name.endswith(".index.json"):
        return False
    if has_tokenizer(adapter_files) and "tokenizer_config.json" in adapter_files:
        return name in (CONFIG, "generation_config.json")
    return not (is_tokenizer(name) and has_tokenizer(adapter_files))


def _fetch_file(checkpoint: Checkpoint, file: File, store: ArtifactStore, meter: Meter) -> Path:
    """Return a file's local path, after downloading it if needed and verifying its checksum."""
    meter.detail = file.name
    if checkpoint.origin == "hub" and checkpoint.commit:
        hub_file = checkpoint.location, checkpoint.commit, file.name
        for force in (False, True):  # the cached copy may be corrupt
            if cached(*hub_file) and not force:
                meter.advance(file.bytes)
            path = download(*hub_file, meter.advance, force=force)
            if store.checksums.of(path, meter.advance) == file.sha256:
                return path
        raise ModelyardError(
            Code.NETWORK_FAILED,
            f"{file.name} of {checkpoint.location} failed its checksum after two downloads.",
            "Check any proxy or mirror in between, and retry.",
        )
    if checkpoint.origin == "upload":
        path = store.uploads.fetch(file.sha256, meter.advance)
    else:
        path = Path(checkpoint.location, file.name)
    meter.advance(0 if store.bucket else file.bytes)
    if not path.is_file() or store.checksums.of(path, meter.advance) != file.sha256:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{file.name} of {checkpoint.location} was changed or deleted after submission.",
            "Release it again.",
        )
    return path


def _link_file(path: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.suffix in (".json", ".jinja", ".txt"):  # normalize the encoding to UTF-8
        link.write_bytes(decode(read_bytes(path), link.name).encode())
    else:
        link.symlink_to(path.resolve())
