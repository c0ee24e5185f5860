import asyncio
import math
import threading
from contextlib import closing

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text
from sqlalchemy.exc import IntegrityError

from modelyard import ModelyardError
from modelyard.access import keys
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.keys import KeyRequest
from modelyard.storage import leases, logs
from modelyard.storage.database import Database, Snapshot, alembic_config
from modelyard.storage.tables import Row
from modelyard.storage.tables.releases import EvidenceRow, ModelRow, ReleaseRow

TIMESTAMP = "'2026-01-01 00:00:00'"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return f"sqlite:///{tmp_path / 'test.db'}"


@pytest.fixture
def database(url):
    database = Database(url)
    database.migrate()
    yield database
    database.close()


def execute(database, *statements):
    database.write_now(
        lambda session: [session.execute(text(statement)) for statement in statements]
    )


def add_release(database):
    """Insert a release with a placeholder value in each required column."""
    placeholders = {
        "BOOLEAN": "false",
        "INTEGER": "1",
        "BIGINT": "1",
        "JSON": "'{}'",
        "DATETIME": TIMESTAMP,
    }
    required = [column for column in ReleaseRow.__table__.columns if not column.nullable]
    names = ", ".join(column.name for column in required)
    values = ", ".join(placeholders.get(str(column.type), "'m'") for column in required)
    execute(
        database,
        "INSERT INTO models (name, policy) VALUES ('m', '{}')",
        f"INSERT INTO releases ({names}) VALUES ({values})",
    )


def test_the_migrations_match_the_declared_tables(database):
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []


def test_the_first_schemas_rows_survive_every_migration(url):
    database = Database(url)
    with database.engine.begin() as connection:
        command.upgrade(alembic_config(connection), "0001")
    execute(
        database, "INSERT INTO keys VALUES ('old', 'hash', 'admin', '2026-01-01 00:00:00', NULL)"
    )

    database.migrate()

    (key,) = database.write_now(keys.list_keys)
    assert (key.name, key.role, key.models, key.usage.requests) == ("old", "admin", None, 0)


def test_a_newer_versions_database_is_refused_untouched(database):
    execute(database, "UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(ModelyardError, match="newer Modelyard"):
        database.migrate()


@pytest.mark.parametrize("change", ["UPDATE history SET reason = 'other'", "DELETE FROM history"])
def test_history_cannot_be_rewritten(change, database):
    add_release(database)
    execute(
        database,
        f"INSERT INTO history VALUES (1, 1, {TIMESTAMP}, 'pending', 'Submitted.', 'admin')",
    )

    with pytest.raises(IntegrityError, match="append-only"):
        execute(database, change)


async def test_concurrent_writers_are_serialized(database):
    def next_key(session):
        return keys.create(session, KeyRequest(name=f"key-{len(keys.list_keys(session))}")).name

    names = await asyncio.gather(*(database.write(next_key) for _ in range(20)))

    assert len(set(names)) == 20


async def test_a_snapshot_is_reloaded_only_after_a_change(database):
    loads = []
    snapshot = Snapshot(database, lambda session: loads.append(1) or len(keys.list_keys(session)))

    assert [await snapshot.get(), await snapshot.get()] == [0, 0]
    await database.write(lambda session: keys.create(session, KeyRequest(name="a")))
    assert (await snapshot.get(), len(loads)) == (1, 2)


def test_a_lease_has_one_holder_until_it_expires(database):
    def hold(holder, seconds):
        return database.write_now(lambda session: leases.hold(session, "lease", holder, seconds))

    assert [hold("a", 60), hold("b", 60), hold("a", -1), hold("b", 60)] == [True, False, True, True]


def test_a_log_keeps_its_newest_lines(database, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LINES", 3)
    add_release(database)

    database.write_now(
        lambda session: logs.append(session, 1, [("fetch", str(n)) for n in range(5)])
    )

    lines = database.write_now(lambda session: logs.read(session, 1, 0))
    assert [line.text for line in lines] == ["2", "3", "4"]


def test_a_null_character_and_an_infinite_metric_can_be_stored(database):
    add_release(database)
    evidence = Evidence(verdict="failed", summary="a\0b Infinity", metrics={"kl": math.inf})

    def store(session):
        logs.append(session, 1, [("fetch", "a\0b")])
        session.add(EvidenceRow(release_id=1, name="fidelity", evidence=evidence))

    database.write_now(store)

    assert database.read_now(lambda s: s.scalar(select(EvidenceRow.evidence))) == evidence
    assert database.read_now(lambda s: logs.read(s, 1, 0))[0].text in ("a\0b", "a\ufffdb")


async def test_a_server_is_notified_of_another_servers_writes_even_after_an_outage(postgres):
    url = postgres.new_database()
    ours, theirs = Database(url), Database(url)
    await asyncio.gather(*(asyncio.to_thread(each.migrate) for each in (ours, theirs)))
    ours.listen_for_changes()
    snapshot = Snapshot(ours, lambda session: len(keys.list_keys(session)))

    async def add_key_and_wait(count):
        await theirs.write(lambda session: keys.create(session, KeyRequest(name=f"k{count}")))
        async with asyncio.timeout(30):
            while await snapshot.get() != count:
                await asyncio.sleep(0.02)

    await add_key_and_wait(1)
    await add_key_and_wait(2)
    postgres.stop()
    try:
        with pytest.raises(ModelyardError, match="Cannot use the database") as raised:
            await ours.read(keys.list_keys)
    finally:
        postgres.start()
    await add_key_and_wait(3)

    assert "MODELYARD_DATABASE_URL" in raised.value.hint
    ours.close()
    theirs.close()


def test_a_read_that_fails_midway_leaves_no_stale_snapshot_in_the_pool(database):
    """A full disk does this to the read that writes a batch's output."""
    database.write_now(lambda s: s.add_all(ModelRow(name=f"m{n}") for n in range(100)))

    def count(session):
        return len(session.scalars(select(ModelRow.name)).all())

    def fail_midway(session):
        rows = session.execute(select(ModelRow.name).execution_options(yield_per=16))
        next(rows)
        database.read_now(count)  # This adds a second connection to the pool.
        raise OSError("The disk is full.")

    with pytest.raises(OSError, match="full") as still_referenced:
        database.read_now(fail_midway)
    database.write_now(lambda session: session.add(ModelRow(name="new")))

    assert [database.read_now(count) for _ in range(4)] == [101] * 4, still_referenced


async def test_no_other_work_can_take_the_databases_threads(database):
    loop, release = asyncio.get_running_loop(), threading.Event()
    others = [loop.run_in_executor(None, release.wait) for _ in range(64)]
    writers = [asyncio.ensure_future(database.write(lambda s: release.wait())) for _ in range(64)]
    try:
        await asyncio.sleep(0)
        assert await asyncio.wait_for(database.read(lambda s: s.scalar(select(1))), 60) == 1
    finally:
        release.set()
        await asyncio.gather(*others, *writers)


def test_a_file_that_is_not_a_database_is_reported(tmp_path):
    (file := tmp_path / "test.db").write_text("not SQLite " * 100)

    with closing(Database(f"sqlite:///{file}")) as damaged, pytest.raises(ModelyardError) as raised:
        damaged.require_current()

    assert raised.value.code == "unavailable"
