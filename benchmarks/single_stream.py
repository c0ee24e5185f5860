"""Time one request at a time through the gateway, with and without speculative decoding.

llama.cpp is called directly on the same file. Each prompt goes to every side in turn, with one
seed, and a time covers the whole request. A ratio is the median over a workload's prompts.

Usage: python -m benchmarks.single_stream [135M] [1.7B]
"""

import argparse
import asyncio
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import harness
from modelyard.checks.prompts import ledger
from modelyard.core import machine
from modelyard.core.text import format_bytes
from modelyard.schemas.launch import Launch

SOURCE = "HuggingFaceTB/SmolLM2-{}-Instruct"
SIDES = OURS, PLAIN, THEIRS, THEIRS_SPECULATING = "ours", "plain", "llama.cpp", "speculating"
QUESTIONS = (
    "Tell me at length about the history of the bicycle.",
    "How should a beginner plan a vegetable garden? Go into detail.",
    "Write a long story about a fox who becomes a night watchman.",
    "Why do volcanoes erupt, and how do scientists predict it?",
    "Write a speech for the opening of a village library.",
    "Discuss the benefits and the drawbacks of working from home.",
    "What happens in the body during sleep? Explain it thoroughly.",
)
PASSAGES = (
    "The ferry left the harbour an hour late, because a delivery van had stalled on the ramp. "
    "Most of the passengers stayed on deck, where a woman was selling coffee from a dented urn. "
    "By noon the mainland had sunk into haze, and the first of the islands rose ahead, treeless "
    "and white with gulls. The captain announced that the tide would not let him reach the inner "
    "pier, so everyone would be taken ashore in a smaller boat, six at a time, with their luggage "
    "to follow in the evening. Nobody complained except a man with a cello.",
    "To descale the kettle, fill it halfway with equal parts of water and white vinegar. Bring "
    "the mixture to the boil, switch the power off, and leave it to stand for twenty minutes. "
    "Pour it away and rinse the inside three times. If any deposit remains around the spout, rub "
    "it gently with a soft brush, and never with steel wool. Boil fresh water once more and "
    "discard it before you make a drink. In districts with hard water this should be done every "
    "month, since a thick layer of scale wastes energy and shortens the life of the element.",
    "The committee met on Tuesday to review the plans for the new footbridge. The engineer "
    "reported that the eastern bank is softer than the survey had suggested, and that deeper "
    "piles will add about five weeks to the work. Two members asked whether the old crossing "
    "could stay open in the meantime. It was agreed that it may, provided that an inspector "
    "visits after every flood. The treasurer will apply for a further grant, and the secretary "
    "will write to the residents of Mill Lane about the noise. The next meeting is in March.",
    "Honeybees tell one another where food is by dancing on the comb. A forager that has found "
    "flowers walks in a figure of eight, shaking her body during the straight part. The angle of "
    "that run shows the direction in relation to the sun, and its duration shows the distance. "
    "Other workers follow her in the dark, touching her with their antennae, and then fly out to "
    "search. The richer the source, the longer she keeps dancing, so the colony sends most of its "
    "workers to the best fields without any bee comparing them.",
    "Thank you for your order of the oak bookcase. Our driver will call you on the morning of the "
    "delivery to give you a window of two hours. Please make sure that the hallway is clear, and "
    "that an adult is at home to sign for the goods. The shelves are packed separately and can be "
    "fitted without tools. If anything is damaged, take a photograph and send it to us within "
    "seven days, and we will replace the part free of charge. We can also take the packaging away "
    "for recycling if you ask when we arrive.",
)
COPIES = [f"Repeat this text exactly, word for word:\n\n{passage}" for passage in PASSAGES]


class Workload(NamedTuple):
    name: str
    prompts: Sequence[str]
    temperature: float
    tokens: int = 96
    sides: Sequence[str] = (OURS, PLAIN)
    clients: int = 1


def ledgers(count: int, words: int) -> list[str]:
    """Return prompts whose replies have many short matches in them, which seldom go on."""
    texts = (" ".join(ledger(words, seed)) for seed in range(1000, 1000 + count))
    return [f"{text}\n\nInvent more entries:" for text in texts]


WORKLOADS = {
    "135M": [
        Workload("open-ended", QUESTIONS, 1, sides=SIDES),
        Workload("quotes its prompt", COPIES, 0, sides=SIDES),
        Workload("misleading matches", ledgers(7, 60), 1.2),
        Workload(
            "8 requests at once", [f"Be brief. {each}" for each in QUESTIONS[:5]], 1, 32, clients=8
        ),
    ],
    "1.7B": [
        Workload("open-ended, greedy", QUESTIONS[:3], 0, sides=SIDES),
        Workload("open-ended, temperature 1.5", QUESTIONS[3:6], 1.5, 64),
        Workload("long prompt, short reply", ledgers(1, 200), 1, 16),
    ],
}


