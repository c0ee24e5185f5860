"""A neighbor on the same cores, whose load varies as its seed dictates."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

_DUTY_CYCLES = 0, 0.25, 0.5, 1
_PHASE_SECONDS, _BURST_SECONDS = (2, 15), (0.02, 0.2)


@contextmanager
def background_load(processes: int, seed: int, seconds: float) -> Iterator[None]:
    """Run the neighbors. They end by themselves after `seconds`, even if this process is killed."""
    with ExitStack() as stack:
        for index in range(processes):
            argv = [sys.executable, "-P", __file__, f"{seed}-{index}", str(seconds)]
            stack.callback(stack.enter_context(subprocess.Popen(argv)).kill)
        yield


def _work(chance: random.Random, deadline: float) -> None:
    """Keep one duty cycle for each phase, in bursts of arithmetic and passes over memory."""
    matrix, stream = np.ones((256, 256), np.float32), np.ones(8_000_000, np.float32)
    while time.monotonic() < deadline:
        duty = chance.choice(_DUTY_CYCLES)
        phase_end = time.monotonic() + chance.uniform(*_PHASE_SECONDS)
        burst = chance.uniform(*_BURST_SECONDS)
        while time.monotonic() < phase_end:
            burst_end = time.monotonic() + burst * duty
            while time.monotonic() < burst_end:
                matrix @ matrix
                stream.sum()
            time.sleep(burst * (1 - duty))


if __name__ == "__main__":
    _work(random.Random(sys.argv[1]), time.monotonic() + float(sys.argv[2]))
