import asyncio
from types import SimpleNamespace

import pytest

from modelyard import ModelyardError
from modelyard.core.settings import Settings
from modelyard.serving.pool import ReplicaPool
from modelyard.serving.ready_replica import ReadyReplica
from modelyard.serving.slots import Slots


def slots_with(count, queue=3):
    slots = Slots(queue)
    slots.add(ReadyReplica(None, count))
    return slots


async def waiting(slots, count):
    task = asyncio.create_task(slots.acquire(count))
    await asyncio.sleep(0)
    return task


async def test_a_large_request_is_not_overtaken_by_small_ones():
    slots = slots_with(2)
    replica = await slots.acquire(1)
    large, small = await waiting(slots, 2), await waiting(slots, 1)

    slots.release(replica, 1)

    assert await large is replica
    assert not small.done()


async def test_a_conversation_returns_to_the_replica_with_its_prefix_unless_that_is_full():
    slots = slots_with(2)
    slots.add(ReadyReplica(None, 2))
    system = list(range(500))
    ours, theirs = system + [1] * 100, system + [2] * 100
    busy = await slots.acquire(2, theirs)
    holder = await slots.acquire(1, ours)
    slots.release(busy, 2)

    assert holder is not busy
    assert await slots.acquire(1, [*ours, 3]) is holder  # The other replica is idle.
    assert await slots.acquire(1, [*ours, 4]) is busy


async def test_the_queue_is_bounded_and_cancelling_frees_a_place():
    slots = slots_with(1, queue=1)
    await slots.acquire(1)
    queued = await waiting(slots, 1)

    with pytest.raises(ModelyardError, match="busy"):
        await slots.acquire(1)
    queued.cancel()
    await asyncio.sleep(0)
    assert slots.waiting == 0


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_request_cancelled_just_as_it_is_admitted_holds_no_slot(cancel_first):
    slots = slots_with(1)
    replica = await slots.acquire(1)
    queued = await waiting(slots, 1)

    steps = [queued.cancel, lambda: slots.release(replica, 1)]
    for step in steps if cancel_first else reversed(steps):
        step()
    await asyncio.wait([queued])

    assert (replica.busy, slots.running, slots.waiting) == (0, 0, 0)


async def test_a_pool_that_has_just_been_closed_queues_nothing():
    host = SimpleNamespace(target=None, settings=Settings())
    pool = ReplicaPool(SimpleNamespace(slots=1), None, host)

    pool.close()

    with pytest.raises(ModelyardError) as raised:
        async with asyncio.timeout(0.5):
            await pool.ready()
    assert raised.value.code == "unavailable"
