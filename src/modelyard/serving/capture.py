"""Capture of a share of a model's conversations, which its policy must turn on."""

import asyncio
import logging
import random
from collections.abc import Sequence
from contextlib import aclosing
from datetime import datetime
from typing import NamedTuple

from modelyard.core.errors import ModelyardError
from modelyard.core.settings import Settings
from modelyard.schemas.generation import Message
from modelyard.serving.router import Route
from modelyard.serving.text_endpoint import Deltas
from modelyard.storage.database import Database
from modelyard.storage.tables.arena import CaptureRow
from modelyard.storage.tables.base import now

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 1.0
_MAX_BUFFERED_CHARACTERS = 32_000_000


class _Conversation(NamedTuple):
    """The columns of a `CaptureRow`. A row itself cannot be added again after a failed write."""

    reply: str
    model: str
    release: str
    at: datetime
    user: str | None
    messages: Sequence[Message]
    content: str


class CaptureBuffer:
    """Holds conversations in memory until a flush, so that no request waits for a write."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._is_allowed = database, bool(settings.conversation_days)
        self._conversations: list[_Conversation] = []
        self._characters = self._dropped = 0
        self._flushing = asyncio.Lock()

    def samples(self, route: Route) -> bool:
        return self._is_allowed and random.random() < route.capture_share

    async def record(
        self,
        deltas: Deltas,
        route: Route,
        reply_id: str,
        user: str | None,
        messages: Sequence[Message],
    ) -> Deltas:
        """Pass the deltas through, and keep the first reply if it finishes with text."""
        parts = []
        async with aclosing(deltas):
            async for delta in deltas:
                if delta.index == 0:
                    parts.append(delta.text)
                    if delta.finish in ("stop", "length"):
                        names = reply_id, route.model, route.release
                        self._add(_Conversation(*names, now(), user, messages, "".join(parts)))
                yield delta

    async def flush(self) -> None:
        """Write the buffered conversations. On failure, they stay buffered."""
        async with self._flushing:
            taken, dropped = self._conversations, self._dropped
            self._conversations, self._characters, self._dropped = [], 0, 0
            if dropped:
                logger.warning(
                    "%d conversations were not captured: the database is too slow.", dropped
                )
            rows = [CaptureRow(**each._asdict()) for each in taken]
            try:
                if rows:
                    await self._database.write(lambda session: session.add_all(rows))
            except ModelyardError:
                newer, self._conversations, self._characters = self._conversations, [], 0
                for conversation in taken + newer:
                    self._add(conversation)
                raise

    def _add(self, conversation: _Conversation) -> None:
        texts = conversation.content, *(message["content"] for message in conversation.messages)
        self._characters += 1000 + sum(map(len, texts))
        if self._characters > _MAX_BUFFERED_CHARACTERS:
            self._dropped += 1
        else:
            self._conversations.append(conversation)
