"""The web interface, driven through a real browser."""

import json
import re
import subprocess
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from playwright.sync_api import expect

from tests.support import encoders
from tests.support.browser import MARKUP, PHONE, press
from tests.support.mock_server import in_background
from tests.support.servers import KEY, UNCHECKED, environment, running


def test_release_watch_chat_vote_and_promote(visit, tiny, tmp_path):
    with running(tmp_path, access_log=False) as yard:
        page = visit(yard.client.sign_in_link().url)
        expect(page.get_by_text("No models yet")).to_be_visible()
        press(page, "Release a checkpoint", "link")
        page.get_by_role("textbox", name="Checkpoint A Hugging Face").fill(str(tiny()))
        page.get_by_role("textbox", name="Model The name").fill("bot")
        page.get_by_label("Note").fill(MARKUP)
        page.get_by_text("More settings").click()
        page.get_by_label("Other spec keys").fill("contxt = 256")
        press(page, "Release")
        expect(page.get_by_role("alert")).to_contain_text("Did you mean 'context'?")
        page.get_by_label("Other spec keys").fill(
            "context = 256\n[checks.profile]\nseconds = 1\n[checks.safety]\n"
            f"prompts = [{{prompt = '{MARKUP}', category = 'markup'}}]"
        )
        press(page, "Release")

        # The page updates without a reload.
        page.evaluate("window.same = true")
        expect(page.locator(".stages .running")).to_be_visible()
        expect(page.locator(".stages li.done")).to_have_count(10, timeout=240_000)
        assert page.evaluate("window.same")
        expect(page.locator("h1 .badge")).to_have_text("live")
        expect(page.locator("figcaption h3")).to_have_text(
            [
                "Fidelity",
                "Engine benchmark",
                "Latency",
                "Safety",
                "Throughput",
                "Latency under load",
            ]
        )
        expect(page.get_by_role("region", name="Log")).to_contain_text(
            "bot is now served by bot:v1"
        )
        expect(page.locator("#head")).to_contain_text(MARKUP)
        curl = page.locator(".snippet pre").first.inner_text()
        called = subprocess.run(["sh", "-c", curl], env=environment(tmp_path), capture_output=True)
        assert json.loads(called.stdout)["model"] == "bot"
        divergence = page.locator("figure").first
        assert (
            divergence.locator(".bar").first.bounding_box()["width"]
            < divergence.locator("svg").first.bounding_box()["width"] / 2
        )

        press(page, "Try it", "link")
        page.get_by_text("Settings").click()
        page.get_by_label("Max tokens").fill("6")
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator(".message small")).to_contain_text(re.compile(r"bot:v1.* \d tokens"))
        expect(page.locator(".message.user")).to_have_text(MARKUP)
        press(page, "Good")
        expect(page.get_by_role("button", name="Good")).to_have_attribute("aria-pressed", "true")
        page.get_by_label("Message").fill("long " * 999)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("the context holds 256 tokens")
        expect(page.get_by_label("Message")).to_have_value("long " * 999)

        yard.client.variants(tiny(), "bot", 1)
        press(page, "Vote", "link")
        expect(page.get_by_placeholder("Ask what you would really ask")).to_be_focused()
        page.wait_for_load_state()
        page.keyboard.type("Which?")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="A is better")).to_be_enabled()
        assert "bot:v" not in page.content()
        page.keyboard.press("1")
        expect(page.locator(".won .name")).to_contain_text("bot:v")
        winner = page.locator(".won .name").inner_text()

        press(page, "Leaderboard", "link")
        expect(page.locator(".leaders .ref").first).to_have_text(winner)
        expect(page.locator(".leaders .reach")).to_have_count(2)
        expect(page.locator("#board")).to_contain_text("100% (21% to 100%) of 1")
        page.locator(".leaders").get_by_role("link", name="bot:v2").click()
        press(page, "Compare with live", "link")
        expect(page.get_by_role("row", name="generation.max_tokens")).to_have_text(
            re.compile(r"not set\s*4")
        )
        page.go_back()
        press(page, "% as canary")
        expect(page.locator("h1 .badge")).to_have_text("canary, 10%")
        press(page, "Promote")
        expect(page.locator("h1 .badge")).to_have_text("live")
        assert yard.served_by("bot") == "bot:v2"

        press(page, "bot", "link")
        press(page, "Roll back to bot:v1")  # The confirmation dialog is dismissed.
        assert yard.served_by("bot") == "bot:v2"
        page.once("dialog", lambda dialog: dialog.accept())
        with page.expect_navigation():
            press(page, "Roll back to bot:v1")
        assert yard.served_by("bot") == "bot:v1"

        yard.run("show", "bot", "--html", tmp_path / "report.html")
    report = visit(f"file://{tmp_path}/report.html")
    expect(report.locator("figure")).to_have_count(6)
    expect(report.locator("details", has_text="safety judge")).to_contain_text(MARKUP)
    expect(report.locator("script, img, link, a")).to_have_count(0)


