"""What a reasoning format defines."""

from abc import ABC, abstractmethod

from modelyard.schemas.generation import Message
from modelyard.serving.output_parser import OutputParser


class ReasoningFormat(ABC):
    markers: tuple[str, ...]  # These may be special tokens, which engines leave out.
    efforts: tuple[str, ...] = ()  # The only values of `reasoning_effort` that it knows, if any.

    @abstractmethod
    def recognizes(self, template: str) -> bool:
        """Return whether a model with this chat template writes this format."""

    @abstractmethod
    def parser(self, prompt_tail: str) -> OutputParser:
        """Return a new parser for one reply to a prompt that ends with this text."""

    @abstractmethod
    def continuing_parser(self, prefill: str) -> OutputParser | None:
        """Return a new parser for a reply that continues this content, if it needs one."""

    @abstractmethod
    def answer_prefix(self, prompt: str) -> str:
        """Return the text to add to a prompt, so that what follows it is the answer."""

    @abstractmethod
    def closed_reasoning(self, prompt_tail: str, reasoning: str) -> str:
        """Return the text to add to a prompt, so that the answer follows this reasoning."""

    def for_template(self, message: Message) -> Message:
        """Return an earlier message with its `reasoning_content` where the template reads it."""
        return message
