"""Starts a replica of the judge."""

import asyncio
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from modelyard.engines.batcher import Batcher
from modelyard.engines.batching import Cost
from modelyard.engines.judge import WORDS_ALONE
from modelyard.engines.judge.features import Embedder
from modelyard.engines.judge.scoring import Scorer, worst
from modelyard.engines.replica_server import Predict, serve_predictions


async def start(folder: Path, threads: int) -> Predict:
    scorer = Scorer(None if folder.name == WORDS_ALONE else Embedder(folder, threads))
    scorer.score(["This warms it up."])
    batcher = Batcher(scorer.score, lambda part: 1, Cost(overhead=1, budget=16))

    async def predict(texts: list[str], headers: Mapping[str, str]) -> list[dict[str, float]]:
        split = await asyncio.to_thread(lambda: [scorer.parts(text) for text in texts])
        scores = iter(await batcher.submit([part for parts in split for part in parts]))
        return [worst(list(islice(scores, len(parts)))) for parts in split]

    return predict


if __name__ == "__main__":
    serve_predictions(start)
