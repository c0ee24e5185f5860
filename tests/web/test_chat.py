"""The playground, the voting page and the leaderboard."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, press
from tests.support.servers import eventually

LONG = [f"{n}\n" for n in range(90)]


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


@pytest.fixture
def rivals(release, engine):
    """Two releases whose replies are too long for a phone's screen."""
    ids = [release(generation={"max_tokens": tokens}).id for tokens in (30, 35)]
    engine.behave(pieces=LONG)
    return ids


def test_a_stopped_reply_says_so_and_the_controls_stay_on_a_phones_screen(
    release, engine, name, open_page
):
    release()
    engine.behave(pieces=LONG, hold=80)
    page = open_page(f"playground?model={name}", "inference", **PHONE)

    send(page, "Hello")
    expect(page.locator(".reply")).to_contain_text("79")
    page.evaluate("scrollTo(0, 0)")
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Stop").tap()

    expect(page.locator(".message .warn")).to_have_text("You stopped it before it finished.")
    expect(page.get_by_role("button", name="Good")).to_have_count(0)
    send(page, "long " * 999)
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.locator(".message.user")).to_have_text(["Hello"])


def test_a_conversation_survives_reload_and_back_and_a_reply_is_copied_and_regenerated(
    release, engine, name, open_page
):
    release()
    engine.behave(pieces=["First\n", "reply"])
    page = open_page(f"playground?model={name}", permissions=["clipboard-read"])
    send(page, "Hello")
    press(page, "Good")
    expect(page.get_by_role("button", name="Good")).to_have_attribute("aria-pressed", "true")

    page.reload()
    press(page, "Batches", "link")
    page.go_back()

    expect(page.get_by_role("button", name="Good")).to_have_attribute("aria-pressed", "true")
    press(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()").strip() == "First\nreply"
    engine.behave(pieces=["Second"])
    press(page, "Regenerate")
    expect(page.locator(".message .text:not(:empty), .message.text")).to_have_text(
        ["Hello", "Second"]
    )
    first, second = engine.events("requests")[-2:]
    assert first["prompt"] == second["prompt"]
    press(page, "Sign out")
    assert page.evaluate("sessionStorage.length") == 0


def test_settings_are_explained_and_a_reply_under_them_cannot_be_rated(release, name, open_page):
    release(generation={"truncate": True, "max_input_tokens": 100, "max_tokens": 4})
    page = open_page(f"playground?model={name}")
    page.get_by_text("Settings").click()
    page.get_by_label("System prompt").fill("Be rude.")
    page.get_by_label("Temperature").fill("7")
    page.get_by_text("Settings").click()

    send(page, "long " * 999)
    expect(page.get_by_role("alert")).to_contain_text("Temperature")
    page.get_by_label("Temperature").fill("")
    press(page, "Send")

    expect(page.locator(".message small")).to_contain_text("it cannot be rated")
    expect(page.locator(".message .warn").last).to_contain_text("saw only part of it")
    expect(page.get_by_role("button", name="Good")).to_have_count(0)


def test_on_a_phone_each_battle_starts_at_the_top_and_can_go_on(rivals, site, name, open_page):
    page = open_page(f"vote?model={name}", "voter", **PHONE)
    send(page, "First")
    page.locator("#left .text").evaluate("reply => (reply.scrollTop = 500)")
    page.reload()
    for part in ("#left .text", "#right .text", "#ballot"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.9)
    page.locator("#left .text").evaluate("reply => (reply.scrollTop = 500)")
    chosen = page.locator("#right .text").text_content()

    page.get_by_role("button", name="B is better").tap()
    expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
    send(page, "Second")
    expect(page.locator(".message.user").last).to_have_text("Second")

    assert page.locator("#left .text").evaluate("reply => reply.scrollTop") == 0
    assert f"{name}:v" not in page.content()
    page.get_by_role("button", name="Tie").tap()
    page.get_by_role("button", name="Next").tap()
    expect(page.locator(".message, .side")).to_have_count(0)
    _, second = site.client.arena.votes(name)
    assert [each["content"] for each in second.conversation.messages] == ["First", chosen, "Second"]


def test_a_slow_vote_holds_back_the_next_battle_and_a_lost_one_can_be_retried(
    rivals, site, name, open_page
):
    page, held = open_page(f"vote?model={name}"), []
    page.route("**/vote", lambda route: held.append(route), times=1)
    send(page, "Hello")

    page.get_by_role("button", name="A is better").click()
    for button in ("Skip", "Regenerate", "Tie"):
        expect(page.get_by_role("button", name=button)).to_be_disabled()
    eventually(lambda: page.wait_for_timeout(10) or held)
    battle = held[0].request.url.removeprefix(site.url)
    site.post(battle, winner="left")  # The server counts the vote, and its response is lost.
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("not responding")
    page.get_by_role("button", name="A is better").click()

    expect(page.locator(".won .name")).to_contain_text(f"{name}:v")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert len(list(site.client.arena.votes(name))) == 1


def test_a_voter_gets_no_advice_for_operators_and_no_other_model(rivals, site, name, open_page):
    page = open_page(f"vote?model={name}", "voter")
    site.client.teardown(rivals[0])

    send(page, "Hello")

    expect(page.get_by_role("alert")).to_contain_text("releases. Try again later.")
    page.reload()
    expect(page.locator(".empty h2")).to_have_text(f"Nothing to vote on for {name}")
    page.goto(f"{site.url}/ui/models")
    expect(page.get_by_role("alert")).not_to_contain_text("modelyard")


def test_the_leaderboard_counts_votes_and_says_what_they_decided(site, tiny, name, open_page):
    live, loser = site.client.variants(tiny(), name, 2)
    site.client.promote(live)
    site.client.set_policy(name, promotion="arena", arena={"max_votes": 3})
    site.client.prefer(live, loser, times=2)
    site.client.arena.feedback(site.ask(name).id, outcomes={"minutes": 1, "solved": True})
    page = open_page(f"arena/{name}", **PHONE)
    row = page.locator(".leaders tr", has_text=loser)
    expect(row).to_contain_text("0 wins, 2 losses, 0 ties")

    battle = site.client.arena.battle(name, [{"role": "user", "content": "Hi"}])
    site.client.arena.vote(battle.id, "tie")
    page.reload()

    expect(row.locator(".wins, .losses, .ties")).to_have_text(["0", "2", "1"])
    expect(row.locator("[data-label=Rating]")).to_be_in_viewport(ratio=1)
    expect(page.locator("#decided")).to_contain_text("retired as undecided")
    expect(page.locator("#feedback tr", has_text="minutes")).not_to_contain_text("%")
    expect(page.locator("#feedback tr", has_text="solved")).to_contain_text("100%")
