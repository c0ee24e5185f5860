"""The snippets for the clients that are installed with the tests."""

import sys

import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.servers import UNCHECKED, running


@pytest.fixture(scope="module")
def yard(tiny, tmp_path_factory):
    engine = FakeEngine((folder := tmp_path_factory.mktemp("sdks")) / "fake")
    engine.behave(pieces=["Hello", " there."])
    with running(folder / "home", llama_server=engine.program, access_log=False) as yard:
        yard.client.release(tiny(), name="support-bot", checks=UNCHECKED)
        yield yard


@pytest.mark.parametrize(
    ("client", "expected", "times"),
    [
        ("OpenAI's SDK", "Hello there.", 2),
        ("Anthropic's SDK", "Hello there.", 1),
        ("Modelyard's client", "Where is my order?", 1),
    ],
)
def test_the_snippet_prints_its_replies(client, expected, times, snippets, run):
    lines = run(sys.executable, "-c", snippets[client]).splitlines()

    assert [expected in line for line in lines] == [True] * times
