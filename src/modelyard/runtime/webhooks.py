"""Webhook delivery. An event is queued in the same transaction as its cause, so none is lost."""

import hmac
import html
import json
import logging
import secrets
from datetime import timedelta
from typing import Any

import aiohttp
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from modelyard.core.settings import Settings
from modelyard.storage.database import Database
from modelyard.storage.tables.base import now
from modelyard.storage.tables.regression import WebhookEventRow

logger = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, MAX_ATTEMPTS = 15.0, 10  # The delay doubles, for about two hours in all.


def enqueue(session: Session, event: str, text: str, **details: Any) -> None:
    """Queue an event. `text` is escaped for chat services, so that it cannot @-mention anyone."""
    head = {"id": secrets.token_hex(12), "event": event, "at": now().isoformat()}
    session.add(WebhookEventRow(body=head | {"text": html.escape(text, quote=False)} | details))


async def deliver(database: Database, settings: Settings) -> None:
    """Send the events that are due, oldest first."""
    is_due = WebhookEventRow.due_at <= now()
    due = select(WebhookEventRow).where(is_due).order_by(WebhookEventRow.id).limit(1)

    def claim_next(session: Session) -> WebhookEventRow | None:
        if row := session.scalar(due):
            row.due_at = now() + timedelta(seconds=FIRST_RETRY_SECONDS * 2**row.tries)
            row.tries += 1
        return row

    while await database.read(lambda s: s.scalar(due)) and (
        row := await database.write(claim_next)
    ):
        if (failure := await _send(settings, row.body)) and row.tries < MAX_ATTEMPTS:
            logger.warning("The webhook %s. The event will be sent again.", failure)
            continue
        if failure:
            logger.error("The webhook %s. The event %s is dropped.", failure, row.body["event"])
        await database.write(
            lambda session: session.execute(delete(WebhookEventRow).filter_by(id=row.id))
        )


async def _send(settings: Settings, event: Any) -> str | None:
    """Post an event, and return a description of the failure, or None if there was none."""
    if not settings.webhook_url:
        return None
    body, headers = json.dumps(event).encode(), {"Content-Type": "application/json"}
    if secret := settings.webhook_secret:
        signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
        headers["X-Modelyard-Signature"] = f"sha256={signature}"
    try:
        async with aiohttp.request(
            "POST",
            settings.webhook_url,
            data=body,
            headers=headers,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=10),
        ) as response:
            return None if response.status < 300 else f"returned {response.status}"
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"did not respond ({type(error).__name__})"
