"""Backup and restore. A backup is itself a home, always on SQLite and a local artifact store."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Table, func, insert, select
from sqlalchemy.orm import Session

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_text, sha256_of, write_atomically
from modelyard.core.progress import Progress, subrange
from modelyard.core.settings import Settings
from modelyard.storage.artifacts import ArtifactStore
from modelyard.storage.database import Database
from modelyard.storage.references import files_in_use
from modelyard.storage.stores import store_of
from modelyard.storage.tables import Row
from modelyard.storage.tables.releases import DemandRow, LeaseRow

# These tables describe running servers, so they are not copied.
_TRANSIENT_TABLES = (LeaseRow.__tablename__, DemandRow.__tablename__)
_LOCATION_SETTINGS = re.compile(
    r"""^(?=\s*["']?(database_url|artifacts|target|url)["']?\s*=)""", re.M
)
_ROWS_PER_BATCH = 500


class Copied(NamedTuple):
    rows: int
    artifacts: int
    files: int
    missing: list[str]  # What the copied records need, but is missing or damaged.


def back_up(settings: Settings, folder: Path, progress: Progress) -> Copied:
    """Copy the home to `folder`, which appears only when complete. Servers may keep running."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ModelyardError(Code.CONFLICT, f"{folder} is not empty.", "Choose a new folder.")
    if not (settings.database_url or (settings.home / "modelyard.db").exists()):
        message = f"There is nothing in {settings.home} to back up."
        raise ModelyardError(Code.NOT_FOUND, message, "Check MODELYARD_HOME.")
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(mode=0o700, parents=True)
        with closing(Database(settings.database)) as database:
            database.require_current()
            copied = _copy_home(settings, database, _local_settings(staging, settings), progress)
        staging.replace(folder)
    except OSError as error:
        message = f"Cannot write {folder}: {error.strerror}."
        raise ModelyardError(Code.INVALID_FILE, message, "Check the path and its disk.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return copied


def restore(folder: Path, settings: Settings, progress: Progress) -> Copied:
    """Copy a backup into the configured database and store. The database must be empty."""
    if not (folder / "modelyard.db").is_file():
        message = f"{folder} is not a backup: it has no modelyard.db."
        raise ModelyardError(Code.INVALID_FILE, message, "Use a `modelyard backup` folder.")
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Work on a copy, because a backup from an older version has to be migrated.
    copy = Path(shutil.copyfile(folder / "modelyard.db", settings.home / ".restoring.db"))
    try:
        with closing(Database(f"sqlite:///{copy}")) as database:
            try:
                database.migrate()
            except ModelyardError as error:
                error.message = error.message.replace(str(copy), str(folder / "modelyard.db"))
                raise
            return _copy_home(_local_settings(folder, settings), database, settings, progress)
    finally:
        copy.unlink()


def _local_settings(folder: Path, settings: Settings) -> Settings:
    return settings.model_copy(update={"home": folder, "database_url": None, "artifacts": None})


def _copy_home(
    source: Settings, database: Database, target: Settings, progress: Progress
) -> Copied:
    """Copy a home's files, rows and settings.

    Files are copied before the rows, so that an interrupted copy can be retried, and again after
    them, to pick up any that were added meanwhile.
    """
    store, target_store = store_of(source), store_of(target)
    target_store.create()
    with closing(Database(target.database)) as target_database:
        target_database.migrate()
        target_database.read_now(_require_empty)
        _copy_files(store, target_store, subrange(progress, 0, 0.9))
        progress(0.9, "the database")
        rows = database.read_now(
            lambda old: target_database.write_now(lambda new: _copy_rows(old, new))
        )
        _copy_files(store, target_store, subrange(progress, 0.99, 1))
        missing = _find_missing(database, target_database, target_store)
    for name in (source.key_file.name, "modelyard.toml"):
        if (source.home / name).exists() and not (target.home / name).exists():
            # Comment these settings out, so that the copy never uses the original's database.
            text = _LOCATION_SETTINGS.sub("# ", read_text(source.home / name))
            write_atomically(target.home / name, text)
    files = len(target_store.files.names()) + len(target_store.uploads.idle(0))
    return Copied(rows, len(target_store.digests()), files, missing)


def _require_empty(session: Session) -> None:
    if any(session.execute(select(table).limit(1)).first() for table in _copied_tables()):
        raise ModelyardError(
            Code.CONFLICT,
            "The database to restore into is already in use. It was not changed.",
            "Set MODELYARD_HOME to a new folder, or MODELYARD_DATABASE_URL to a new database.",
        )


def _copied_tables() -> list[Table]:
    return [table for table in Row.metadata.sorted_tables if table.name not in _TRANSIENT_TABLES]


def _copy_rows(old: Session, new: Session) -> int:
    count = 0
    for table in _copied_tables():
        query = select(table).order_by(*table.primary_key)
        result = old.execute(query, execution_options={"yield_per": _ROWS_PER_BATCH})
        for rows in result.partitions():
            new.execute(insert(table), [row._asdict() for row in rows])
            count += len(rows)
        id_column = table.autoincrement_column
        if id_column is not None and new.get_bind().dialect.name == "postgresql":
            sequence = func.pg_get_serial_sequence(table.name, id_column.name)
            new.execute(select(func.setval(sequence, func.max(id_column))))
    return count


def _copy_files(store: ArtifactStore, target: ArtifactStore, progress: Progress) -> None:
    """Copy whatever matches its checksum. The rest may be garbage, or is being written."""
    digests = [digest for digest in store.digests() if not target.manifest(digest)]
    for index, digest in enumerate(digests):
        step = subrange(progress, index / len(digests), (index + 1) / len(digests))
        with _skipping_unreadable():
            if manifest := store.manifest(digest):
                folder = store.fetch(digest, subrange(step, 0, 0.5))
                target.put(folder, manifest, subrange(step, 0.5, 1))
    for name in store.uploads.idle(0).keys() - target.uploads.idle(0).keys():
        with _skipping_unreadable():  # Only partial uploads have a suffix.
            if "." not in name and sha256_of(file := store.uploads.fetch(name)) == name:
                target.uploads.put(name, file)
    for name in set(store.files.names()) - set(target.files.names()):
        with _skipping_unreadable():
            target.files.keep(shutil.copyfile(store.files.fetch(name), target.files.draft()), name)


@contextmanager
def _skipping_unreadable() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except ModelyardError as error:
        if not error.is_a(Code.UNAVAILABLE, Code.NOT_FOUND):
            raise


def _find_missing(source: Database, copy: Database, store: ArtifactStore) -> list[str]:
    """Name what the copy lacks, unless a running server has meanwhile stopped needing it."""
    needed, still_needed = copy.read_now(files_in_use), source.read_now(files_in_use)
    present = {
        *filter(store.manifest, store.digests()),
        *store.uploads.idle(0),
        *store.files.names(),
    }
    return [what for name, what in needed.items() if name in still_needed and name not in present]
