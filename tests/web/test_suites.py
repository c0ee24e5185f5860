"""The pages of regression suites and their runs."""

from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from tests.support import graphs
from tests.support.browser import press
from tests.support.servers import eventually

FIRST = datetime(2026, 3, 1, 23, 30, tzinfo=UTC)


def record(site, suite, day, *, failed=False):
    outcome = "regressed" if failed else "passed"
    check = {"name": "latency", "verdict": "failed" if failed else "passed", "summary": ""}
    check |= {"value": 2 if failed else 1, "baseline": 1, "limit": 1.5, "unit": "s"}
    run = {"suite": suite, "outcome": outcome, "headline": outcome, "hardware": "x", "seconds": 1}
    run["cases"] = [{"name": "chat", "outcome": outcome, "checks": [check]}]
    started = FIRST + timedelta(days=day)
    return site.post("/api/regression/runs", started_at=started.isoformat(), **run)["id"]


def test_a_trend_draws_the_limit_and_links_failures_in_the_tables_time_zone(site, name, open_page):
    ids = [record(site, name, day, failed=day == 1) for day in range(3)]
    page = open_page(f"suites/{name}", timezone_id="Asia/Tokyo", locale="en-US")

    expect(page.locator("figure text[datetime]")).to_have_text(["Mar 2", "Mar 3", "Mar 4"])
    expect(page.locator("#runs time").last).to_contain_text("Mar 2, 2026")
    expect(page.locator("g.limit .path")).to_have_count(2)
    page.locator(".mark.failed").click()

    expect(page).to_have_url(f"{site.url}/ui/suites/{name}/runs/{ids[1]}")
    assert site.http.get(f"/ui/suites/other/runs/{ids[1]}").status_code == 404


def test_older_runs_are_offered_only_if_there_are_any_under_the_current_status(
    site, name, open_page
):
    for day in range(60):
        record(site, name, day, failed=not day)
    page = open_page(f"suites/{name}")
    expect(page.get_by_role("link", name="Older")).to_have_count(0)

    record(site, name, 60)
    page.reload()
    press(page, "Older", "link")

    expect(page.locator("#runs .badge")).to_have_text(["regressed"])
    expect(page.locator("h1 .badge")).to_have_text("passed")


def test_run_now_shows_its_state_runs_once_and_leaves_its_log(site, name, open_page, tmp_path):
    waiting = "echo Preparing; until [ -e go ]; do sleep 0.1; done; false"
    (suite := tmp_path / f"{name}.toml").write_text(f'setup = "{waiting}"\n{graphs.CASE}')
    graphs.write(tmp_path)
    site.client.regression.schedule(name, str(suite), "0 3 * * *")
    page = open_page(f"suites/{name}")
    expect(page.locator("main")).to_contain_text("0 3 * * *")

    press(page, "Run now")
    expect(page.locator("#run-now")).to_have_text("running")
    site.http.post(f"/ui/suites/{name}/run")
    (tmp_path / "go").touch()

    expect(page.locator(".log")).to_contain_text("Preparing")
    expect(page.get_by_role("button", name="Run now")).to_be_visible()
    assert len(eventually(lambda: list(site.client.regression.runs(name)))) == 1
