import asyncio
import logging

import pytest

from modelyard.runtime import supervisor
from tests.support.servers import UNCHECKED, running


async def fail():
    raise RuntimeError("broken")


async def stop():
    pass


async def await_cancelled_work():
    (work := asyncio.Future()).cancel()
    await work


async def fail_in_a_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(fail())


@pytest.mark.parametrize("ending", [fail, stop, await_cancelled_work, fail_in_a_task_group])
async def test_a_task_that_ends_is_logged_and_restarted_beside_the_others(
    ending, monkeypatch, caplog
):
    monkeypatch.setattr(supervisor, "RESTART_SECONDS", 0)
    starts, restarted = [], asyncio.Event()

    async def flaky():
        starts.append("flaky")
        if starts.count("flaky") == 2:
            restarted.set()
            await asyncio.Future()
        await ending()

    async def steady():
        starts.append("steady")
        await asyncio.Future()

    tasks = asyncio.create_task(supervisor.supervise({"flaky": flaky, "steady": steady}))
    await asyncio.wait_for(restarted.wait(), 5)
    tasks.cancel()
    await asyncio.wait([tasks])

    assert starts == ["flaky", "steady", "flaky"]
    (record,) = caplog.records
    assert (record.levelname, "'flaky'" in record.message) == ("ERROR", True)


def test_a_server_logs_its_leadership_and_each_step_of_a_release(tiny, fake, tmp_path, caplog):
    caplog.set_level(logging.INFO, "modelyard")

    with running(tmp_path / "home", llama_server=fake.program) as yard:
        yard.client.release(tiny(), name="m", checks=UNCHECKED)

    for text in ("is now the leader", "m:v1: package took", "Promoted", "to 1 replica"):
        assert text in caplog.text
    assert {r.levelname for r in caplog.records if r.name.startswith("modelyard")} == {"INFO"}
