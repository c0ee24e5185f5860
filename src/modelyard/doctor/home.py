"""Diagnostics for a home: its database, artifacts, orphaned processes, and access to the hub."""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import httpx2
import psutil
from huggingface_hub import constants

from modelyard.client.transport import http_client
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.processes import orphaned_processes
from modelyard.core.settings import Settings
from modelyard.core.text import pluralize
from modelyard.schemas.doctor import Finding
from modelyard.storage.artifacts import ArtifactStore
from modelyard.storage.database import Database
from modelyard.storage.stores import store_of

_REBUILD = "Delete that folder, then deactivate and redeploy its releases to rebuild it."


def check_orphans(settings: Settings, *, fix: bool) -> Finding:
    """Report the processes that this home left running, and with `fix` kill them."""
    orphans, names = list(orphaned_processes(settings.home)), []
    if not orphans:
        return Finding(name="leftovers", level="ok", summary="This home has no orphaned processes.")
    for process in orphans:
        with suppress(psutil.Error):
            names.append(f"{process.name()} ({process.pid})")
            if fix:
                process.kill()
    listed = f"{', '.join(names):.300}"
    remedy = "Run `modelyard doctor --fix` to kill them."
    if fix:
        psutil.wait_procs(orphans, timeout=1)
        if not list(orphaned_processes(settings.home)):
            return Finding(name="leftovers", level="fixed", summary=f"Killed {listed}.")
        remedy = "Kill them as the user who owns them."
    summary = f"This home has orphaned processes: {listed}."
    return Finding(name="leftovers", level="warning", summary=summary, remedy=remedy)


def check_database(settings: Settings, *, thorough: bool) -> Finding:
    if not settings.database.startswith("sqlite:///"):
        return _run_probe("database", lambda: _probe_database_server(settings))
    if not (file := Path(settings.database.removeprefix("sqlite:///"))).exists():
        return Finding(name="database", level="ok", summary="There is no database yet.")
    try:
        with closing(sqlite3.connect(file, timeout=10)) as connection:
            latest = "SELECT max(version_num) FROM alembic_version"
            (version,) = connection.execute(latest).fetchone()
            status = "ok" if version else "it has no schema version"
            if version and thorough:
                (status,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        status = str(error)
    if status == "ok":
        summary = f"{file} is readable, at schema version {version}."
        return Finding(name="database", level="ok", summary=summary)
    summary = f"{file}: {' '.join(status.split()):.200}."
    remedy = "Check its permissions, or restore it from a backup."
    return Finding(name="database", level="problem", summary=summary, remedy=remedy)


def check_artifacts(settings: Settings, *, thorough: bool) -> Iterator[Finding]:
    """Check the artifact store. Without `thorough`, compare file sizes but not checksums."""
    if settings.bucket:
        yield _run_probe("artifacts", lambda: _probe_bucket(settings, thorough=thorough))
        return
    artifacts = ArtifactStore(folder := settings.artifacts_folder)
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=existing) as probe:
            os.write(probe.fileno(), b"0")
    except OSError as error:
        summary = f"Cannot write to {folder}: {error.strerror}."
        remedy = "Check its permissions, its disk, and the `artifacts` setting."
        yield Finding(name="artifacts", level="problem", summary=summary, remedy=remedy)
        return
    digests = artifacts.digests()
    is_valid = artifacts.is_intact if thorough else artifacts.manifest
    damaged = [digest for digest in digests if not is_valid(digest)]
    for digest in damaged:
        summary = f"{artifacts.folder(digest)} is damaged."
        yield Finding(name="artifacts", level="problem", summary=summary, remedy=_REBUILD)
    if not damaged:
        summary = f"{pluralize(len(digests), 'artifact')} in {folder}, none damaged."
        yield Finding(name="artifacts", level="ok", summary=summary)


def check_hub() -> Finding:
    """Check that the Hugging Face Hub is reachable, without sending a token."""
    if constants.HF_HUB_OFFLINE:
        return Finding(name="hub", level="ok", summary="Skipped, because HF_HUB_OFFLINE is set.")
    url = constants.ENDPOINT
    try:
        with http_client(url) as http:
            status = http.head(url, timeout=5).status_code
        if status < 500:
            return Finding(name="hub", level="ok", summary=f"{url} is reachable.")
        summary = f"{url} returned HTTP {status}."
    except httpx2.HTTPError as error:
        summary = f"{url} is unreachable ({type(error).__name__})."
    remedy = "Check the network, proxy and HF_ENDPOINT. Local folders and cached models still work."
    return Finding(name="hub", level="warning", summary=summary, remedy=remedy)


def _probe_database_server(settings: Settings) -> str:
    with closing(Database(settings.database)) as database:
        return f"{database.name} is reachable, at schema version {database.version()}."


def _probe_bucket(settings: Settings, *, thorough: bool) -> str:
    digests = (artifacts := store_of(settings)).digests()
    for digest in digests if thorough else ():
        if not artifacts.is_intact(digest):
            message = f"{artifacts.location(digest)} is damaged or incomplete."
            raise ModelyardError(Code.UNAVAILABLE, message, _REBUILD)
    return f"{pluralize(len(digests), 'artifact')} in {artifacts.bucket}."


def _run_probe(name: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(name=name, level="ok", summary=probe())
    except ModelyardError as error:
        return Finding(name=name, level="problem", summary=error.message, remedy=error.hint)
