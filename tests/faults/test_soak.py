"""Releases, traffic, votes and batches, while things are killed and the disk is filled.

The seed, from MODELYARD_TEST_SEED, fixes the faults and the users' choices, but not their timing.
"""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress

import httpx2
import psutil
import pytest

from modelyard.core import processes
from modelyard.core.files import sha256_of
from modelyard.storage.artifacts import ArtifactStore
from tests.faults.disk import Disk
from tests.faults.users import LINES, Users
from tests.support.batches import ended, lines_of
from tests.support.invariants import assert_invariants
from tests.support.servers import HELLO, UNCHECKED, Yard, engines_of, environment, eventually
from tests.support.services import free_port

# What a user may be told while it lasts. An `internal_error` is not among them.
EXCUSES = {"server_unreachable", "unavailable", "engine_failed", "does_not_fit", "overloaded"}


class Victim:
    """A server on a small disk, and what can be done to it."""

    def __init__(self, disk, log, checkpoint):
        self.disk, self.log, self.checkpoint, self._port = disk, log, checkpoint, free_port()
        self.yard = Yard(f"http://127.0.0.1:{self._port}", disk.folder / "home")
        self.process = None

    def start(self):
        argv = [*self.disk.enter, sys.executable, "-m", "modelyard", "serve", "--port", self._port]
        env = environment(self.yard.home, {"MODELYARD_ACCESS_LOG": 0, "MODELYARD_UNIT_REQUESTS": 8})
        with self.log.open("a") as log:
            self.process = psutil.Popen(list(map(str, argv)), env=env, stdout=log, stderr=log)

        def answers():
            with suppress(httpx2.HTTPError):
                return self.yard.http.get("/healthz", timeout=1).is_success

        eventually(lambda: self.process.poll() is not None or answers())
        assert self.process.poll() is None, self.log.read_text()[-2000:]

    def children(self, word):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if word in (argv := child.cmdline()) and "tether.py" not in " ".join(argv):
                    found.append(child)
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()

    def kill_server(self, chance):
        self.kill()
        self.start()

    def kill_replica(self, chance):
        self._kill_one(chance, "--port")

    def kill_job(self, chance):
        self._kill_one(chance, "modelyard.jobs")

    def kill_helper(self, chance):
        self._kill_one(chance, "modelyard.core.isolation")

    def damage_weights(self, chance):
        """Zero part of the live model's weights. No request is served until they are rebuilt."""
        digest = self.yard.client.show("steady").artifact.digest
        folder = ArtifactStore(self.disk.seen / "home" / "artifacts").folder(digest)
        sound = (weights := next(folder.glob("*.gguf"))).read_bytes()
        with weights.open("r+b") as file:
            file.seek(len(sound) // 2)
            file.write(bytes(1000))
        request = {"model": "steady", "messages": HELLO}

        def is_refused_or_rebuilt():
            """A user's release of the same checkpoint may rebuild the weights first."""
            reply = self.yard.http.post("/v1/chat/completions", json=request)
            with suppress(FileNotFoundError):
                return "damaged" in reply.text or weights.read_bytes() == sound

        eventually(is_refused_or_rebuilt)
        repair = {"name": "repair", "note": str(chance.random()), "checks": UNCHECKED}
        self.yard.client.teardown(self.yard.client.release(self.checkpoint, **repair).id)
        assert weights.read_bytes() == sound

    def fill_disk(self, chance):
        deadline = time.monotonic() + chance.uniform(1, 4)
        while time.monotonic() < deadline:
            self.disk.fill()
            time.sleep(0.05)
        self.disk.free()

    def restart_on_a_full_disk(self, chance):
        self.disk.fill()
        self.kill()
        self.start()
        self.disk.free()
        self.kill_server(chance)  # so that it has its reserve again

    def _kill_one(self, chance, word):
        draw = chance.random()

        def killed():
            with suppress(psutil.NoSuchProcess):
                if found := self.children(word):
                    found[int(draw * len(found))].kill()
                    return True
            return False

        try:
            eventually(killed, 180)
        except AssertionError:
            pytest.fail(f"No {word} came. The newest release: {next(self.yard.client.releases())}")


@pytest.fixture
def victim(tmp_path, tiny):
    with closing(Disk(tmp_path / "disk", 200)) as disk:
        victim = Victim(disk, tmp_path / "log", tiny())
        victim.start()
        try:
            yield victim
        finally:
            with suppress(psutil.NoSuchProcess):
                victim.process.terminate()
            victim.process.wait()


def stray_files(victim, checkpoint):
    home, yard = victim.disk.seen / "home", victim.yard
    store = ArtifactStore(home / "artifacts")
    wanted = {home / name for name in ("server.lock", "server.json", "reserve")}
    wanted |= {home / f"modelyard.db{end}" for end in ("", "-wal", "-shm")}
    wanted |= {store.files.fetch(file.id) for file in yard.openai.files.list()}
    wanted |= {store.uploads.fetch(sha256_of(file)) for file in checkpoint.iterdir()}
    for digest in {each.artifact.digest for each in yard.client.releases(status="deployed")}:
        assert store.is_intact(digest)
        names = ["manifest.json", *(file.name for file in store.manifest(digest).files)]
        wanted |= {store.folder(digest) / name for name in names}
    wanted |= set((store.root / "checksums").glob("*"))
    return {path for path in home.rglob("*") if path.is_file()} - wanted


@pytest.mark.slow
def test_gc_makes_room_on_a_full_disk_with_no_server_running(victim, tiny):
    client = victim.yard.client
    client.teardown(client.release(tiny(), checks=UNCHECKED).id)
    victim.process.terminate()
    victim.process.wait()
    victim.disk.fill()

    argv = [*victim.disk.enter, sys.executable, "-m", "modelyard", "gc"]
    done = subprocess.run(argv, env=environment(victim.yard.home), capture_output=True, text=True)

    assert done.stdout.startswith("Removed 1 artifact"), done.stderr


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.soak)])
def test_nothing_is_lost_and_nothing_is_left(count, victim, tiny):
    seed, yard = int(os.environ.get("MODELYARD_TEST_SEED", 0)), victim.yard
    yard.client.promote(yard.client.variants(tiny(), "steady", 2)[0])
    kinds = 2 * ["kill_replica", "kill_server", "fill_disk"]
    kinds += ["kill_job", "kill_helper", "damage_weights"]
    faults = [*kinds, "restart_on_a_full_disk"] * (count // 10)
    (chance := random.Random(seed)).shuffle(faults)

    with (users := Users(yard, tiny(), seed)).at_work():
        for fault in faults:
            time.sleep(chance.uniform(0.2, 2.5))
            getattr(victim, fault)(chance)
        eventually(lambda: users.votes and users.batches and users.releases)
    victim.kill_server(chance)

    releases = {each.id: yard.client.wait(each.id) for each in yard.client.releases()}
    assert_invariants(releases.values())
    assert {id: releases[id].spec["note"] for id in users.releases} == users.releases
    failures = [each.error for each in releases.values() if each.status == "failed"]
    assert {error.code for error in failures} <= {*EXCUSES, "job_failed"}, failures

    votes = {vote.battle: vote.winner for vote in yard.client.arena.votes()}
    assert users.votes.items() <= votes.items() <= users.ballots.items()
    assert yard.client.arena.board("steady").votes == len(votes)

    batches = [ended(yard.openai, batch.id) for batch in yard.client.batches.all()]
    assert set(users.batches) <= {batch.id for batch in batches}
    for batch in batches:
        files = batch.output_file_id, batch.error_file_id
        ids = [line["custom_id"] for file in files for line in lines_of(yard.openai, file)]
        assert (batch.status, sorted(ids)) == ("completed", sorted(f"r{n}" for n in range(LINES)))

    deployed = [each for each in releases.values() if each.status == "deployed"]
    assert all(yard.served_by(each.id) == each.id for each in deployed)
    sets = {yard.client.launch_plan(each.id).replica_set for each in deployed}
    assert eventually(lambda: len(engines_of(yard.home)) == len(sets))
    assert (victim.children("modelyard.jobs"), list(processes.orphaned_processes(yard.home))) == (
        [],
        [],
    )
    yard.client.gc()
    with suppress(AssertionError):
        eventually(lambda: not stray_files(victim, tiny()), 40)
    assert stray_files(victim, tiny()) == set()
    assert "Traceback" not in victim.log.read_text()

    print(f"\n{dict(Counter(faults))}\nUsers were told: {dict(users.outcomes)}")
    print(f"Releases: {dict(Counter(str(each.status) for each in releases.values()))}")
    failed = sum(batch.request_counts.failed for batch in batches)
    print(f"{len(votes)} votes; {LINES * len(batches)} batch lines, {failed} of them errors")
    assert [said for code, said in users.told.items() if code not in EXCUSES] == []
