"""Pages on other origins, in a real browser."""

import json

import httpx2
import pytest
from pydantic import ValidationError

from modelyard.core.settings import Settings
from tests.support.fake_engine import FakeEngine
from tests.support.mock_server import mock_server
from tests.support.servers import HELLO, KEY, UNCHECKED, running

FETCH = """async ([url, options]) => {
    try {
        const response = await fetch(url, options);
        const headers = Object.fromEntries(response.headers);
        return {status: response.status, headers, text: await response.text()};
    } catch {
        return "blocked";
    }
}"""
WITH_KEY = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", "X-Sdk": "1"}
CHAT = json.dumps({"model": "bot", "messages": HELLO, "max_tokens": 2, "stream": True})


@pytest.fixture(scope="module")
def origins():
    """The origin that the server allows, and one that it does not."""
    with (
        mock_server(lambda _: (200, "")) as (app, _),
        mock_server(lambda _: (200, "")) as (other, _),
    ):
        yield app, other


@pytest.fixture(scope="module")
def server(origins, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cors")
    settings = {"llama_server": FakeEngine(folder / "fake").program, "cors_origins": origins[:1]}
    with running(folder / "home", access_log=False, **settings) as yard:
        yard.client.release(tiny(), name="bot", checks=UNCHECKED)
        yield yard


@pytest.fixture(scope="module")
def fetch(chromium, server, origins):
    """Return a function that calls the server from a page, in a browser that is signed in."""
    page = chromium.new_page()
    page.goto(server.client.sign_in_link().url)

    def fetch(path, origin=origins[0], **options):
        page.goto(origin)
        return page.evaluate(FETCH, [server.url + path, options])

    return fetch


def test_an_allowed_origin_reads_a_stream_and_its_headers(fetch):
    response = fetch("/v1/chat/completions", method="POST", headers=WITH_KEY, body=CHAT)

    assert response["text"].endswith("data: [DONE]\n\n")
    assert response["headers"]["x-modelyard-release"] == "bot:v1"


def test_an_allowed_origin_reads_errors(fetch):
    assert fetch("/v1/models", headers={"Authorization": "Bearer wrong"})["status"] == 401


def test_another_origin_is_blocked(fetch, origins):
    assert fetch("/v1/models", origins[1], headers=WITH_KEY) == "blocked"


@pytest.mark.parametrize("path", ["/api/releases", "/metrics", "/ui/models"])
def test_only_inference_routes_are_shared(fetch, path):
    assert fetch(path, headers=WITH_KEY) == "blocked"


def test_the_session_cookie_works_only_on_the_servers_own_origin(fetch, server):
    assert fetch("/v1/models", f"{server.url}/healthz", credentials="include")["status"] == 200
    assert fetch("/v1/models", credentials="include") == "blocked"


def test_no_origin_is_allowed_by_default(yard):
    asks = {"Origin": "https://app.example.com", "Access-Control-Request-Method": "POST"}

    preflight = httpx2.options(f"{yard.url}/v1/chat/completions", headers=asks)

    assert "access-control-allow-origin" not in preflight.headers


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("https://App.example.com/", "https://app.example.com"),
        ("https://app.example.com:443", "https://app.example.com"),
        ("http://localhost:8080", "http://localhost:8080"),
        ("*", "*"),
    ],
)
def test_an_origin_is_read_as_a_browser_sends_it(written, sent):
    assert Settings(cors_origins=[written]).cors_origins == [sent]


@pytest.mark.parametrize("origin", ["example.com", "https://*.example.com", "http://a/app", "null"])
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(ValidationError, match="cors_origins"):
        Settings(cors_origins=[origin])
