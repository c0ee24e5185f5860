import asyncio
from contextlib import closing

from sqlalchemy import select

from modelyard.core.settings import Settings
from modelyard.runtime import webhooks
from modelyard.storage.database import Database
from modelyard.storage.tables.regression import WebhookEventRow
from tests.support.mock_server import mock_server


async def test_an_event_that_runs_out_of_attempts_is_dropped_and_logged(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(webhooks, "MAX_ATTEMPTS", 1)
    with (
        closing(Database(f"sqlite:///{tmp_path / 'state.db'}")) as database,
        mock_server(lambda request: (500, {})) as (url, _),
    ):
        await asyncio.to_thread(database.migrate)
        await database.write(lambda session: webhooks.enqueue(session, "release.failed", "text"))

        await webhooks.deliver(database, Settings(webhook_url=url))

        assert not await database.read(lambda session: session.scalar(select(WebhookEventRow)))
    assert "release.failed is dropped" in caplog.text
