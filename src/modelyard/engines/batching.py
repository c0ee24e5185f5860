"""Which waiting items go into the next batch. A pure rule, apart from the loop that applies it."""

from collections.abc import Sequence
from typing import NamedTuple

_CONSIDERED = 64  # of the oldest items, so that choosing stays quick
_BATCH_SECONDS = 0.5  # about the longest that a newcomer should wait for a batch to end


class Cost(NamedTuple):
    """In tokens, where every item is padded to the longest in its batch."""

    overhead: float  # what running any batch costs, besides its tokens
    budget: int  # the most in one batch, unless one item alone is more


def fitted(small: tuple[int, float], large: tuple[int, float], most: int) -> Cost:
    """From two batches, each as its tokens and its seconds."""
    per_token = max((large[1] - small[1]) / (large[0] - small[0]), 1e-9)
    overhead = min(max(small[1] / per_token - small[0], 1), most)
    # Where the overhead is large, a batch must be long to be worth it.
    return Cost(overhead, int(min(max(_BATCH_SECONDS / per_token, 8 * overhead), most)))


def next_batch(sizes: Sequence[int], cost: Cost) -> list[int]:
    """Of the cheapest way to group them all by length, the group that holds the oldest.

    `sizes` is oldest first. The oldest always goes, so nothing starves, however long it is.
    """
    if len(set(sizes)) == 1:
        return list(range(min(len(sizes), max(cost.budget // sizes[0], 1))))
    order = sorted(range(min(len(sizes), _CONSIDERED)), key=sizes.__getitem__)
    cheapest = [(0.0, 0)]  # for the first n in order: their cost, and where their last group begins
    for end, item in enumerate(order, 1):
        size = sizes[item]
        starts = range(max(end - max(cost.budget // size, 1), 0), end)
        cheapest.append(min((cheapest[s][0] + cost.overhead + (end - s) * size, s) for s in starts))
    end = len(order)
    while 0 not in (group := order[cheapest[end][1] : end]):
        end = cheapest[end][1]
    return group


def portions(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """One request's items, like with like, in parts of about a batch each."""
    parts: list[list[int]] = []
    for item in sorted(range(len(sizes)), key=sizes.__getitem__):
        if not parts or (len(parts[-1]) + 1) * sizes[item] > budget:
            parts.append([])
        parts[-1].append(item)
    return parts
