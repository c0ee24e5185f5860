"""The pages of models and releases: what their buttons do, and what they say of it."""

import ast
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import modelyard
from modelyard import Client
from modelyard.server.web import advice
from tests.support.browser import answer_dialogs, press
from tests.support.servers import UNCHECKED, eventually, running

TOO_SLOW = {"stress": {"max_latency": 1e-6}}


def test_an_errors_hint_shows_its_command_as_code(open_page):
    page = open_page("suites/nope")

    expect(page.get_by_role("alert").locator("code")).to_have_text("modelyard regress")
    page.goto(page.url.replace("suites", "models"))
    expect(page.get_by_role("alert")).to_contain_text("See the Models page.")


def test_the_models_page_shows_task_health_and_traffic_and_can_be_searched(
    release, site, name, open_page
):
    release()
    site.ask(name)
    site.http.post("/v1/completions", json={"model": name, "prompt": "long " * 999})
    site.client.set_policy("unrelated", promotion="manual")
    page = open_page("models")

    page.get_by_label("Model name").fill(name.upper())
    press(page, "Search")

    tile = page.locator(".tiles article", has=page.get_by_role("link", name=name, exact=True))
    expect(tile).to_contain_text("Chat. 2 requests in the last hour, 1 failed")
    expect(tile.locator(".badge")).to_have_text(["live", "ready"])
    expect(page.locator(".tiles")).not_to_contain_text("unrelated")


def test_roll_back_names_its_target_and_refuses_once_that_has_changed(
    release, site, name, open_page
):
    first = release()
    page = open_page(f"models/{name}")
    expect(page.get_by_role("button", name="Roll back")).to_have_count(0)
    second, _ = release("second"), release("third")
    button = page.get_by_role("button", name=f"Roll back to {second.id}")
    questions = answer_dialogs(page, accept=False)

    button.click()
    stale = {"consequence": page.locator("[name=consequence]").input_value()}
    site.client.teardown(second.id)

    assert [f"{second.id} will get all" in question for question in questions] == [True]
    assert site.http.post(f"/ui/models/{name}/rollback", data=stale).status_code == 409
    expect(page.get_by_role("button", name=f"Roll back to {first.id}")).to_be_visible()


def test_redeploy_asks_only_if_it_would_change_what_is_live(release, site, name, open_page):
    first, second = release(), release("second")
    site.client.deactivate(first.id)
    page = open_page(f"releases/{first.id}")
    questions = answer_dialogs(page, accept=True)
    expect(page.locator(".action", has_text="Redeploy")).to_contain_text(f"{second.id} stays live")
    press(page, "Redeploy")
    eventually(lambda: site.client.show(first.id).finished)
    assert (questions, site.served_by(name)) == ([], second.id)

    site.client.deactivate(second.id)
    site.client.promote(first.id)
    page.goto(f"{site.url}/ui/releases/{second.id}")
    press(page, "Redeploy")

    assert [f"will be live, in place of {first.id}" in each for each in questions] == [True]
    eventually(lambda: site.client.show(second.id).live)


def test_cancel_says_what_will_be_live_and_a_queued_release_what_it_waits_for(
    release, site, engine, name, open_page
):
    first = release()
    engine.behave(hold=1, hold_only=64)
    earlier = len(engine.events("requests"))
    timed = release(checks={"profile": {}}, wait=False).id
    # A running stage may not have reserved the machine yet. One that sends timed requests has.
    eventually(lambda: any(sent["n_predict"] == 64 for sent in engine.events("requests")[earlier:]))
    queued = release("queued", checks=TOO_SLOW, wait=False).id
    page = open_page(f"releases/{queued}")
    questions = answer_dialogs(page, accept=True)

    expect(page.get_by_role("status")).to_contain_text(f"Waiting for the profile stage of {timed}")
    expect(page.locator(".action", has_text="Cancel")).to_contain_text(f"{timed} stays live")
    press(page, "Cancel")
    expect(page.locator(".stages .number").last).to_have_text("not run")
    page.goto(f"{site.url}/ui/releases/{timed}")
    press(page, "Cancel")

    assert [f"{first.id} will be live again" in question for question in questions] == [True]
    assert site.served_by(name) == first.id


