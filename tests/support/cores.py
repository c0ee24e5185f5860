"""Shares the cores among the tests that run side by side.

An engine's threads spin while they wait for each other. If other tests hold some of the cores, that
costs more than the work does on a tiny model. So each worker keeps to half of the cores.
"""

import os

import pytest

_ALL = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
_WORKER = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
_HALF = _ALL[int(_WORKER) % 2 :: 2] if _WORKER and len(_ALL) > 1 else []

if _HALF:
    os.sched_setaffinity(0, _HALF)


@pytest.fixture(scope="module")
def every_core():
    """Give all the cores to the processes that the module's tests start."""
    if _HALF:
        os.sched_setaffinity(0, _ALL)
    yield
    if _HALF:
        os.sched_setaffinity(0, _HALF)
