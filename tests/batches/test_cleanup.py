import asyncio
import os
import time
from types import SimpleNamespace

from modelyard.batches.controller import BatchController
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

    database = SimpleNamespace(can_be_shared=False, write=slow_write)
    store = SimpleNamespace(files=Files(tmp_path))
    controller = BatchController(SimpleNamespace(database=database, store=store))

    await controller._clean_up()

    assert [file.name for file in tmp_path.iterdir()] == ["file-new"]
