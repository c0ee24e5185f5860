import re
import shlex
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest

from tests.support.servers import eventually
from tests.support.services import free_port


def example_in(folder, language):
    """The first code block of this language in the folder's model card."""
    card = (folder / "README.md").read_bytes().decode()
    return re.search(rf"^(```+){language}\n(.*?)\n\1$", card, re.DOTALL | re.MULTILINE)[2]


@pytest.fixture
def run_example(monkeypatch):
    """Run a model card's Python example in its folder, and return the names that it defines."""

    def run(folder):
        monkeypatch.chdir(folder)
        exec(example_in(folder, "python"), names := {})
        return names

    return run


@pytest.fixture
def llama_server(llama_cpp):
    """Run a model card's llama-server command in its folder, and yield an HTTP client."""

    @contextmanager
    def serve(folder):
        program, *flags = shlex.split(example_in(folder, "sh"))
        port = free_port()
        argv = [llama_cpp / program, *flags, "--host", "127.0.0.1", "--port", str(port)]
        argv += ["--offline", "--threads", "1", "--no-warmup"]

        def is_up():
            assert process.poll() is None, "llama-server exited."
            with suppress(httpx2.TransportError):
                return http.get("/health").is_success

        with (
            subprocess.Popen(argv, cwd=folder) as process,
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
        ):
            try:
                eventually(is_up)
                yield http
            finally:
                process.kill()

    return serve
