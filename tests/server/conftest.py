import pytest

from tests.support import checkpoints
from tests.support.dialects import scripted_server


@pytest.fixture(scope="session")
def long_checkpoint(tmp_path_factory):
    """A tiny Llama whose context holds a chat with tools."""
    source = checkpoints.write("llama", tmp_path_factory.mktemp("long") / "llama")
    checkpoints.edit_json(source / "config.json", max_position_embeddings=1024)
    return source


@pytest.fixture(scope="session")
def _scripted(long_checkpoint, tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted"), long_checkpoint) as yard:
        yield yard


@pytest.fixture
def scripted(_scripted):
    """A server whose model `bot` writes what `engine.behave(pieces=...)` says."""
    _scripted.engine.behave()
    return _scripted
