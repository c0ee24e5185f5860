"""What is live changes only on purpose."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from modelyard import Client, ModelyardError, Spec
from modelyard.checks import registry
from modelyard.schemas.checks import Checks
from tests.support import encoders
from tests.support.checkpoints import edit_json
from tests.support.fake_engine import FakeEngine
from tests.support.servers import UNCHECKED, eventually, running, statuses

CHAT = Spec(source="owner/model"), SimpleNamespace(task="chat")
MEASUREMENTS = [c for c in registry.release_checks() if not c.is_gate(c.config_in(Checks()), *CHAT)]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return FakeEngine(tmp_path_factory.mktemp("live") / "fake")


@pytest.fixture(scope="module")
def server(engine):
    settings = {"llama_server": engine.program, "access_log": False}
    with running(engine.folder.parent / "home", **settings) as yard:
        yield yard


@pytest.fixture
def release(server, engine, tiny, name):
    def release(note="", source=None, checks=(), **keys):
        checks = UNCHECKED | dict(checks)
        return server.client.release(source or tiny(), name=name, note=note, checks=checks, **keys)

    yield release
    engine.behave()


@pytest.mark.parametrize("check", MEASUREMENTS, ids=lambda check: check.name)
def test_a_measurement_that_breaks_takes_nothing_down(check, release, server, name, monkeypatch):
    monkeypatch.setattr(type(check), "measure", lambda *_: 1 / 0)

    live = release(checks={check.name: {}})

    evidence = live.checks[check.name]
    assert (live.status, live.finished, evidence.verdict) == ("deployed", True, "error")
    assert "ZeroDivisionError" in evidence.warnings[0]
    assert server.served_by(name) == live.id


def test_the_page_asks_before_cancelling_a_live_release_and_can_stop_only_its_measurements(
    release, server, engine, name, visit
):
    engine.behave(hold=1, hold_only=64)
    id = release(checks={"profile": {}}, wait=False).id
    eventually(lambda: statuses(server.client.show(id))["profile"] == "running")
    page, questions = visit(server.client.sign_in_link().url), []
    page.goto(f"{server.url}/ui/releases/{id}")
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))

    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Stop measuring").click()

    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    stopped = server.client.show(id)
    assert ["stop serving" in question for question in questions] == [True]
    assert (stopped.live, stopped.finished, statuses(stopped)["profile"]) == (True, True, "skipped")
    assert server.served_by(name) == id


def test_a_gate_cannot_be_stopped_as_a_measurement(release, server, engine):
    engine.behave(hold=1, hold_only=64)
    id = release(checks={"stress": {"max_latency": 600}}, wait=False).id

    with pytest.raises(ModelyardError, match="has not passed its gates"):
        server.client.stop_measuring(id)
    server.client.cancel(id)


def test_the_task_changes_only_if_an_admin_says_so(release, server, name, tmp_path):
    chat, embedder = (
        release(),
        encoders.write_embedder(tmp_path / "embedder", pooling_mode_mean_tokens=True),
    )
    submitter = Client(server.url, server.client.create_key(name, "submitter").key)

    with pytest.raises(ModelyardError, match=f"live release {chat.id} for chat"):
        release(source=embedder)
    with pytest.raises(ModelyardError, match="needs admin"):
        submitter.release(embedder, name=name, change_task=True)
    changed = release(source=embedder, change_task=True, checks={"sanity": {}})

    assert (changed.version, changed.task, changed.live) == (2, "embed", True)
    with pytest.raises(ModelyardError, match="for embed"):
        server.client.promote(chat.id)
    assert server.client.rollback(name).id == chat.id


def test_a_checkpoint_that_lost_its_chat_template_does_not_go_live(release, server, checkpoint):
    chat = release()
    (checkpoint / "chat_template.jinja").unlink()
    edit_json(checkpoint / "tokenizer_config.json", chat_template=None)

    failed = release(source=checkpoint)

    assert (failed.status, failed.error.code) == ("failed", "conflict")
    assert server.served_by(chat.model) == chat.id


def test_repeating_an_older_spec_says_what_is_still_live(release, server, tiny, name):
    first, second = release(), release("newer")
    flags = [f"--set=checks.{check}.enabled=false" for check in UNCHECKED]

    done = server.run("release", tiny(), "--name", name, "--engine", "llamacpp", *flags)

    assert done.returncode == 0
    assert f"{second.id} is still live. `modelyard promote {first.id}`" in done.stderr


@pytest.mark.parametrize("is_anything_live", [True, False])
def test_a_rolled_back_release_goes_live_only_when_asked(is_anything_live, release, server, name):
    client, first, second = server.client, release(), release("newer")
    client.rollback(name)
    for each in [second] if is_anything_live else [second, first]:
        client.deactivate(each.id)

    redeployed = client.wait(client.redeploy(second.id).id)

    assert (redeployed.status, redeployed.live) == ("deployed", False)
    assert client.promote(second.id).live


def test_votes_cannot_bring_back_a_rolled_back_release(release, server, name):
    client, _, second = server.client, release(), release("newer")
    client.rollback(name)
    client.set_policy(name, promotion="arena")

    client.arena.board(name)  # This starts the trials that are due.

    assert "Started a trial" not in str(client.show(second.id).history)


def test_two_admins_who_roll_back_from_the_same_release_go_back_once(release, server, name):
    _, second, third = (release(note) for note in "abc")

    assert server.client.rollback(name, expected=third.id).id == second.id
    again = server.run("rollback", name, "--expected", third.id)
    from_the_page = server.http.post(f"/ui/models/{name}/rollback", data={"expected": third.id})

    assert (again.returncode, from_the_page.status_code) == (2, 409)
    assert f'name="expected" value="{second.id}"' in server.http.get(f"/ui/models/{name}").text


def test_a_share_in_the_body_makes_a_canary(release, server, name):
    first, second = release(), release("newer")

    canary = server.post(f"/api/releases/{first.id}/promote", share=10)

    assert (canary["share"], server.client.show(second.id).share) == (10, 90)


def management_calls(server):
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        if path.startswith("/api/"):
            values = {"ref": "a:v1", "name": "a", "model": "a", "id": 1, "sha256": "0" * 64}
            for method, operation in methods.items():
                yield method, path.format(**values), operation


def test_no_management_route_ignores_a_parameter_or_a_key_of_its_body(server):
    # Uploads are bytes. Workers and `regress` send records, which hold nothing to act on.
    has_no_keys = ("/api/uploads/", "/api/work/", "/api/regression/runs")
    replies = {}
    for method, path, operation in management_calls(server):
        replies[method, path, "query"] = server.http.request(method, path, params={"unheard": 1})
        if not ("requestBody" in operation and path.startswith(has_no_keys)):
            replies[method, path, "body"] = server.http.request(method, path, json={"unheard": 1})

    assert len(replies) > 100
    assert [
        call for call, r in replies.items() if (r.status_code, "unheard" in r.text) != (400, True)
    ] == []


@pytest.mark.parametrize("body", [b"share=10", b"[10]", b'{"share": 20}', b'{"share": [10]}'])
def test_a_body_that_cannot_be_honoured_is_refused(body, server):
    response = server.http.post("/api/releases/a:v1/promote?share=10", content=body)

    assert response.status_code == 400