def test_a_voter_on_a_phone_can_vote_and_do_nothing_else(visit, yard, tiny, name):
    yard.client.variants(tiny(), name, 2)
    key = yard.client.create_key(name, "voter", models=[name]).key
    page = visit(yard.url, **PHONE)
    page.get_by_label("API key").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("The API key is not valid.")
    page.get_by_label("API key").fill(key)
    press(page, "Sign in")

    page.get_by_label("Message").fill("w" * 200)
    page.get_by_role("button", name="Get two replies").tap()
    page.get_by_role("button", name="Both are bad").tap()

    expect(page.locator("#left .name")).to_contain_text(f"{name}:v")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert [(vote.by, vote.winner) for vote in yard.client.arena.votes(name)] == [
        (name, "both_bad")
    ]
    assert page.goto(f"{yard.url}/ui/models").status == 403
    yard.client.revoke_key(name)
    page.goto(f"{yard.url}/ui/vote")
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_page_of_another_site_cannot_press_the_buttons(visit, yard, tiny, name, tmp_path):
    (release,) = yard.client.variants(tiny(), name, 1)
    page = visit(yard.client.sign_in_link().url)

    with in_background(
        HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    ) as other:
        for prefix in ("ui", "api"):
            action = f"{yard.url}/{prefix}/releases/{release}/teardown"
            (tmp_path / f"{prefix}.html").write_text(
                f'<form method=post action="{action}"><button>Win'
            )
            page.goto(f"http://127.0.0.1:{other.server_port}/{prefix}.html")
            press(page, "Win")
            expect(page.locator("body")).to_contain_text("came from another site")

    page.faults.clear()  # Requests to the other site were expected.
    assert yard.client.show(release).status == "deployed"


@pytest.mark.slow
def test_the_playground_marks_entities_and_the_keyboard_and_dark_mode_work(
    visit, yard, name, tmp_path
):
    source = encoders.write(
        tmp_path / "tagger", head="ForTokenClassification", labels=["B-X", "B-Y"]
    )
    yard.client.release(source, name=name, checks=UNCHECKED)
    text = f"😀 Zoë {MARKUP}"
    page = visit(f"{yard.url}/ui/playground?model={name}", color_scheme="dark")
    page.keyboard.type(KEY)
    page.keyboard.press("Enter")

    page.get_by_label("Text").fill(text)
    page.keyboard.press("Enter")

    entities = yard.post("/v1/entities", model=name, input=[text])["data"][0]["entities"]
    expect(page.locator("#result mark")).to_have_text([entity["text"] for entity in entities])
    expect(page.locator("#result p")).to_have_text(text)
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 24)")
    page.goto(f"{yard.url}/ui/arena/{name}")
    expect(page.locator("main").get_by_role("link", name="Vote")).to_have_count(0)
    page.get_by_label("light and dark").press("Enter")
    page.goto(f"{yard.url}/ui/models")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    for key in ("Tab", "Enter", "Tab"):  # Use the link that skips the menu.
        page.keyboard.press(key)
    expect(page.get_by_label("Model name")).to_be_focused()


def test_model_output_stays_text(visit, fake, tiny, tmp_path):
    fake.behave(pieces=[MARKUP])
    with running(tmp_path / "home", llama_server=fake.program, access_log=False) as yard:
        first, _ = yard.client.variants(tiny(), "bot", 2)
        yard.client.arena.feedback(yard.ask(first).id, comment=MARKUP)
        page = visit(yard.client.sign_in_link().url)

        for path, selector in (
            ("playground", ".reply"),
            ("vote", "#left .text"),
            ("arena", "td.text"),
        ):
            page.goto(f"{yard.url}/ui/{path}")
            if path != "arena":
                page.get_by_label("Message").fill("Hi")
                page.keyboard.press("Enter")
            expect(page.locator(selector)).to_have_text(MARKUP)
            expect(page.locator("main img, main script")).to_have_count(0)
