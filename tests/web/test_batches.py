"""The pages of batches and workers."""

import csv
import io
from datetime import timedelta

import httpx2
import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from modelyard.storage.database import Database
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import UnitRow, WorkerRow
from tests.support.batches import chats, ended, submit
from tests.support.browser import MARKUP, PHONE, answer_dialogs, press
from tests.support.servers import HELLO, eventually


@pytest.fixture
def change(site):
    """Run a statement on the server's database."""
    database = Database(f"sqlite:///{site.home}/modelyard.db")
    yield lambda statement: database.write_now(lambda session: session.execute(statement))
    database.close()


def upload(site, model, filename, content, **fields):
    files = {"file": (filename, content)}
    return site.http.post("/ui/batches", files=files, data={"model": model} | fields)


def test_an_uploaded_file_becomes_a_batch_with_a_preview_and_a_csv(
    release, engine, name, open_page, tmp_path
):
    release()
    engine.behave(pieces=[f"={MARKUP}"])
    rows = ["id;prompt;question", "a;Grüße;x", f"b;{'long ' * 999};x", "c;Bye;x"]
    (file := tmp_path / "my prompts.csv").write_text("\r\n".join(rows), encoding="utf-16")
    page = open_page("batches", "inference")

    page.get_by_label("Model").select_option(name)
    page.get_by_label("File").set_input_files(file)
    press(page, "Start")

    expect(page.locator("h1")).to_have_text("my prompts.csv completed with errors")
    expect(page.get_by_role("status")).to_contain_text("Not sent: question")
    expect(page.locator("#outputs tbody tr")).to_contain_text([f"Grüße={MARKUP}", "Bye"])
    expect(page.locator("#errors")).to_contain_text("the context holds")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    table = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    assert [(row["custom_id"], row["output"], bool(row["error"])) for row in table] == [
        ("a", f"'={MARKUP}", False),
        ("b", "", True),
        ("c", f"'={MARKUP}", False),
    ]


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/messages", {"messages": HELLO, "max_tokens": 4}),
        ("/v1/responses", {"input": "Hello!"}),
    ],
)
def test_the_csv_has_the_text_of_every_dialects_reply(url, body, release, site, engine, name):
    release()
    engine.behave(pieces=["Hi."])
    batch = ended(site.openai, submit(site.openai, [body | {"model": name}], url))

    text = site.http.get(f"/ui/batches/{batch.id}/answers.csv").content.decode("utf-8-sig")

    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["input"], row["output"]) == ("Hello!", "Hi.")


def test_a_bad_upload_is_explained_and_cannot_read_the_servers_files(release, site, name, tmp_path):
    release()
    (image := tmp_path / "private.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    for filename, content, said in (
        ("../../a.csv", b"name\nAda\n", "<strong>a.csv has no column named prompt"),
        ("b.jsonl", b'{"prompt": "Hi"}\n{oops', "b.jsonl, line 2, is not valid JSON"),
        ("c.csv", f"image\n{image}\n".encode(), "which was not uploaded"),
        ("..", b"", "It holds no request"),
    ):
        response = upload(site, name, filename, content)

        assert (response.status_code, said in response.text) == (400, True), response.text
    assert not [each for each in site.client.batches.all() if name in (each.model or "")]
    assert not list((site.home / "files").glob("draft-*"))


def test_a_refused_form_keeps_the_choice_of_no_model_and_takes_one_file(release, site):
    release()

    refused = upload(site, "", "a.csv", b"name\nAda\n")
    two = site.http.post("/v1/files", files=[("file", b"{}")] * 2, data={"purpose": "batch"})

    assert '<option value="" selected>' in refused.text
    assert two.status_code == 400


def test_a_cancelled_batch_counts_what_never_ran_apart_from_failures(
    release, site, engine, name, open_page
):
    release()
    engine.behave(token_delay=0.05)
    id = submit(site.openai, chats(name, 100))
    eventually(lambda: site.client.batches.show(id).request_counts.completed)
    engine.behave(hold=1)
    page = open_page(f"batches/{id}", **PHONE)
    expect(page.locator("#outputs")).to_contain_text("Question")
    answer_dialogs(page, accept=True)

    press(page, "Cancel")

    done = ended(site.openai, id).request_counts.completed
    expect(page.locator("#progress")).to_have_text(f"{done} of 100 answered, {100 - done} not run")
    expect(page.locator("#progress")).to_be_in_viewport(ratio=1)
    widths = [bar.get_attribute("width") for bar in page.locator(".meter .good, .meter .bad").all()]
    assert widths == [f"{done:.1f}%", "0.0%"]
    expect(page.locator("#units")).not_to_contain_text("waiting")


def test_a_batch_of_rejected_requests_gives_the_cause_and_offers_no_deleted_file(
    release, site, name, open_page
):
    release()
    batch = ended(site.openai, submit(site.openai, chats(name, 3, temperature=9)))
    site.openai.files.delete(batch.input_file_id)
    page = open_page(f"batches/{batch.id}")
    expect(page.locator("h1 .badge")).to_have_text("every request failed")
    expect(page.locator("#units .badge")).to_have_text(["finished"])
    expect(page.locator("#errors tbody tr")).to_have_count(3)
    press(page, "the server", "link")
    expect(page.locator("table .badge")).to_have_text(["finished"])
    page.go_back()

    site.openai.files.delete(batch.error_file_id)
    page.reload()

    expect(page.locator("main .notice.bad")).to_contain_text("'temperature' cannot be 9")
    expect(page.get_by_role("link", name="Download")).to_have_count(0)
    assert site.http.get(f"/ui/batches/{batch.id}/answers.csv").status_code == 404


def test_workers_show_their_state_and_a_batch_says_which_it_waits_for(
    release, site, name, open_page, change, monkeypatch
):
    async def skip_calibration(services):
        pass

    monkeypatch.setattr("modelyard.batches.calibration.calibrate", skip_calibration)
    release()
    id = submit(site.openai, chats(name, 1), workers="only")
    page = open_page(f"batches/{id}")
    expect(page.get_by_role("status")).to_contain_text("none is connected")
    change(update(UnitRow).values(portable=True).where(UnitRow.state == "waiting"))
    headers = {"Authorization": f"Bearer {site.client.create_key(name, 'worker').key}"}
    offer = {"hardware": "", "version": site.http.get("/api/server").json()["version"]}
    offer |= {"memory_bytes": 10**10, "disk_bytes": 10**10, "formats": ["gguf"]}

    def ask_for_work(machine):
        body = offer | {"machine": machine, "name": machine}
        httpx2.post(f"{site.url}/api/work/offers", json=body, headers=headers).raise_for_status()

    def states():
        page.goto(f"{site.url}/ui/workers")
        return page.locator("tbody .badge").all_inner_texts()

    for machine in ("first", "second"):
        ask_for_work(machine)
    assert states() == ["working", "idle"]
    expect(page.get_by_role("button", name="Remove")).to_have_count(0)
    assert site.http.delete("/api/workers/1").status_code == 409

    change(update(WorkerRow).filter_by(name="first").values(seen_at=now() - timedelta(minutes=4)))
    assert "Waiting for first, which is offline" in site.http.get("/ui/batches").text
    assert states() == ["offline", "idle"]
    expect(page.locator("tbody tr").first).to_contain_text("4 min ago")
    answer_dialogs(page, accept=True)
    press(page, "Remove")
    assert states() == ["idle"]
    ask_for_work("first")
    site.client.revoke_key(name)
    assert states() == ["revoked", "revoked"]
    site.client.batches.cancel(id)
