"""Resumable, checksummed downloads of an artifact's files."""

from collections.abc import Callable
from pathlib import Path

from modelyard.client.transport import Transport
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import sha256_of
from modelyard.schemas.checkpoint import File


def download_verified(
    transport: Transport,
    route: str,
    file: File,
    path: Path,
    *,
    on_start: Callable[[int], None] = lambda offset: None,
    on_bytes: Callable[[int], None] = lambda count: None,
) -> None:
    """Download what `path` lacks of a file. If a resumed file fails its checksum, start over once.

    An interrupted download stays at `path`, and one that fails its checksum is removed.
    """
    for _ in range(1 + path.exists()):
        path.touch()
        if (offset := path.stat().st_size) < file.bytes:
            on_start(offset)
            transport.download(route, path, resume=True, on_bytes=on_bytes)
        if sha256_of(path) == file.sha256:
            return
        path.unlink()
    raise ModelyardError(
        Code.NETWORK_FAILED,
        f"{file.name} does not match its checksum.",
        "Try again. If that fails too, the stored artifact is damaged: deactivate the release "
        "and redeploy it, which rebuilds it.",
    )
