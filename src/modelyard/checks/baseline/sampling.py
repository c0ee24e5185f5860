"""Takes one timed sample, with what tells a slow or busy machine from a slow model."""

import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import psutil

from modelyard.checks.baseline.comparison import level
from modelyard.core import machine
from modelyard.schemas.regression import Measurement

Sampler = Callable[[], Awaitable[float]]  # Does the work once, and returns its seconds.


def serving_pids() -> list[int]:
    """Return this process, which runs the serving code, and its replicas. Only Linux has any."""
    own = psutil.Process()
    processes = [own, *own.children(recursive=True)] if sys.platform == "linux" else []
    return [process.pid for process in processes]


async def add_sample(series: Measurement, sample: Sampler, pids: Sequence[int] = ()) -> None:
    """Append one sample, with the CPU time of `pids` and one run of the calibration task."""
    before = _cpu_clocks(pids)
    series.seconds.append(_rounded(await sample()))
    if pids:
        spent = sum(seconds - before.get(pid, 0) for pid, seconds in _cpu_clocks(pids).items())
        series.cpu_seconds.append(_rounded(spent))
    started = time.process_time()
    series.yardstick.append(_rounded(_time_calibration_task()))
    series.cpu_yardstick.append(_rounded((time.process_time() - started) / machine.cores()))
    series.value = level(series.seconds)


def _cpu_clocks(pids: Sequence[int]) -> dict[int, float]:
    clocks = {}
    for pid in pids:
        with suppress(OSError):  # It has just ended.
            # This is Linux's clock_getcpuclockid(3), which Python lacks. psutil has 10 ms ticks.
            clocks[pid] = time.clock_gettime(~pid << 3 | 2)
    return clocks


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def _time_calibration_task() -> float:
    """Time fixed arithmetic and a pass over memory on every core, to track the machine's speed."""
    threads, matrix, stream = _calibration_task()

    def work(_: int) -> None:
        for _ in range(32):
            matrix @ matrix
        stream.sum()

    started = time.perf_counter()
    list(threads.map(work, range(machine.cores())))
    return time.perf_counter() - started


@cache
def _calibration_task() -> tuple[ThreadPoolExecutor, Any, Any]:
    matrix, stream = np.ones((256, 256), np.float32), np.ones(4_000_000, np.float32)
    return ThreadPoolExecutor(machine.cores()), matrix, stream
