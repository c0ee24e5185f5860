"""Compare an entity tagger's throughput at 32 HTTP clients with BentoML's adaptive batching.

Usage: python -m benchmarks.encoder_speed [--rounds N] [--texts N] [--compared N]

It reads wikigold.conll.txt from the folder wikigold under MODELYARD_TEST_DATA.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks import harness
from modelyard.core import machine

SOURCE, BENTOML, CLIENTS = "dslim/bert-base-NER", "bentoml==1.4.40", 32
BENTO_BATCHES = (4, 32)
# The sentences after these, in the shuffled order, are for tuning and are never reported.
MAX_SENTENCES = 1000
GOAL_RATIO, GOAL_AGREEMENT = 2.5, 0.99


def sentences(count: int) -> list[str]:
    file = Path(os.environ.get("MODELYARD_TEST_DATA", ""), "wikigold", "wikigold.conll.txt")
    if not file.exists():
        sys.exit("Set MODELYARD_TEST_DATA to a folder that holds wikigold/wikigold.conll.txt.")
    lines = [line for line in file.read_text().splitlines() if "-DOCSTART-" not in line]
    groups = (group for has_words, group in groupby(lines, bool) if has_words)
    texts = [" ".join(word.split()[0] for word in group) for group in groups]
    random.Random(0).shuffle(texts)
    return texts[:count]


async def measure(
    side: str, url: str, texts: list[str], clients: int = CLIENTS
) -> tuple[float, list[Any]]:
    answers: list[Any] = [None] * len(texts)
    async with harness.session() as client:

        async def ask(number: int) -> None:
            if side.startswith("BentoML"):
                body: Any = {"texts": [texts[number]]}
                (answers[number],) = await harness.post(client, f"{url}/entities", body)
            else:
                body = {"model": side, "input": texts[number]}
                (item,) = (await harness.post(client, f"{url}/v1/entities", body))["data"]
                answers[number] = [[e["label"], e["start"], e["end"]] for e in item["entities"]]

        return await harness.rate(ask, clients, len(texts)), answers


async def compare(urls: dict[str, str], texts: list[str], rounds: int, per_round: int) -> None:
    """Time each round on new sentences. Then int8 and the faster peer tag the rest, untimed."""
    rates, answers = defaultdict(list), defaultdict(list)
    for side, url in urls.items():
        # BentoML rejects concurrent requests until it has calibrated on its first few.
        await measure(side, url, texts[-8:], clients=1)
        await measure(side, url, texts[-2 * CLIENTS :])
    for start in range(0, rounds * per_round, per_round):
        for side, url in urls.items():
            rate, found = await measure(side, url, texts[start : start + per_round])
            rates[side].append(rate)
            answers[side] += found
    peer = max(
        (s for s in urls if s.startswith("BentoML")), key=lambda s: statistics.median(rates[s])
    )
    for side in (peer, "int8"):
        answers[side] += (await measure(side, urls[side], texts[rounds * per_round :]))[1]
    harness.print_header(
        "Server", "Texts a second", "Ratio", "Ratio in each round", "Same entities"
    )
    for side, each in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(each, rates[peer], strict=True)]
        same = [a == b for a, b in zip(answers[side], answers[peer], strict=False)]
        harness.print_row(
            side,
            f"{statistics.median(each):.1f}",
            f"{statistics.median(ratios):.2f}",
            ", ".join(f"{ratio:.2f}" for ratio in ratios),
            f"{sum(same)} of {len(same)} ({statistics.mean(same):.1%})",
        )
    print(f"\nThe goal is a ratio of {GOAL_RATIO}, with {GOAL_AGREEMENT:.0%} the same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=128, help="sentences in each timed round")
    parser.add_argument("--compared", type=int, default=MAX_SENTENCES, help="sentences in all")
    flags = parser.parse_args()
    if not 0 < flags.rounds * flags.texts <= flags.compared <= MAX_SENTENCES:
        parser.error(f"--compared must be from rounds times texts to {MAX_SENTENCES}.")
    texts = sentences(flags.compared)
    print(f"{machine.hardware()}\n")
    bento = [harness.peer(BENTOML, harness.TORCH) / "bentoml", "serve", "bento_service:Tagger"]
    bento += ["--working-dir", Path(__file__).parent, "--host", "127.0.0.1", "--port", "{port}"]
    with harness.modelyard() as (server, client, _), ExitStack() as stack:
        urls = {}
        for batch in BENTO_BATCHES:
            env = {"BENTOML_DO_NOT_TRACK": "True", "BATCH": str(batch), "SOURCE": SOURCE}
            env["BENTOML_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
            peer = stack.enter_context(harness.serving(bento, **env))
            urls[f"BentoML, batches of up to {batch}"] = peer.url
        for quant in ("f32", "int8"):
            checks = harness.UNCHECKED | {"fidelity": {"enabled": True}}
            release = harness.release(client, SOURCE, name=quant, quant=quant, checks=checks)
            fidelity = release.checks["fidelity"]
            print(f"{quant}: {fidelity.metrics}, within {fidelity.limits}\n")
            urls[quant] = server.url
        asyncio.run(compare(urls, texts, flags.rounds, flags.texts))


if __name__ == "__main__":
    main()
