import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.servers import UNCHECKED, running


@pytest.fixture(scope="package")
def engine(tmp_path_factory):
    return FakeEngine(tmp_path_factory.mktemp("site") / "fake")


@pytest.fixture(scope="package")
def site(engine):
    """A server with the fake engine. Tests keep apart by using models of their own."""
    settings = {"llama_server": engine.program, "access_log": False}
    with running(engine.folder.parent / "home", **settings) as yard:
        yield yard


@pytest.fixture
def release(site, engine, tiny, name):
    def release(note="", checks=(), **keys):
        checks = UNCHECKED | dict(checks)
        return site.client.release(tiny(), name=name, note=note, checks=checks, **keys)

    yield release
    engine.behave()


@pytest.fixture
def open_page(site, visit, name):
    """Sign in, as the admin or with a new key of some role, and open a path under /ui."""

    def open_page(path, role=None, **device):
        key = role and site.client.create_key(f"{name}-{role}", role).name
        page = visit(site.client.sign_in_link(key).url, **device)
        page.goto(f"{site.url}/ui/{path}")
        return page

    return open_page
