"""OpenAI's Responses API: its output items and stream events."""

import itertools
import time
from collections.abc import Iterable

from modelyard.core.errors import ModelyardError
from modelyard.schemas.generation import Delta, Finish, Token
from modelyard.serving.protocol.base import Json, error_body, truncation_field
from modelyard.serving.protocol.blocks import BlockRenderer, Events, ReplyBlock
from modelyard.serving.protocol.openai_renderer import token_logprobs
from modelyard.serving.protocol.transcript import encode_reasoning
from modelyard.serving.text_endpoint import PreparedRequest

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_INCOMPLETE_REASONS: dict[Finish | None, str] = {
    "length": "max_output_tokens",
    "content_filter": "content_filter",
}
# For each type of part: the key of its item's list, and the stems of its events' names.
_PARTS = {
    "output_text": ("content", "content_part", "output_text"),
    "reasoning_text": ("content", "content_part", "reasoning_text"),
    "summary_text": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
}


class ResponsesRenderer(BlockRenderer):
    """Renders each block as an output item. A message or a reasoning item has one part."""

    def __init__(
        self,
        reply_id: str,
        prepared: PreparedRequest,
        settings: Json,
        *,
        as_summary: bool,
        encodes_reasoning: bool,
    ) -> None:
        """With `as_summary`, the whole reasoning is given as its own summary."""
        super().__init__(prepared)
        truncated = truncation_field(prepared.prompts)
        self._envelope = {
            "id": f"resp_{reply_id}",
            "object": "response",
            "created_at": int(time.time()),
            **settings,
            "store": False,
            "truncation": "auto" if truncated else "disabled",
            **truncated,
        }
        self._reply_id, self._encodes_reasoning = reply_id, encodes_reasoning
        self._reasoning_type = "summary_text" if as_summary else "reasoning_text"
        self._sequence = itertools.count()
        self._items: list[Json] = []  # those that are done
        self._has_logprobs = prepared.options.logprobs is not None
        self._tokens: list[Token] = []  # of the answer, whose logprobs are yet to be sent
        self._logprobs: list[Json] = []  # of the open message

    def count(self, delta: Delta) -> None:
        super().count(delta)
        if self._has_logprobs:
            self._tokens += delta.tokens
        if delta.reasoning_count:
            answered = self.completion_tokens - self.reasoning_tokens
            del self._tokens[: max(len(self._tokens) - answered, 0)]

    def body(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        if self._status == "completed":
            return self._response("completed", usage=usage, completed_at=int(time.time()))
        details = {"reason": self._incomplete_reason}
        return self._response("incomplete", usage=usage, incomplete_details=details)

    def stream_start(self) -> bytes:
        response = self._response("in_progress")
        return self.frames(_event(name, response=response) for name in ("created", "in_progress"))

    def stream_end(self) -> bytes:
        return self.frames([_event(self._status, response=self.body())])

    def stream_error(self, error: ModelyardError) -> bytes:
        """The API describes a flat error event, but OpenAI's SDK raises only for a nested one."""
        code = "rate_limit_exceeded" if error.http_status == 429 else "server_error"
        failed = self._response("failed", error={"code": code, "message": str(error)})
        flat = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
        return self.frames([flat | error_body(error), _event("failed", response=failed)])

    def frames(self, events: Iterable[Json]) -> bytes:
        return super().frames(e | {"sequence_number": next(self._sequence)} for e in events)

    def open_block(self, block: ReplyBlock) -> Events:
        self._logprobs = []
        item = self._item(block, "in_progress")
        yield _event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            _, part_event, _ = _PARTS[self._part_type(block)]
            yield _event(f"{part_event}.added", **self._place(block), part=self._part(block))

    def extend_block(self, block: ReplyBlock, piece: str) -> Events:
        yield self._text_event(block, "delta", self._take_logprobs(block), delta=piece)

    def close_block(self, block: ReplyBlock) -> Events:
        if self.ending:  # The last tokens may have had no text.
            self._take_logprobs(block)
        item = self._item(block, self._status)
        if block.call:
            yield self._text_event(block, "done", [], name=block.call.name, arguments=block.text)
        else:
            part = self._part(block)
            key, part_event, _ = _PARTS[part["type"]]
            item[key] = [part]
            yield self._text_event(block, "done", self._logprobs, text=block.text)
            yield _event(f"{part_event}.done", **self._place(block), part=part)
        if block.kind == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(block.text)
        self._items.append(item)
        yield _event("output_item.done", output_index=block.index, item=item)

    @property
    def _status(self) -> str:
        return "incomplete" if self._incomplete_reason else "completed"

    @property
    def _incomplete_reason(self) -> str | None:
        return _INCOMPLETE_REASONS.get(self.ending.finish) if self.ending else None

    def _response(self, status: str, **fields: object) -> Json:
        outcome = {"status": status, "error": None, "incomplete_details": None}
        return self._envelope | outcome | {"output": self._items} | fields

    def _item(self, block: ReplyBlock, status: str) -> Json:
        """Return the block's output item, without its part."""
        item = {"id": self._item_id(block), "status": status}
        if call := block.call:
            function = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return item | {"type": "function_call"} | function
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": []}
        return item | {"type": "message", "role": "assistant", "content": []}

    def _item_id(self, block: ReplyBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._reply_id}{block.index:02x}"

    def _part_type(self, block: ReplyBlock) -> str:
        return "output_text" if block.kind == "text" else self._reasoning_type

    def _part(self, block: ReplyBlock) -> Json:
        extra = {"annotations": [], "logprobs": self._logprobs} if block.kind == "text" else {}
        return {"type": self._part_type(block), "text": block.text, **extra}

    def _place(self, block: ReplyBlock) -> Json:
        """Return the fields that say which item, and which part of it, an event is about."""
        part = {} if block.call else {f"{_PARTS[self._part_type(block)][0]}_index": 0}
        return {"item_id": self._item_id(block), "output_index": block.index, **part}

    def _text_event(self, block: ReplyBlock, step: str, logprobs: list[Json], **text: str) -> Json:
        stem = "function_call_arguments" if block.call else _PARTS[self._part_type(block)][2]
        extra = {"logprobs": logprobs} if block.kind == "text" else {}
        return _event(f"{stem}.{step}", **self._place(block), **text, **extra)

    def _take_logprobs(self, block: ReplyBlock) -> list[Json]:
        """Add the answer's new tokens to the open message, and return their logprobs."""
        if block.kind != "text":
            return []
        logprobs = [token_logprobs(token) for token in self._tokens if token.logprob is not None]
        self._tokens.clear()
        self._logprobs += logprobs
        return logprobs


def _event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}
