import asyncio
import os
import threading
import time
from contextlib import closing
from types import SimpleNamespace

from modelyard.batches import files
from modelyard.batches.controller import BatchController
from modelyard.storage.database import Database
from modelyard.storage.files import Files


async def test_a_slow_database_does_not_make_a_new_output_file_a_stray(tmp_path):
    (orphan := tmp_path / "file-orphan").touch()
    os.utime(orphan, (time.time() - 60,) * 2)

    writes = []

    async def slow_write(work):
        """The file is written during the first transaction, which does not see its row yet."""
        if not writes:
            (tmp_path / "file-new").touch()
            await asyncio.sleep(0.3)
        writes.append(work)
        return set()

    database = SimpleNamespace(can_be_shared=False, write=slow_write, read=slow_write)
    store = SimpleNamespace(files=Files(tmp_path))
    controller = BatchController(SimpleNamespace(database=database, store=store))

    await controller._clean_up()

    assert [file.name for file in tmp_path.iterdir()] == ["file-new"]


async def test_an_expired_file_is_removed_outside_the_write_transaction(tmp_path, monkeypatch):
    store, removals = Files(tmp_path / "files"), []
    rows = []
    for seconds in (-1, 60):
        (draft := store.draft()).touch()
        rows.append(files.save(store, draft, "ada", "a.jsonl", "batch", seconds))
    monkeypatch.setattr(
        store, "remove", lambda name: removals.append((name, threading.current_thread().name))
    )

    with closing(Database(f"sqlite:///{tmp_path / 'test.db'}")) as database:
        database.migrate()
        database.write_now(lambda session: session.add_all(rows))
        services = SimpleNamespace(database=database, store=SimpleNamespace(files=store))
        await BatchController(services)._clean_up()

        assert database.read_now(files.names) == {rows[1].name}
    ((name, thread),) = removals
    assert name == rows[0].name
    assert not thread.startswith("database-write")
