"""vLLM's /tokenize and /detokenize, for any release that has a tokenizer."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator
from tokenizers import Tokenizer

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import MAX_MESSAGES, MAX_TOOLS, TemplateVariables
from modelyard.serving.protocol import field_tables
from modelyard.serving.protocol.base import ApiRequest, Json
from modelyard.serving.protocol.fields import FieldTable, conflict
from modelyard.serving.protocol.openai import ChatMessage, ChatRequest, ToolOffer
from modelyard.serving.text_endpoint import TextRequest

MAX_CHARACTERS, MAX_TOKENS = 1_000_000, 1_000_000
_CHAT_FIELDS = "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"


class TokenizeRequest(ApiRequest):
    """A text or a chat to tokenize. It is never truncated, and need not fit the context."""

    operation = "tokenize"
    other_fields: ClassVar[FieldTable] = {
        name: field_tables.GENERATION[name]
        for name in ("chat_template", "mm_processor_kwargs", "media_io_kwargs")
    }

    prompt: str | None = Field(None, max_length=MAX_CHARACTERS)
    add_special_tokens: bool | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=MAX_MESSAGES)
    tools: list[ToolOffer] | None = Field(None, max_length=MAX_TOOLS)
    chat_template_kwargs: TemplateVariables | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    return_token_strs: bool | None = None

    @model_validator(mode="after")
    def _require_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("It needs either a prompt or messages")
        return self

    def encode_prompt(self, tokenizer: Tokenizer) -> list[int]:
        if given := [name for name in _CHAT_FIELDS if getattr(self, name)]:
            raise conflict(given[0], "prompt")
        add = self.add_special_tokens is not False
        # Only the batch call releases the GIL.
        return list(tokenizer.encode_batch_fast([self.prompt], add_special_tokens=add)[0].ids)

    def to_chat(self) -> TextRequest:
        if self.add_special_tokens:  # The chat template writes them.
            raise conflict("add_special_tokens", "messages")
        fields = {name: getattr(self, name) for name in ("model", "messages", *_CHAT_FIELDS)}
        return ChatRequest.model_construct(**fields).to_neutral()

    def render(self, ids: list[int], tokenizer: Tokenizer, context: int) -> Json:
        strings = list(map(tokenizer.id_to_token, ids)) if self.return_token_strs else None
        return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": strings}


class DetokenizeRequest(ApiRequest):
    operation = "detokenize"

    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=MAX_TOKENS)

    def decode(self, tokenizer: Tokenizer) -> str:
        """Return the text, special tokens included. The tokenizer would skip an unknown id."""
        if unknown := [id for id in set(self.tokens) if tokenizer.id_to_token(id) is None]:
            message = f"The token id {min(unknown)} is not in the model's vocabulary."
            hint = "Send ids from this model's tokenizer."
            raise ModelyardError(Code.INVALID_REQUEST, message, hint, param="tokens")
        return str(tokenizer.decode_batch([self.tokens], skip_special_tokens=False)[0])
