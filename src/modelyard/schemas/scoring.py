"""The fidelity check's scoring requests to the source checkpoint, and their results."""

from pydantic import BaseModel

from modelyard.schemas.generation import Message


class Sample(BaseModel):
    prompt: list[int]
    reply: list[int]


class ScoringRequest(BaseModel):
    samples: list[Sample]
    chats: list[list[Message]] = []  # Chats to render and tokenize.
    chat_template: str | None = None  # Overrides the checkpoint's template.
    texts: list[str] = []  # Texts to tokenize.


class ScoringResult(BaseModel):
    logprobs: list[list[float]]  # One for each token of each sample's reply.
    base_logprobs: list[list[float]] | None = None  # From an adapter's base model alone.
    chat_ids: list[list[int] | None] = []  # None where the template rejects the chat.
    text_ids: list[list[int]] = []  # From tokenizer.json.
    class_ids: list[list[int]] = []  # From the tokenizer class that transformers would choose.
    end_tokens: list[int] = []
    device: str = ""  # The accelerator that was used, if any.


class EncoderOutputs(BaseModel):
    """The source encoder's token ids and outputs for each text, run without batching."""

    ids: list[list[int]] = []
    outputs: list[list[float]] = []  # Each text's output is flattened.
    # Only sentence-transformers gives these.
    scores: list[float] = []  # A cross-encoder's outputs, after its activation.
    by_prompt: dict[str, "EncoderOutputs"] = {}  # For the first few texts, with each named prompt.
