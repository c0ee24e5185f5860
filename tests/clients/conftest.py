"""Other people's clients, each installed apart from Modelyard and with its telemetry off."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.fixtures import ROOT
from tests.support.servers import KEY
from tests.support.services import install_programs

PYTHON_CLIENTS = (
    "langchain-anthropic==1.9.3",
    "langchain-openai==1.8.11",
    "lm-eval[api]==0.4.13",
    "transformers==5.27.1",
)
NODE_CLIENTS = "ai@7.1.5", "@ai-sdk/anthropic@4.0.119", "@ai-sdk/openai@4.0.133", "zod@4.6.7"
QUIET = {
    "HF_DATASETS_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
}
FOLDER = ROOT / ".tools" / "clients"


@pytest.fixture(scope="session")
def programs():
    """The folder whose `bin` has Python with its clients, and which has the node_modules."""
    node, uv = install_programs("node", ["nodejs 24.*"]), Path(sys.executable).with_name("uv")
    env = os.environ | QUIET | {"PATH": f"{node}{os.pathsep}{os.environ['PATH']}"}
    npm = "npm", "install", "--prefix", FOLDER, "--no-audit", "--no-fund", "--ignore-scripts"
    with FileLock(FOLDER.with_suffix(".lock")):
        for argv in (
            [uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, FOLDER],
            [uv, "pip", "install", "--quiet", "--python", FOLDER, *PYTHON_CLIENTS],
            [*npm, *NODE_CLIENTS],
        ):
            subprocess.run(argv, env=env, check=True)
    return FOLDER / "bin", node


@pytest.fixture
def run(yard, tmp_path):
    """Return a function that runs a program against the server, and returns what it prints."""

    def run(*argv, path=(), input=None):
        env = os.environ | QUIET | {"MODELYARD_URL": yard.url, "MODELYARD_API_KEY": KEY}
        env["PATH"] = os.pathsep.join(map(str, (*path, env["PATH"])))
        env["HF_DATASETS_CACHE"] = str(tmp_path / "datasets")
        folder = FOLDER if path else tmp_path
        done = subprocess.run(
            argv, input=input, env=env, cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def snippets():
    """The first code block under each heading of the clients page."""
    page = (ROOT / "docs" / "clients.md").read_text()
    return dict(re.findall(r"^## ([^\n]+)\n(?:(?!^## ).)*?```\w+\n(.*?)```", page, re.S | re.M))
