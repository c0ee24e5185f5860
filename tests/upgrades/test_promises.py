"""Programs and homes from earlier versions keep working. Nothing here is ever taken out."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from modelyard.client.specs import load_spec
from modelyard.core import machine
from modelyard.engines import openvino
from modelyard.pipeline.submission import effective_checks, fingerprint_of
from modelyard.regression.plans import read_suite
from modelyard.schemas.regression import Baselines
from modelyard.serving.judge import fetch_embedder
from modelyard.storage.artifacts import ArtifactStore
from modelyard.storage.database import Database
from modelyard.storage.tables.releases import ReleaseRow
from tests.support.batches import chats, ended, submit
from tests.support.servers import HELLO, modelyard, running, statuses
from tests.support.services import as_env
from tests.upgrades import surface
from tests.upgrades.keep_home import content_of

OPENVINO_REVISIONS = {"0.1.0": 1, "0.2.0": 2}  # Of our own server, when each home was saved.
VERSIONS = sorted(file.parent for file in Path(__file__).parent.glob("*/home.tar.xz"))


def test_nothing_that_was_promised_is_gone():
    assert sorted(surface.promised() - surface.offered()) == []


def test_all_that_is_offered_is_on_record():
    assert sorted(surface.offered() - surface.promised()) == [], "Run `make promises`."


def as_far_as(old, new):
    """`new`, less the keys that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def version(request):
    return request.param


@pytest.fixture
def home(version, tmp_path):
    with tarfile.open(version / "home.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_repeated_spec_would_find_its_release(home):
    database = Database(f"sqlite:///{home / 'modelyard.db'}")
    database.migrate()

    def fingerprints(session):
        for row in session.scalars(select(ReleaseRow)):
            checks = effective_checks(session, row.spec, row.inputs)
            yield row.fingerprint, fingerprint_of(row.spec, checks, row.inputs)

    stored, computed = zip(*database.read_now(lambda s: list(fingerprints(s))), strict=True)
    database.close()
    assert computed == stored


def test_cached_results_are_found_on_the_same_hardware(version, home, monkeypatch):
    first = json.loads((version / "answers.json").read_text())["/api/releases"][-1]
    hardware = machine.Hardware(**first["checks"]["fidelity"]["hardware"])
    monkeypatch.setattr(machine, "hardware", lambda: hardware)
    # A result is cached for the engine that gave it, so a new revision measures again.
    monkeypatch.setattr(openvino, "_REVISION", OPENVINO_REVISIONS[version.name])
    fetch_embedder()  # The safety results are cached under the judge that has it.

    with running(home, conversation_days=36_500, access_log=False) as yard:
        yard.client.deactivate(first["id"], force=True)
        with closing(sqlite3.connect(home / "modelyard.db")) as database, database:
            database.execute("UPDATE releases SET manifest = NULL WHERE id = 1")
        release = yard.client.wait(yard.client.redeploy(first["id"]).id)

    assert release.status == "deployed"
    for stage in ("package", "verify", "safety", "profile"):
        assert statuses(release)[stage] == "skipped", stage
    assert release.checks["fidelity"].metrics == first["checks"]["fidelity"]["metrics"]


def assert_whole(yard, version):
    """Every stored answer is the same, and every page can show what is stored."""
    answers = json.loads((version / "answers.json").read_text())
    for path, old in answers.items():
        new = content_of(yard.http.get(path))
        new = new[: len(old)] if path.endswith("/logs") else new  # a replica has started
        assert as_far_as(old, new) == old, path
    pages = ["models", "arena/chat", "batches", "suites/suite", "suites/suite/runs/1"]
    pages += [f"batches/{batch['id']}" for batch in answers["/v1/batches"]["data"]]
    for id in (release["id"] for release in answers["/api/releases"]):
        pages += [f"releases/{id}", f"new?like={id}"]
        pages += [f"compare?release=chat:v1&release={id}"] if id != "chat:v1" else []
    assert [page for page in pages if yard.http.get(f"/ui/{page}").status_code != 200] == []


def test_a_home_opens_whole_after_a_move_to_postgres_and_s3(version, home, shared):
    moved = home / "moved"

    assert modelyard("restore", home, home=moved, env=as_env(shared)).returncode == 0

    with running(moved, conversation_days=36_500, access_log=False, **shared) as yard:
        assert_whole(yard, version)
        assert yard.served_by("chat:v1") == "chat:v1"


def test_a_home_opens_whole_and_goes_on_working(version, home, tmp_path):
    store = ArtifactStore(tmp_path / "artifacts")

    with running(tmp_path, conversation_days=36_500, access_log=False) as yard:
        assert_whole(yard, version)
        assert [store.is_intact(digest) for digest in store.digests()] == [True] * 3

        assert yard.served_by("chat:v1") == "chat:v1"
        assert yard.post("/v1/flows/flow", text="Hello!")["label"] in ("a", "b")
        assert yard.client.arena.vote(yard.client.arena.battle("chat", HELLO).id, "tie").winner
        assert ended(yard.openai, submit(yard.openai, chats("chat", 2))).request_counts.completed
        assert yard.client.wait(yard.client.redeploy("chat:v3").id).status == "deployed"


def test_its_spec_suite_and_baselines_are_read_as_they_were(version, tiny, tmp_path):
    shutil.copytree(version, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tiny(), tmp_path / "checkpoint")
    old = json.loads((version / "answers.json").read_text())["/api/releases"][-1]["spec"]
    baselines = json.loads((version / "suite.baselines.json").read_text())

    spec = load_spec({}, tmp_path / "spec.toml").model_dump(mode="json")

    assert as_far_as(old, spec) == old | {"source": str(tmp_path / "checkpoint")}
    assert read_suite(tmp_path / "suite.toml").case[0].checks == ["golden"]
    assert as_far_as(baselines, Baselines(**baselines).model_dump(mode="json")) == baselines
