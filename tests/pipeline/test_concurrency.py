"""Tests of what may overlap with a release, and of the hangs that a global lock caused."""

import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.batches import chats, ended, submit
from tests.support.checkpoints import edit_json
from tests.support.fake_hub import hub_running
from tests.support.servers import (
    UNCHECKED,
    engines_of,
    environment,
    eventually,
    running,
    spawned,
    statuses,
)

TIMED = UNCHECKED | {"stress": {"max_latency": 600}}
TIMED_TOKENS = 64  # Only the latency checks ask for this many, so the fake can hold just those.


@pytest.fixture
def yard(fake, tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("MODELYARD_LLAMA_SERVER", fake.program)  # A suite's cases use it too.
    with running(tmp_path / "home", access_log=False) as server:
        server.client.release(tiny(), name="live", slots=1, checks=UNCHECKED)
        yield server


@contextmanager
def live_clients(yard, count):
    stop = threading.Event()

    def keep_asking():
        while not stop.is_set():
            yard.ask("live")

    with ThreadPoolExecutor(count) as threads:
        clients = [threads.submit(keep_asking) for _ in range(count)]
        try:
            yield
        finally:
            stop.set()
    for client in clients:
        client.result()


def note_of(yard, batch):
    return yard.client.batches.show(batch).note or ""


def run_suite(yard, folder, text):
    (file := folder / "nightly.toml").write_text(text)
    (folder / "prompts.txt").write_text("Hello!\n")
    yard.client.regression.schedule("nightly", str(file), "0 3 1 1 *")
    yard.client.regression.run_now("nightly")


def result_of_suite(yard):
    return eventually(lambda: next(yard.client.regression.runs("nightly"), None))


def timed_requests(fake):
    return [each for each in fake.events("requests") if each["n_predict"] == TIMED_TOKENS]


GOLDEN_CASE = (
    '[[case]]\nname = "a"\nrelease = "live"\ngolden = {file = "prompts.txt", max_tokens = 9}\n'
)


def test_a_release_finishes_while_live_clients_starve_a_batch_of_the_only_slot(yard, fake, tiny):
    fake.behave(token_delay=0.005)
    with live_clients(yard, 4):
        batch = submit(yard.openai, chats("live", 200))
        assert eventually(lambda: "free slot on live:v1" in note_of(yard, batch))

        release = yard.client.release(tiny(), name="next", slots=2, checks=TIMED)

        assert (release.status, release.checks["stress"].verdict) == ("deployed", "passed")
        assert yard.client.batches.show(batch).status == "in_progress"
    fake.behave()
    assert ended(yard.openai, batch).request_counts.completed == 200
    assert eventually(lambda: not note_of(yard, batch))


def test_a_scheduled_suite_can_release_a_model_in_its_setup(yard, tiny, tmp_path):
    release = [sys.executable, "-m", "modelyard", "release", str(tiny()), "--name", "made"]
    release += [f"--set=checks.{name}.enabled=false" for name in ("fidelity", "safety", "profile")]

    run_suite(yard, tmp_path, f"setup = {shlex.join(release)!r}\nlimit_seconds = 60\n{GOLDEN_CASE}")

    assert result_of_suite(yard).outcome == "passed"
    assert yard.client.show("made").checks["stress"].verdict == "measured"


def test_a_batch_runs_while_a_scheduled_suite_does(yard, tmp_path):
    setup = "touch started; until [ -e finish ]; do sleep 0.05; done"
    run_suite(yard, tmp_path, f"setup = {setup!r}\n{GOLDEN_CASE}")
    eventually((tmp_path / "started").exists)

    batch = ended(yard.openai, submit(yard.openai, chats("live", 3)))

    assert batch.request_counts.completed == 3
    assert not list(yard.client.regression.runs("nightly"))
    (tmp_path / "finish").touch()
    assert result_of_suite(yard).outcome == "passed"


def test_a_batch_and_a_release_wait_for_a_suites_timing_and_say_so(yard, fake, tiny, tmp_path):
    fake.behave(hold=0, hold_only=TIMED_TOKENS)
    run_suite(yard, tmp_path, '[[case]]\nname = "a"\nrelease = "live"\nlatency = {}\n')
    eventually(lambda: timed_requests(fake))

    batch = submit(yard.openai, chats("live", 3))
    argv = [sys.executable, "-m", "modelyard", "release", tiny(), "--name", "next"]
    argv += [f"--set=checks.{name}.enabled=false" for name in UNCHECKED]
    with subprocess.Popen(
        argv, env=environment(yard.home), stderr=subprocess.PIPE, text=True
    ) as command:
        assert any("Waiting for a check of the suite nightly" in line for line in command.stderr)
        package = yard.client.show("next:v1").stages[1]
        assert (package.status, "the suite nightly" in package.detail) == ("waiting", True)
        assert eventually(lambda: "the suite nightly" in note_of(yard, batch))
        assert yard.client.batches.show(batch).request_counts.completed == 0

        fake.behave()
        command.communicate()
    assert command.returncode == 0
    assert ended(yard.openai, batch).request_counts.completed == 3
    assert result_of_suite(yard).outcome == "passed"


def test_a_releases_timing_suspends_a_suites_replica_and_its_clock(yard, fake, tiny, tmp_path):
    fake.behave(hold=0, hold_only=9)
    run_suite(yard, tmp_path, GOLDEN_CASE)
    (request,) = eventually(lambda: [r for r in fake.events("requests") if r["n_predict"] == 9])
    suites_replica = psutil.Process(request["pid"])
    fake.behave(hold=0, hold_only=TIMED_TOKENS)

    release = yard.client.release(tiny(), name="next", slots=2, checks=TIMED, wait=False)

    eventually(lambda: timed_requests(fake))
    assert eventually(lambda: suites_replica.status() == psutil.STATUS_STOPPED)
    others = [each for each in engines_of(yard.home) if each != suites_replica]
    assert {each.status() == psutil.STATUS_STOPPED for each in others} == {False}
    fake.behave()
    assert yard.client.wait(release.id).status == "deployed"
    assert result_of_suite(yard).outcome == "passed"


def test_two_releases_download_at_once(checkpoint, fake, tmp_path):
    with hub_running() as hub:
        for name in "ab":
            edit_json(checkpoint / "config.json", note=name)
            hub.push(f"owner/{name}", checkpoint)
        hub.barriers["model.safetensors"] = threading.Barrier(2, timeout=60)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hub"}
        env |= {"MODELYARD_LLAMA_SERVER": fake.program}
        with spawned(tmp_path / "home", env=env) as (_, yard):
            client = yard.client
            ids = [client.release(f"owner/{n}", checks=UNCHECKED, wait=False).id for n in "ab"]
            releases = [client.wait(id) for id in ids]

    assert [statuses(release)["fetch"] for release in releases] == ["done", "done"]
    assert not hub.barriers["model.safetensors"].broken
    assert hub.downloads.count("model.safetensors") == 2
