"""Measurements that are too long or too noisy to be tests. `make bench` runs them."""

import os

from modelyard.domain.telemetry import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)
