import json

import pytest

from tests.support.mock_server import mock_server
from tests.support.servers import UNCHECKED, running
from tests.support.sums_endpoint import SUMS, answer


@pytest.fixture(scope="module")
def endpoint():
    with mock_server(answer) as (url, sent):
        yield f"{url}/v1", sent


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    with running(tmp_path_factory.mktemp("home"), access_log=False) as server:
        yield server


@pytest.fixture
def release(yard, endpoint, name):
    """Release one of the mock endpoint's models under the test's name."""

    def release(model, *, live=False, **checks):
        keys = {"name": name, "outside": {"model": model}, "checks": UNCHECKED | checks}
        made = yard.client.release(endpoint[0], **keys)
        return yard.client.promote(made.id) if live else made

    return release


@pytest.fixture
def write_cases(tmp_path):
    def write(cases, name="eval.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(case) + "\n" for case in cases))
        return str(tmp_path / name)

    return write


@pytest.fixture
def sums(write_cases):
    return write_cases(SUMS)
