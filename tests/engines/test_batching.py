"""Adaptive batching: the rule, and the loop that applies it."""

import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.engines.batcher import Batcher
from modelyard.engines.batching import Cost, fitted, next_batch

COST = Cost(overhead=20, budget=256)


@given(st.lists(st.integers(1, 512), min_size=1, max_size=200))
def test_the_oldest_always_goes_and_the_budget_counts_padded_tokens(sizes):
    batch = next_batch(sizes, COST)

    assert 0 in batch
    assert len(batch) == len(set(batch))
    assert len(batch) == 1 or len(batch) * max(sizes[n] for n in batch) <= COST.budget


def test_like_goes_with_like_unless_running_twice_costs_more_than_padding():
    assert sorted(next_batch([10, 60, 11, 58, 12], COST)) == [0, 2, 4]
    assert sorted(next_batch([10, 60, 11, 58, 12], Cost(500, 4096))) == [0, 1, 2, 3, 4]


def test_the_cost_is_fitted_to_what_was_measured():
    assert fitted((16, 0.036), (256, 0.276), most=2048) == pytest.approx((20, 500), abs=1)
    assert fitted((16, 0.01), (256, 0.009), most=2048) == (2048, 2048)  # noise, or a flat cost


class Gated:
    """A model that records its batches, and runs each only when it is let."""

    def __init__(self):
        self.batches, self.entered, self.open = [], threading.Event(), threading.Event()
        self.batcher = Batcher(self.run, len, Cost(overhead=20, budget=40))

    def run(self, texts):
        self.batches.append(texts)
        self.entered.set()
        self.open.wait()
        if "poison" in texts:
            raise ValueError("poison")
        return [text.upper() for text in texts]

    async def queue(self, *requests):
        """Behind a first request, which finds the model free and so runs at once and alone."""
        tasks = [asyncio.create_task(self.batcher.submit(["first"]))]
        await asyncio.to_thread(self.entered.wait)
        tasks += [asyncio.create_task(self.batcher.submit(texts)) for texts in requests]
        await asyncio.sleep(0)
        return tasks[1:]


async def test_requests_that_arrive_meanwhile_share_a_batch_and_one_that_left_is_dropped():
    model = Gated()
    a, gone, b = await model.queue(["aa"], ["gone"], ["bbb", "c"])
    gone.cancel()
    await asyncio.wait([gone])
    model.open.set()

    assert (await a, await b) == (["AA"], ["BBB", "C"])
    assert [sorted(batch) for batch in model.batches] == [["first"], ["aa", "bbb", "c"]]


async def test_a_large_request_is_split_and_lets_others_in():
    model, texts = Gated(), [f"text{n:04}" for n in range(100)]
    large, small = await model.queue(texts, ["in a hurry"])
    model.open.set()

    assert await large == [text.upper() for text in texts]
    assert await small == ["IN A HURRY"]
    assert all(len(batch) * max(map(len, batch)) <= 40 for batch in model.batches)
    assert any("in a hurry" in batch for batch in model.batches[:4])


async def test_one_bad_text_fails_only_its_own_request():
    model = Gated()
    tasks = await model.queue(["before"], ["poison", "its kin"], ["behind"])
    model.open.set()

    before, bad, behind = await asyncio.gather(*tasks, return_exceptions=True)

    assert (before, type(bad), behind) == (["BEFORE"], ValueError, ["BEHIND"])
