import os

import pytest

from modelyard.domain.telemetry import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)

pytest_plugins = ["tests.support.fixtures"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a missing part is a failure. Only data from outside the project may be absent."""
    report = yield
    strict = os.environ.get("MODELYARD_TEST_NO_SKIPS")
    if strict and report.skipped and "outside_data" not in item.fixturenames:
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report
