"""From messages or text to token ids, with the checkpoint's own template and tokenizer."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer, pre_tokenizers

from modelyard.domain.artifact import PROMPTING, TOKENIZER, Prompting
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.generation import Message, Prompt
from modelyard.serving.template import ChatTemplate

# Put inside a control token that a message spells, so that it is not recognized. The tokenizer
# splits there and drops it. Unicode reserves this code point for such private use.
_BREAK = "\ufdd0"


class Prompter:
    def __init__(self, tokenizer: Tokenizer, prompting: Prompting) -> None:
        self.end_tokens = frozenset(prompting.end_tokens)
        source = prompting.chat_template
        self._template = ChatTemplate(source, prompting.special_tokens) if source else None
        self._tokenizer = tokenizer
        steps = [pre_tokenizers.Split(_BREAK, "removed"), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])

        added = tokenizer.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        # Some templates mark turns with tokens that are not flagged as special. A model's own
        # words may hold those, such as the marks around its reasoning.
        structural = [t.content for t in added if t.content.strip() and t.content in (source or "")]
        self._control_in_replies = _any_of(special)
        self._control = _any_of([*special, *structural])

        # SentencePiece starts a reply with a space that is not part of it.
        word = tokenizer.token_to_id("▁a")
        self.adds_space = word is not None and tokenizer.decode([word]) == "a"

    @classmethod
    def of_artifact(cls, folder: Path) -> Self:
        try:
            prompting = Prompting.model_validate_json((folder / PROMPTING).read_bytes())
            tokenizer = Tokenizer.from_str((folder / TOKENIZER).read_text(encoding="utf-8"))
        except OSError as error:
            raise ModelyardError(
                Code.UNAVAILABLE,
                f"The artifact's files cannot be read: {error.strerror}.",
                "Deactivate the release and redeploy it, which makes the artifact again.",
            ) from None
        return cls(tokenizer, prompting)

    def render(self, messages: list[Message]) -> str:
        if not self._template:
            raise ModelyardError(
                Code.UNSUPPORTED,
                "This model has no chat template, so its task is completion.",
                "Call /v1/completions with a prompt.",
            )
        return self._template.render([self._as_text(message) for message in messages])

    def encode(self, prompt: Prompt) -> list[int]:
        """A template writes its own BOS; plain text gets the tokenizer's, and is taken as it is."""
        if isinstance(prompt, str):
            return self.tokenize(prompt, framed=True)
        return self.tokenize(self.render(prompt))

    def tokenize(self, text: str, *, framed: bool = False) -> list[int]:
        # The batch call is the one that lets other threads run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _as_text(self, message: Message) -> Message:
        control = self._control_in_replies if message["role"] == "assistant" else self._control
        content, found = message["content"], 1
        while found:  # again, for tokens that overlap
            content, found = control.subn(
                lambda token: token[0][0] + _BREAK + token[0][1:], content
            )
        return {**message, "content": content}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in tokens if len(token) > 1) or "(?!)")
