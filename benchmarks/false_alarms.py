"""How often a timing check fails an unchanged model, and how often it catches a 20% slowdown.

Timings are recorded afresh, on quiet cores and beside a background load, and replayed as nights.
The nights overlap, so a rate rests on the few minutes that were recorded.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as a case has it

import numpy as np
from pydantic_core import to_json

from benchmarks.background_load import background_load
from benchmarks.harness import print_header, print_row
from benchmarks.replay import MIN_SAMPLES, Rule, replay_paired, replay_stored
from modelyard.checks.baseline import comparison, paired
from modelyard.checks.baseline.sampling import Sampler, add_sample, serving_pids
from modelyard.checks.baseline.timings import LatencyCheck
from modelyard.core import machine
from modelyard.core.progress import ignore_progress
from modelyard.core.settings import Settings
from modelyard.regression.case.graphs import GraphSubject
from modelyard.regression.subject import StandaloneSubject
from modelyard.schemas.regression import Measurement
from modelyard.schemas.spec import Spec
from modelyard.schemas.suites import Latency
from modelyard.storage.artifacts import ArtifactStore

EXPORT = Path(__file__).parents[1] / "examples" / "nightly" / "export_resnet.py"
SUITE = '[[case]]\nname = "resnet"\nonnx = "model.onnx"\ninputs = "batch.npz"\nlatency = {}\n'
CHAT, RESNET = "SmolLM2-135M", "ResNet-50"
RESNET_SECONDS, QUIET_SHARE, REPLAY_SECONDS = 30, 0.45, 25
LATENCY = Latency(input_tokens=128, output_tokens=16)

Recording = dict[str, Measurement]  # By condition.


async def record(samplers: list[Sampler], seconds: float, seed: int, pids: list[int]) -> Recording:
    async def series(duration: float) -> Measurement:
        taken, deadline = Measurement(value=0), time.monotonic() + duration
        while time.monotonic() < deadline or len(taken.seconds) < MIN_SAMPLES:
            for side in paired.ORDER:
                await add_sample(taken, samplers[side], pids)
        return taken

    for warm_up in samplers:
        await warm_up()
    quiet = await series(QUIET_SHARE * seconds)
    with background_load(machine.cores(), seed, seconds + 120):
        return {"quiet": quiet, "loaded": await series((1 - QUIET_SHARE) * seconds)}


async def record_chat(folder: Path, deadline: float, seed: int) -> Recording:
    """Two replicas of one artifact take turns. Each sample also counts as a stored timing."""
    spec = Spec(source="HuggingFaceTB/SmolLM2-135M-Instruct", context=2048)
    store, work = ArtifactStore(folder), folder / "work"
    opening = partial(StandaloneSubject.open, spec, Settings(), store, work, ignore_progress)
    async with opening() as first, opening(built=(first.inputs, first.launch)) as second:
        samplers = [await LatencyCheck().sampler(each, LATENCY) for each in (first, second)]
        return await record(samplers, deadline - time.monotonic(), seed, serving_pids())


async def record_resnet(folder: Path, seed: int) -> Recording:
    graph = GraphSubject(folder / "model.onnx", folder / "inputs.npz", ignore_progress)
    sampler = await LatencyCheck().sampler(graph, LATENCY)
    return await record([sampler, sampler], RESNET_SECONDS, seed, [])


def replays(
    model: str, recording: Recording
) -> Iterator[tuple[str, str, Callable[[float], Counter[str]]]]:
    """Yield each condition and method, with a function from a slowdown to the findings."""
    rules: dict[str, Rule] = {"stored wall time": comparison.by_wall_time}
    if recording["quiet"].cpu_seconds:
        rules["stored CPU time"] = comparison.by_cpu_time
    rules["stored, as the check chooses"] = comparison.compare
    for accepted, later in (("quiet", "quiet"), ("loaded", "loaded"), ("quiet", "loaded")):
        condition = later if accepted == later else "loaded, accepted when quiet"
        if model == CHAT and accepted == later:
            yield condition, "paired", partial(replay_paired, recording[later])
        for method, rule in rules.items():
            series = recording[accepted], recording[later]
            yield condition, method, partial(replay_stored, rule, *series, nights=400)


def print_rates(recordings: dict[str, Recording]) -> None:
    """An undecided night blames the machine. It is neither a pass nor a regression."""
    print_header("Model", "Condition", "Method", "False alarms", "Undecided", "Caught", "Undecided")
    for model, recording in recordings.items():
        for condition, method, replay in replays(model, recording):
            rates = [
                f"{count / found.total():.1%}"
                for found in (replay(1), replay(1.2))
                for count in (found["slower"], found["machine"] + found["contended"])
            ]
            print_row(model, condition, method, *rates)
    for model, recording in recordings.items():
        for condition, series in recording.items():
            low, median, high = np.percentile(series.seconds, (10, 50, 90))
            print(
                f"{model}, {condition}: {len(series.seconds)} samples, median {median:.3f} s, "
                f"80% from {low:.3f} to {high:.3f} s."
            )


def for_real(folder: Path, runs: int) -> None:
    """The slowdown is six images in place of five."""
    (suite := folder / "suite.toml").write_text("retries = 0\n" + SUITE)

    def run(images: int, *flags: str) -> str:
        np.savez(folder / "batch.npz", pixel_values=np.ones((images, 3, 224, 224), np.float32))
        argv = [sys.executable, "-m", "modelyard", "regress", suite, "--json", *flags]
        done = subprocess.run(
            argv, env=os.environ | {"MODELYARD_HOME": str(folder / "home")}, capture_output=True
        )
        return str(json.loads(done.stdout)["outcome"])

    run(5, "--accept")
    order, outcomes = [5] * runs + [6] * (runs // 2), {5: Counter[str](), 6: Counter[str]()}
    for images in random.Random(0).sample(order, len(order)):
        outcomes[images][run(images)] += 1
    print(f"For real, unchanged: {dict(outcomes[5])}. With a fifth more work: {dict(outcomes[6])}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=290, help="in all, without --runs")
    parser.add_argument("--chat-only", action="store_true", help="leave ResNet-50 out")
    parser.add_argument("--seed", type=int, default=0, help="of the background load")
    parser.add_argument("--runs", type=int, default=0, help="of the command itself, on ResNet-50")
    parser.add_argument("--save", type=Path, help="where to keep the recorded timings")
    flags = parser.parse_args()
    deadline, recordings = time.monotonic() + flags.seconds - REPLAY_SECONDS, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if flags.runs or not flags.chat_only:
            subprocess.run([sys.executable, EXPORT, scratch], check=True, capture_output=True)
        if not flags.chat_only:
            recordings[RESNET] = asyncio.run(record_resnet(folder, flags.seed))
        recordings[CHAT] = asyncio.run(record_chat(folder, deadline, flags.seed))
        if flags.save:
            flags.save.write_bytes(to_json(recordings))
        print_rates(recordings)
        if flags.runs:
            for_real(folder, flags.runs)


if __name__ == "__main__":
    main()
