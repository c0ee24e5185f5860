"""Writing an exported release to a folder.

Files are staged under their checksums in a hidden subfolder, where a later run resumes them. They
get their names only once all of them are complete.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from modelyard.client.downloads import download_verified
from modelyard.client.transport import Transport
from modelyard.core.errors import Code, ModelyardError, as_known_error
from modelyard.core.files import fsync, sha256_of
from modelyard.core.names import Ref
from modelyard.core.progress import Meter, Progress
from modelyard.schemas.checkpoint import File
from modelyard.schemas.export import Export, ExportPlan

STAGING = ".modelyard-export"


def export_release(
    transport: Transport, ref: str, folder: Path, progress: Progress, *, force: bool
) -> Export:
    progress(0, "checking the artifact")
    plan = transport.call(ExportPlan, "GET", f"/api/releases/{Ref.parse(ref)}/export")
    # The release is named by its version, in case another goes live meanwhile.
    route = f"/api/releases/{Ref.parse(plan.release)}/export"
    with _explaining_os_errors(folder):
        needed = [file for file in plan.files if not _matches(folder / file.name, file)]
        _require_vacant(folder, needed, force=force)
        with _staging(folder) as staging:
            meter = Meter(progress, sum(file.bytes for file in needed))
            paths = {file: staging / f"{file.sha256}.{plan.files.index(file)}" for file in needed}
            for file, path in paths.items():
                if file.name in plan.texts:
                    path.write_bytes(plan.texts[file.name].encode())
                else:
                    meter.detail = file.name
                    download_verified(
                        transport,
                        f"{route}/{quote(file.name)}",
                        file,
                        path,
                        on_start=meter.advance,
                        on_bytes=meter.advance,
                    )
                fsync(path)
            _require_vacant(folder, needed, force=force)  # A download can take hours.
            for file, path in paths.items():
                (folder / file.name).parent.mkdir(exist_ok=True)
                path.replace(folder / file.name)
    return Export(**plan.model_dump(exclude={"texts"}))


def _matches(path: Path, file: File) -> bool:
    return path.is_file() and path.stat().st_size == file.bytes and sha256_of(path) == file.sha256


def _require_vacant(folder: Path, files: list[File], *, force: bool) -> None:
    if not force and (taken := [f.name for f in files if os.path.lexists(folder / f.name)]):
        raise ModelyardError(
            Code.CONFLICT,
            f"{folder} already has a different {', '.join(taken)}.",
            "Export to another folder, or use --force to overwrite.",
        )


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yield the staging folder, locked. It is kept for resuming unless the block succeeds."""
    (staging := folder / STAGING).mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(staging / "lock", timeout=0):
            yield staging
    except Timeout:
        message = f"Another export is writing to {folder}."
        raise ModelyardError(Code.CONFLICT, message, "Wait for it to finish.") from None
    shutil.rmtree(staging)


@contextmanager
def _explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot write to {folder}: {error.strerror}."
        unwritable = ModelyardError(Code.INVALID_FILE, message, "Check the path.")
        raise as_known_error(error) or unwritable from None
