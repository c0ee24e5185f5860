"""A real Chromium, which fails a test whose pages break or reach for another address."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

PHONE = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


@pytest.fixture(scope="module")  # no wider: it keeps an event loop running on this thread
def chromium():
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (program := next(filter(None, programs), None)):
        pytest.skip("Chromium is not on the PATH.")
    quiet = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def visit(chromium):
    """Opens an address in a new browser profile."""
    faults, contexts = [], []

    def open(url, **device):
        contexts.append(
            chromium.new_context(**{"viewport": {"width": 1280, "height": 900}} | device)
        )
        page, origin = contexts[-1].new_page(), "/".join(url.split("/")[:3])
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.faults = faults
        page.goto(url)
        return page

    yield open
    for context in contexts:
        context.close()
    assert faults == []


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()
    page.wait_for_load_state()  # Otherwise keys are pressed before the scripts listen.


def answer_dialogs(page, *, accept):
    """Answer every confirmation, and return the list that collects their questions."""
    questions = []

    def answer(dialog):
        questions.append(dialog.message)
        dialog.accept() if accept else dialog.dismiss()

    page.on("dialog", answer)
    return questions
