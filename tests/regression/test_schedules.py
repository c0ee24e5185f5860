import hmac
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from modelyard import ModelyardError
from modelyard.runtime import webhooks
from tests.support import graphs
from tests.support.mock_server import mock_server
from tests.support.servers import UNCHECKED, eventually, running


@pytest.mark.slow
def test_suites_run_by_themselves_one_at_a_time_and_a_regression_calls_the_webhook(visit, tmp_path):
    graphs.write(tmp_path)
    for name in "ab":
        commands = f'setup = "echo {name} >> order"\ncleanup = "echo {name} >> order"'
        (tmp_path / f"{name}.toml").write_text(commands + graphs.CASE)
    with (
        mock_server(lambda request: (200, {})) as (url, sent),
        running(tmp_path / "home", webhook_url=url, webhook_secret="secret") as yard,
    ):
        api = yard.client.regression
        added = yard.run(
            "schedule",
            "add",
            tmp_path / "a.toml",
            "--cron",
            "30 3 * * *",
            "--timezone",
            "Asia/Kolkata",
            "--json",
        ).json
        next_at = datetime.fromisoformat(added["next_at"])
        assert (
            (next_at.hour, next_at.minute),
            next_at - datetime.now(UTC) < timedelta(days=1),
        ) == ((22, 0), True)
        api.schedule("b", str(tmp_path / "b.toml"), "* * * * * *")  # every second
        api.run_now("a")
        eventually(lambda: list(api.runs("a")) and list(api.runs("b")))
        api.unschedule("b")
        graphs.write(tmp_path, broken="first")
        api.run_now("a")

        notice = eventually(lambda: next((r for r in sent if r.body["suite"] == "a"), None))

        order = (tmp_path / "order").read_text().split()
        assert order[::2] == order[1::2]
        assert (notice.body["event"], notice.body["cases"]) == (
            "suite.regressed",
            {"graph": "regressed"},
        )
        assert (
            notice.headers["X-Modelyard-Signature"]
            == "sha256=" + hmac.new(b"secret", notice.raw, "sha256").hexdigest()
        )
        page = visit(yard.client.sign_in_link().url)
        for link in ("Suites", "a"):
            page.get_by_role("link", name=link, exact=True).click()
        expect(page.locator("figure .mark")).to_have_count(2)
        page.locator("#runs a").first.click()
        expect(page.locator("main")).to_contain_text("It first diverges at first")

        for cron, zone, said in (
            ("0 25 * * *", "UTC", "Bad hour"),
            ("0 3 * * *", "Mars/Base", "no time zone"),
        ):
            with pytest.raises(ModelyardError, match=said):
                api.schedule("a", str(tmp_path / "a.toml"), cron, zone)
        (tmp_path / "a.toml").unlink()
        api.run_now("a")
        assert (
            "Cannot read"
            in eventually(
                lambda: (run := next(api.runs("a"))).outcome == "invalid" and run
            ).headline
        )


def test_the_webhook_hears_of_releases_even_if_it_was_down(fake, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(webhooks, "FIRST_RETRY_SECONDS", 0.01)
    statuses = iter([500])
    with (
        mock_server(lambda request: (next(statuses, 200), {})) as (url, sent),
        running(tmp_path / "home", llama_server=fake.program, webhook_url=url) as yard,
    ):
        good = yard.client.release(tiny(), name="m", checks=UNCHECKED).id
        slow = yard.client.release(
            tiny(), name="m", checks=UNCHECKED | {"stress": {"max_latency": 1e-6}}
        ).id
        yard.client.deactivate(good)

        eventually(lambda: len(sent) == 4)

    told = {
        request.body["id"]: (request.body["event"], request.body["release"]) for request in sent
    }
    assert list(told.values()) == [
        ("release.promoted", good),
        ("release.failed", slow),
        ("release.retired", good),
    ]


@pytest.mark.slow
def test_a_run_that_a_restart_interrupts_is_recorded_and_run_again(tmp_path):
    graphs.write(tmp_path)
    setup = 'setup = "test -e started || { touch started; sleep 600; }"'
    (tmp_path / "nightly.toml").write_text(setup + graphs.CASE)
    with running(tmp_path / "home") as yard:
        yard.client.regression.schedule("nightly", str(tmp_path / "nightly.toml"), "0 3 1 1 *")
        yard.client.regression.run_now("nightly")
        eventually((tmp_path / "started").exists)

    with running(tmp_path / "home") as yard:
        eventually(lambda: len(list(yard.client.regression.runs("nightly"))) == 2)
        again, first = yard.client.regression.runs("nightly")

    assert (first.interrupted, first.outcome, again.outcome) == (True, "machine", "passed")


@pytest.mark.slow
def test_a_partial_run_does_not_clear_another_cases_regression(yard, tmp_path):
    graphs.write(tmp_path)
    (tmp_path / "other").mkdir()
    graphs.write(tmp_path / "other", broken="first")
    other = graphs.CASE.replace('"graph"', '"other"').replace('"model', '"other/model')
    (suite := tmp_path / "partly.toml").write_text(graphs.CASE + other)

    def status_after(*flags):
        run = yard.run("regress", suite, *flags, "--json").json
        heading = re.search(r"<h1>(.*)</h1>", yard.http.get("/ui/suites/partly").text, re.DOTALL)
        return run["outcome"], run["partial"], "regressed" in heading[1]

    assert status_after() == ("regressed", False, True)
    assert status_after("--case", "graph") == ("passed", True, True)
    graphs.write(tmp_path / "other")
    assert status_after("--case", "other") == ("passed", True, False)
