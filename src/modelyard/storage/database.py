"""The database. Callers pass a function of a session, run in one transaction on a thread."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import Connection, event, inspect
from sqlalchemy.exc import DatabaseError, OperationalError
from sqlalchemy.orm import Session

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.extras import require_extra
from modelyard.core.waiting import wait_for_event
from modelyard.storage.sqlite import Sqlite
from modelyard.storage.tables.access import KeyRow
from modelyard.storage.tables.base import Row
from modelyard.storage.tables.releases import LiveRow, ModelRow, ReleaseRow, StageRow

if TYPE_CHECKING:
    from modelyard.storage.postgres import Postgres

T = TypeVar("T")
_MIGRATIONS = Path(__file__).with_name("migrations")
_READ_THREADS, _WRITE_THREADS = 6, 2

# The rows that the gateway and the reconciler act on.
_ROUTING = (ModelRow, ReleaseRow, StageRow, LiveRow, KeyRow)


class Database:
    def __init__(self, url: str) -> None:
        self._changes = Counter[str]()  # By table name. The key "" counts routing changes.
        self._listeners: set[Callable[[], object]] = set()  # Called on the writer's thread.
        self._backend = _backend_for(url)
        self.engine = self._backend.engine
        self._write_engine = self.engine.execution_options(writes=True)
        # No other work can take these threads, and writers that wait for the lock starve no reader.
        self._readers = ThreadPoolExecutor(_READ_THREADS, thread_name_prefix="database-read")
        self._writers = ThreadPoolExecutor(_WRITE_THREADS, thread_name_prefix="database-write")

    @property
    def name(self) -> str:
        """The database's name for messages, which omits its password."""
        return self._backend.name

    @property
    def can_be_shared(self) -> bool:
        return self.engine.dialect.name != "sqlite"

    def listen_for_changes(self) -> None:
        """Start counting other servers' writes as changes."""
        self._backend.listen(self._record_changes)

    @property
    def generation(self) -> int:
        """A counter of changes to the rows that the gateway or the reconciler acts on."""
        return self._changes[""]

    def changes_to(self, *tables: type[Row]) -> int:
        """Return a counter of the tables' inserts, deletes, and updates of watched columns."""
        return sum(self._changes[table.__tablename__] for table in tables)

    async def wait_for_change(self, tables: Sequence[type[Row]], seen: int, seconds: float) -> None:
        """Wait up to `seconds` for `changes_to(*tables)` to pass `seen`. This costs no query."""
        await self._wait_until(lambda: self.changes_to(*tables) != seen, seconds)

    async def wait_for_routing_change(self, seen: int, seconds: float) -> None:
        """Wait up to `seconds` for `generation` to pass `seen`."""
        await self._wait_until(lambda: self.generation != seen, seconds)

    async def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def listener() -> None:
            if condition():
                loop.call_soon_threadsafe(changed.set)

        self._listeners.add(listener)
        try:
            await wait_for_event(changed, 0 if condition() else seconds)
        finally:
            self._listeners.discard(listener)

    def migrate(self) -> None:
        try:
            with self._write_engine.begin() as connection:
                command.upgrade(alembic_config(connection), "head")
        except CommandError:
            raise ModelyardError(
                Code.INVALID_SETTINGS,
                f"{self.name} was written by a newer Modelyard.",
                "Upgrade Modelyard, or use another home.",
            ) from None
        except DatabaseError as error:
            raise self._failure(error) from None

    def version(self) -> str | None:
        """Return the schema's migration revision, or None if the database is empty."""
        try:
            return self.read_now(
                lambda s: MigrationContext.configure(s.connection()).get_current_revision()
            )
        except DatabaseError as error:  # The file is damaged, or is not a database.
            raise self._failure(error) from None

    def require_current(self) -> None:
        if self.version() != ScriptDirectory(str(_MIGRATIONS)).get_current_head():
            raise ModelyardError(
                Code.INVALID_SETTINGS,
                f"{self.name} was written by a different version of Modelyard.",
                "Use the version that its server runs, or start this version's server on it once.",
            )

    async def read(self, work: Callable[[Session], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, self.read_now, work)

    async def write(self, work: Callable[[Session], T]) -> T:
        """Run a write transaction. Writers are serialized, so what it reads cannot go stale.

        Every other writer waits meanwhile, so `work` must not use the store or run a program.
        """
        return await asyncio.get_running_loop().run_in_executor(self._writers, self.write_now, work)

    def read_now(self, work: Callable[[Session], T]) -> T:
        """Run a read transaction on this thread. It sees one consistent snapshot."""
        try:
            with Session(self.engine) as session:
                return work(session)
        except OperationalError as error:
            raise self._failure(error) from None

    def write_now(self, work: Callable[[Session], T]) -> T:
        try:
            with Session(self._write_engine, expire_on_commit=False) as session:
                event.listen(session, "before_flush", _collect_changed_tables)
                with session.begin():
                    result = work(session)
                    session.flush()
                    if changed := session.info.get("changed", ()):
                        self._backend.announce(session, changed)
        except OperationalError as error:
            raise self._failure(error) from None
        self._record_changes(changed)
        return result

    def close(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()
        self._backend.close()

    def _record_changes(self, tables: Collection[str] | None) -> None:
        """Count a change to each of the tables, or to every table for None, and wake waiters."""
        self._changes.update(tables := ["", *Row.metadata.tables] if tables is None else tables)
        for listener in tuple(self._listeners) if tables else ():
            listener()

    def _failure(self, error: DatabaseError) -> ModelyardError:
        cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
        return ModelyardError(
            Code.UNAVAILABLE, f"Cannot use {self.name}: {cause}.", self._backend.remedy
        )


class Snapshot(Generic[T]):
    """A view of the routing rows that costs no query until one of them changes."""

    def __init__(self, database: Database, load: Callable[[Session], T]) -> None:
        self._database, self._load = database, load
        self._generation = -1
        self._lock = asyncio.Lock()
        self._value: T

    async def get(self) -> T:
        if self._generation != self._database.generation:
            async with self._lock:
                if self._generation != (generation := self._database.generation):
                    self._value = await self._database.read(self._load)
                    self._generation = generation
        return self._value


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    return config


def _backend_for(url: str) -> "Sqlite | Postgres":
    if url.startswith("sqlite:///"):
        return Sqlite(url)
    if not re.match(r"postgres(ql)?(\+psycopg2?)?://", url):
        raise ModelyardError(
            Code.INVALID_SETTINGS,
            "MODELYARD_DATABASE_URL is not an SQLite or a PostgreSQL URL.",
            "Write sqlite:////path/to/modelyard.db or postgresql://user:password@host/name.",
        )
    require_extra("postgres", "PostgreSQL")
    from modelyard.storage.postgres import Postgres

    return Postgres(url)


def _collect_changed_tables(session: Session, *context: Any) -> None:
    def is_watched(row: Row) -> bool:
        return not row.watched or any(
            inspect(row).attrs[name].history.added for name in row.watched
        )

    changed = session.info.setdefault("changed", set())
    for row in (*session.new, *session.deleted, *filter(is_watched, session.dirty)):
        changed |= {row.__tablename__, ""} if isinstance(row, _ROUTING) else {row.__tablename__}