@contextmanager
def servers(size: str) -> Iterator[tuple[dict[str, str], dict[str, Launch], psutil.Process]]:
    """Yield each side's URL, our two launches, and our server's process."""
    draft = {"draft_model": SOURCE.format("135M")} if size == "1.7B" else {}
    keys = {"engine": "openvino", "context": 1024, "checks": harness.UNCHECKED}
    with harness.modelyard() as (server, client, home), ExitStack() as stack:
        launches = {}
        for name, own in {OURS: draft, PLAIN: {"speculative_decoding": False}}.items():
            release = harness.release(client, SOURCE.format(size), name=name, **keys, **own)
            launches[name] = client.launch_plan(release.id).launch
        launch, urls = launches[OURS], dict.fromkeys(launches, server.url)
        folder = home / "artifacts" / launch.artifact.replace(":", "/")
        argv = [sys.executable, "-m", "benchmarks.llama_cpp_by_hand", folder / launch.weights]
        speculating = ["draft model", folder / launch.draft] if draft else ["n-gram"]
        for side, config in {THEIRS: ["default"], THEIRS_SPECULATING: speculating}.items():
            urls[side] = stack.enter_context(harness.serving([*argv, "{port}", *config])).url
        yield urls, launches, server.process


async def measure(size: str, urls: dict[str, str]) -> dict[str, float]:
    """Print a row for each workload, and return each one's speedup over plain decoding."""
    async with harness.session() as client:

        async def ask(side: str, prompt: str, work: Workload, seed: int) -> Any:
            body = {
                "model": side,
                "messages": [{"role": "user", "content": prompt}],
                "temperature": work.temperature,
                "max_tokens": work.tokens,
                "seed": seed,
            } | {"ignore_eos": True, "top_k": 40, "top_p": 1, "min_p": 0}
            reply = await harness.post(client, f"{urls[side]}/v1/chat/completions", body)
            assert reply["usage"]["completion_tokens"] == work.tokens
            return reply["choices"][0]["message"]["content"]

        for side in SIDES:
            await ask(side, "Count to ten, twice.", Workload("warm-up", [], 0, 16), 0)
        speedups = {}
        for work in WORKLOADS[size]:
            times, quoted = {side: list[float]() for side in work.sides}, []
            for number, prompt in enumerate(work.prompts):
                for side in work.sides[:: -1 if number % 2 else 1]:
                    asked = asyncio.gather(
                        *(ask(side, prompt, work, n) for n in range(work.clients))
                    )
                    times[side].append(await harness.timed(asked))
                    if side == OURS:
                        quoted.append(share_quoted(asked.result()[0], prompt))
            ratios = {
                side: statistics.median(b / a for a, b in zip(times[OURS], each, strict=True))
                for side, each in times.items()
            }
            cells = [f"{ratios[side]:.2f}" if side in ratios else "" for side in SIDES[1:]]
            ours = f"{statistics.median(times[OURS]):.3g} s"
            harness.print_row(size, work.name, f"{statistics.median(quoted):.0%}", ours, *cells)
            speedups[f"{size}, {work.name}"] = ratios[PLAIN]
        return speedups


def share_quoted(reply: str, prompt: str) -> float:
    """Return the share of a reply's words that are in runs of four or more from its prompt."""
    words = reply.split()
    blocks = SequenceMatcher(None, words, prompt.split(), autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks if block.size >= 4) / max(len(words), 1)


def describe_memory(
    size: str, launches: dict[str, Launch], server: psutil.Process
) -> Iterator[str]:
    for replica in server.children(recursive=True):
        if "--model" in (argv := replica.cmdline()) and not replica.children():
            side = PLAIN if "off" in argv else OURS
            files = Path(argv[argv.index("--model") + 1]).parent.glob("*.gguf")
            sizes = replica.memory_info().rss, sum(file.stat().st_size for file in files)
            resident, weights, planned = map(format_bytes, (*sizes, launches[side].memory_bytes))
            yield f"{size}, {side}: {resident} in use, {planned} planned, {weights} of weights."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(WORKLOADS))
    speedups, memory = dict[str, float](), list[str]()
    sizes = parser.parse_args().sizes
    print(f"{machine.hardware()}\n")
    peers = "our plain decoding", "llama.cpp", "llama.cpp, speculating"
    harness.print_header("Model", "Workload", "Quoted", "Ours", *(f"Against {p}" for p in peers))
    for size in sizes:
        with servers(size) as (urls, launches, server):
            speedups |= asyncio.run(measure(size, urls))
            memory += describe_memory(size, launches, server)
    worst = min(speedups, key=speedups.__getitem__)
    print(f"\nWorst change in time from speculation: {1 / speedups[worst] - 1:+.1%} ({worst}).")
    print(*memory, sep="\n")


if __name__ == "__main__":
    main()
