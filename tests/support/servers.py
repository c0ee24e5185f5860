"""Servers and commands for tests."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import openai
import psutil
import pytest

from modelyard.client.discovery import running_server
from modelyard.client.for_commands import CommandClient
from modelyard.core.settings import Settings
from modelyard.server.process import Server

KEY = "test-admin-key"
OFF = {"enabled": False}
ROUNDED = {"method": "none"}  # As `calibration`, where that is not the subject.
UNCHECKED = dict.fromkeys(("fidelity", "stress", "sanity", "safety", "profile"), OFF)
BRIEFLY = (
    "--engine",
    "llamacpp",
    *(f"--set=checks.{c}.enabled=false" for c in ("sanity", "safety", "profile")),
)
HELLO = [{"role": "user", "content": "Hello!"}]


class BriefClient(CommandClient):
    """A client that turns off the slower checks and the engine benchmark, unless a test asks."""

    def release(self, source, **keys):
        keys["checks"] = {"sanity": OFF, "safety": OFF, "profile": OFF} | keys.get("checks", {})
        is_decoder = (Path(source) / "generation_config.json").exists()
        return super().release(source, **({"engine": "llamacpp"} if is_decoder else {}) | keys)

    def variants(self, source, name, count, **keys):
        """The ids of unchecked releases that share a replica and differ in their reply's length."""
        sweep = {"generation.max_tokens": list(range(4, 4 + count))}
        made = self.sweep(
            source, name=name, engine="llamacpp", checks=UNCHECKED, sweep=sweep, **keys
        )
        return [release.id for release in made]

    def prefer(self, winner, loser, times=1, prompt="Hello!"):
        """Battles between two named releases, voted by a reply's length, which tells them apart."""
        words = self.show(winner).spec["generation"]["max_tokens"]
        for _ in range(times):
            messages = [{"role": "user", "content": prompt}]
            battle = self.arena.battle(winner.partition(":")[0], messages, releases=(winner, loser))
            is_left = len(battle.left.content.split()) == words
            self.arena.vote(battle.id, "left" if is_left else "right")


class Yard:
    def __init__(self, url, home):
        self.url, self.home = url, home
        self.client = BriefClient(url, KEY)
        self.openai = self.openai_for(KEY)
        self.http = httpx2.Client(
            base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60
        )

    def openai_for(self, key):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def ask(self, model, **request):
        return self.openai.chat.completions.create(
            **{"model": model, "messages": HELLO, "max_tokens": 8} | request
        )

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def served_by(self, model):
        request = {"model": model, "messages": HELLO, "max_tokens": 1}
        return (
            self.http.post("/v1/chat/completions", json=request)
            .raise_for_status()
            .headers["x-modelyard-release"]
        )

    def engines(self, release):
        digest = release.artifact.digest.removeprefix("sha256:")
        return engines_of(self.home / "artifacts" / "sha256" / digest)

    def run(self, *arguments, **options):
        return modelyard(*arguments, home=self.home, **options)


@contextmanager
def running(home, **settings):
    """A server on a thread of this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MODELYARD_HOME")
        settings = Settings(home=home, api_key=KEY, **settings)
    with Server(settings, port=0) as server:
        yield Yard(server.url, home)


@contextmanager
def spawned(home, *command, env=None):
    """A server in a process of its own."""
    argv = [sys.executable, *map(str, command or ("-m", "modelyard", "serve", "--port", "0"))]
    with subprocess.Popen(argv, env=environment(home, env)) as process:
        try:
            server = eventually(lambda: server_in(home))
            yield process, Yard(server.url, home)
        finally:
            process.terminate()


def server_in(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELYARD_HOME", str(home))
        return running_server(Settings())


def environment(home, changes=None):
    merged = os.environ | {"MODELYARD_HOME": str(home), "MODELYARD_API_KEY": KEY} | (changes or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def modelyard(*arguments, home, env=None, **options):
    argv = [sys.executable, "-m", "modelyard", *map(str, arguments)]
    options.setdefault("input", "")
    done = subprocess.run(
        argv, env=environment(home, env), capture_output=True, text=True, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    done.json = json.loads(done.stdout) if "--json" in argv else None
    return done


def eventually(condition, seconds=90):
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "The condition never held."
        time.sleep(min(0.02 + waited / 20, 0.3))  # Asking often takes the cores from the work.
    return result


def processes_naming(text):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(str(text) in word for word in process.cmdline()):
                found.append(process)
    return found


def engines_of(text):
    """Replicas themselves, without their tethers."""
    found = []
    for process in processes_naming(text):
        with suppress(psutil.Error):
            words = " ".join(process.cmdline())
            if "--port" in words and "tether.py" not in words:
                found.append(process)
    return found


STAGES = ["fetch", "package", "store", "tune", "verify", "deploy"]
STAGES += ["eval", "sanity", "promote"]
LATER_STAGES = ["stress", "safety", "profile"]


def statuses(release):
    return {stage.name: stage.status for stage in release.stages}
