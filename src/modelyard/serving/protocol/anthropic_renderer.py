"""Anthropic's Messages API: its content blocks, stream events and errors."""

import json

from modelyard.core.errors import Code, ModelyardError
from modelyard.serving.protocol.base import Json, truncation_field
from modelyard.serving.protocol.blocks import BlockRenderer, Events, ReplyBlock
from modelyard.serving.protocol.transcript import encode_reasoning
from modelyard.serving.text_endpoint import PreparedRequest

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ModelyardError) -> Json:
    """Return an error in Anthropic's shape, with our `code` and `hint` added."""
    status = error.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    kind = "overloaded_error" if error.is_a(Code.OVERLOADED) else kind
    return {"type": "error", "error": {**error.to_json(), "type": kind, "message": str(error)}}


class MessagesRenderer(BlockRenderer):
    def __init__(
        self, reply_id: str, prepared: PreparedRequest, model: str, *, omits_thinking: bool
    ) -> None:
        """With `omits_thinking`, a thinking block is empty and its signature holds its text."""
        super().__init__(prepared)
        self._envelope = {
            "id": f"msg_{reply_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            **truncation_field(prepared.prompts),
        }
        self._omits_thinking = omits_thinking
        self._stop_sequences = prepared.options.sampling.stop or ()

    def body(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        return {**self._envelope, "content": content, **self._stop(), "usage": self._usage()}

    def stream_start(self) -> bytes:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message = {**self._envelope, "content": [], **self._stop(), "usage": usage}
        return self.frames([{"type": "message_start", "message": message}])

    def stream_end(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.frames([delta, {"type": "message_stop"}])

    def stream_error(self, error: ModelyardError) -> bytes:
        return self.frames([anthropic_error(error)])

    def open_block(self, block: ReplyBlock) -> Events:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extend_block(self, block: ReplyBlock, piece: str) -> Events:
        if not (block.kind == "reasoning" and self._omits_thinking):
            type, key = _DELTAS[block.kind]
            yield _delta(block, {"type": type, key: piece})

    def close_block(self, block: ReplyBlock) -> Events:
        if block.kind == "reasoning":
            signature = self._content(block)["signature"]
            yield _delta(block, {"type": "signature_delta", "signature": signature})
        yield {"type": "content_block_stop", "index": block.index}

    def _content(self, block: ReplyBlock) -> Json:
        if call := block.call:
            input = json.loads(block.text or "{}")
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": input}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        shown, hidden = ("", block.text) if self._omits_thinking else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": encode_reasoning(hidden)}

    def _stop(self) -> Json:
        """A stop string of the release's own ends the turn, since the client did not send it."""
        ending = self.ending
        if ending and ending.finish == "stop" and ending.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
        reason = _STOP_REASONS[ending.finish] if ending and ending.finish else None
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }


def _delta(block: ReplyBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