def test_a_submitter_edits_a_failed_release_of_uploaded_files(
    site, checkpoint, name, open_page, tmp_path
):
    client = Client(site.url, site.client.create_key(name, "submitter").key)
    keys = {"engine": "llamacpp", "generation": {"system_prompt": 'Say "hi".\nThen stop.'}}
    failed = client.release(checkpoint, name=name, checks=UNCHECKED | TOO_SLOW, **keys)
    checkpoint.rename(tmp_path / "gone")
    (cases := tmp_path / "cases.csv").write_text("prompt,question,expected\nHi,Hi,t\n")
    page = open_page(f"releases/{failed.id}", "submitter")
    expect(page.get_by_role("alert")).to_contain_text("raise “Latency limit”")

    press(page, "Edit and release again", "link")
    expect(page.get_by_label("Latency limit")).to_have_value("1e-06")
    expect(page.locator("form .notice")).to_contain_text(f"that were uploaded for {failed.id}")
    page.get_by_label("Latency limit").fill("60")
    page.get_by_label("Eval file").set_input_files(cases)
    press(page, "Release")
    expect(page.get_by_role("alert")).to_contain_text("Not sent: question")
    press(page, "Release")

    expect(page.locator("h1")).to_have_text(f"{name}:v2 live")
    made = eventually(lambda: (shown := site.client.show(name)).finished and shown)
    assert made.spec["generation"] == keys["generation"]
    assert made.checks["eval"].details["file"] == "cases.csv"
    press(page, "Edit and release again", "link")
    press(page, "Release")
    expect(page.get_by_role("status")).to_contain_text(f"because {made.id} already has that spec")


@pytest.mark.parametrize(
    "generation",
    [
        {"persona": {}},
        {"chat_template": "{{ x }}{{ messages }}", "chat_template_kwargs": {"x": [None]}},
    ],
)
def test_a_refilled_form_keeps_dotted_names_empty_tables_and_nulls(
    generation, release, site, open_page
):
    first = release(tags={"git.commit": "abc"}, generation=generation)
    page = open_page(f"new?like={first.id}")

    page.get_by_label("Note").fill("Again")
    press(page, "Release")

    expect(page.locator("h1")).to_contain_text(":v2")
    assert site.client.show(f"{first.model}:v2").spec == first.spec | {"note": "Again"}


def test_advice_says_when_a_limit_comes_from_the_policy(release, site, name):
    site.client.set_policy(name, checks={"stress": {"max_latency": 2e-6}})

    own, policys = (
        release(checks={"stress": each}).error.hint for each in (TOO_SLOW["stress"], {})
    )

    assert ("--max-latency" in own, "policy" in own) == (True, False)
    assert ("--max-latency" in policys, "policy" in policys) == (False, True)


def test_every_flag_in_a_pipelines_advice_has_a_field_unless_no_page_offers_it():
    only_in_terminal = re.compile(r"--(yes|force|cases|against|api-key)\b|`")
    packages = ("checks", "kinds", "packaging", "pipeline", "jobs")
    root = Path(modelyard.__file__).parent
    sentences = [
        sentence
        for file in (file for package in packages for file in (root / package).rglob("*.py"))
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for sentence in node.value.split(". ")
        if re.search(r"[ (]--[a-z]", sentence) and not only_in_terminal.search(sentence)
    ]

    assert len(sentences) > 20
    assert [each for each in sentences if not advice.for_page(each) and "imatrix" not in each] == []


def test_a_live_page_keeps_its_scroll_and_says_when_the_server_is_down(visit, tmp_path):
    with running(tmp_path, access_log=False) as yard:
        run = {"outcome": "passed", "hardware": "", "seconds": 1, "cases": [], "headline": "ok"}
        run |= {"started_at": "2026-01-01T00:00:00Z"}
        yard.post("/api/regression/runs", suite="a" * 63, **run)
        page = visit(yard.client.sign_in_link().url, viewport={"width": 700, "height": 700})
        page.clock.install()
        page.goto(f"{yard.url}/ui/suites")
        page.locator(".scroll").evaluate("table => (table.scrollLeft = 50)")
        yard.post("/api/regression/runs", suite="b", **run)
        page.clock.run_for(5000)

        expect(page.locator("tbody tr")).to_have_count(2)
        assert page.locator(".scroll").evaluate("table => table.scrollLeft") == 50
        expect(page.get_by_role("alert")).to_have_count(0)
    page.clock.run_for(5000)
    expect(page.get_by_role("alert")).to_contain_text("The server is not responding")
