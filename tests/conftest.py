import gc
import logging
import os

import hypothesis
import pytest

from modelyard.core.interpreter import collect_garbage_rarely
from modelyard.core.telemetry import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)
# Tests run side by side, where threads that spin while they wait would starve each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
collect_garbage_rarely()
# pytest would give this logger a handler, and torch would then trace every export, which is slow.
logging.getLogger("torch.__trace").addHandler = lambda handler: None

hypothesis.settings.register_profile(
    "untimed", deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("untimed")

pytest_plugins = [
    f"tests.support.{name}"
    for name in ("cores", "guards", "fixtures", "descriptions", "browser", "services", "cluster")
]


@pytest.hookimpl(trylast=True)  # after `-m` has left tests out
def pytest_collection_modifyitems(items):
    """The longest tests go first, so that the workers end together, and get more time."""
    longest = "real", "faults", "pipeline", "upgrades", "web"
    long_files = set()
    for item in items:
        if any(map(item.get_closest_marker, ("soak", "large", "clients", "vllm"))):
            item.add_marker(pytest.mark.timeout(7200), append=False)
            long_files.add(item.path)
    items.sort(key=lambda item: (item.path not in long_files, item.path.parent.name not in longest))


def pytest_collection_finish():
    """What the tests have imported lives until the end, so no collection needs to scan it."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a missing part is a failure. Only data from outside the project may be absent."""
    report = yield
    strict = os.environ.get("MODELYARD_TEST_NO_SKIPS")
    if strict and report.skipped and "outside_data" not in item.fixturenames:
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report
