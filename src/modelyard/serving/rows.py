"""Turns texts into an encoder's rows of token ids, with the checkpoint's tokenizer."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.artifact import TOKENIZER
from modelyard.schemas.encoding import UNPOOLED_TYPE, EncoderRow, Encoding
from modelyard.schemas.generation import Message
from modelyard.serving.encoder_chats import ChatTokenizer
from modelyard.serving.prompter import Prompter
from modelyard.storage.artifacts import read_part

# Token classifiers are trained on sentences, and miss entities late in a 512-token window.
_TAGGING_WINDOW = 192


class Window(NamedTuple):
    row: EncoderRow
    owned: slice  # the positions in the row for which no other window has more context


class WindowedText(NamedTuple):
    """A text of any length, as overlapping windows. Each token is owned by exactly one window."""

    windows: list[Window]
    offsets: list[tuple[int, int]]  # of each token, in code points
    words: list[int]  # which word each token is part of


class FittedRow(NamedTuple):
    row: EncoderRow
    is_truncated: bool


class EncoderTokenizer:
    def __init__(self, folder: Path, encoding: Encoding, context: int) -> None:
        self._encoding, self._context = encoding, context
        saved = read_part(folder, TOKENIZER)
        self.tokenizer = Tokenizer.from_str(saved)
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        prompts = encoding.prompts.values()
        if used := {id for id, text in self._special.items() if any(text in p for p in prompts)}:
            self.tokenizer = _with_ordinary_tokens(saved, used)
        self.tokenizer.encode_special_tokens = True  # tokenize them as plain text in the input
        has_template = encoding.chat or (encoding.is_decoder and not encoding.library)
        self._prompter = Prompter.of_artifact(folder) if has_template else None
        self.template = self._prompter.template if self._prompter else ""
        self._chats = None
        if self._prompter and encoding.chat:
            self._chats = ChatTokenizer(self._prompter, encoding.chat, context)

    def split(self, text: str) -> WindowedText:
        """Tokenize a text into windows that each fit the context and have the special tokens."""
        encoded = self._encode(text)
        ids, types, words = encoded.ids, encoded.type_ids, encoded.word_ids
        content = [index for index, word in enumerate(words) if word is not None]
        first, end = (content[0], content[-1] + 1) if content else (0, 0)
        needs_tagging_windows = self._encoding.task == "entities" and len(ids) > self._context
        size = min(self._context, _TAGGING_WINDOW) if needs_tagging_windows else self._context
        budget = size - first - (len(ids) - end)
        margin, windows = budget // 8, []
        for start in range(first, max(end - 2 * margin, first + 1), budget - 2 * margin):
            stop = min(start + budget, end)
            row = EncoderRow(*(seq[:first] + seq[start:stop] + seq[end:] for seq in (ids, types)))
            before = margin if start > first else 0
            after = margin if stop < end else 0
            windows.append(Window(row, slice(first + before, first + stop - start - after)))
        return WindowedText(windows, encoded.offsets[first:end], words[first:end])

    def text(self, text: str, prompt: str | None = None) -> FittedRow:
        """Tokenize one text after a prompt, or the default one, and truncate its end to fit."""
        prompt = self._encoding.prefix if prompt is None else prompt
        if self._chats and self._encoding.task == "embed":
            return _untyped(*self._chats.tokenize(prompt, text))
        first, *rest = self.split(self._preprocess(prompt + text)).windows
        return FittedRow(self._mark_prompt(_require_tokens(first.row), prompt), bool(rest))

    def pair(self, query: str, document: str) -> FittedRow:
        """Tokenize a pair of texts, truncating the longer one first if they do not fit."""
        texts = [self._preprocess(query), self._preprocess(document)]
        budget = self._context - self.tokenizer.num_special_tokens_to_add(True)
        a, b = (len(self._encode(text, add_special_tokens=False)) for text in texts)
        if is_truncated := a + b > budget:
            shares = max(budget - b, budget // 2), max(budget - a, budget - budget // 2)
            texts = list(map(self.head, texts, shares))
        encoded = self._encode((texts[0], texts[1]))
        # A truncated text may tokenize differently, into a token or two more.
        row = EncoderRow(
            *(seq[:-1][: self._context - 1] + seq[-1:] for seq in (encoded.ids, encoded.type_ids))
        )
        return FittedRow(_require_tokens(row), is_truncated)

    def reply(self, chat: list[Message], reply: str, prompt: str | None = None) -> FittedRow:
        """Tokenize a reply for scoring.

        A reward model with a chat template gets the whole chat, truncated from the left. Any
        other model gets the pair of the last user message and the reply.
        """
        query = next((m["content"] for m in reversed(chat) if m["role"] == "user"), "")
        if self._encoding.library:
            prompt = self._encoding.prefix if prompt is None else prompt
            if self._chats:
                return _untyped(*self._chats.tokenize(prompt, query, reply))
            row, is_truncated = self._longest_first(prompt + query, reply)
            return FittedRow(self._mark_prompt(row, prompt), is_truncated)
        if not (self._prompter and self._prompter.template):
            return self.pair(query, reply)
        messages = [*chat, {"role": "assistant", "content": reply}]
        text = self._prompter.render(messages, finished=True)
        ids = self._prompter.tokenize(self._prompter.rough_tail(text, self._context))
        tail = ids[-self._context :]
        return _untyped(tail, len(tail) < len(ids))

    def head(self, text: str, tokens: int) -> str:
        """Return the part of `text` that its first `tokens` tokens cover."""
        offsets = self._encode(text, add_special_tokens=False).offsets
        return text[: offsets[tokens][0]] if len(offsets) > tokens else text

    def _longest_first(self, query: str, document: str) -> FittedRow:
        """Tokenize a pair, and drop the tokens that transformers' `longest_first` would drop."""
        encoded = self._encode((query, document))
        sides = encoded.sequence_ids  # None for a special token
        a, b, budget = sides.count(0), sides.count(1), self._context - sides.count(None)
        shorter = min(a, b, budget // 2)
        left = [budget - shorter, shorter] if a > b else [shorter, budget - shorter]
        row = EncoderRow([], [])
        for id, type, side in zip(encoded.ids, encoded.type_ids, sides, strict=True):
            if side is not None:
                left[side] -= 1
            if side is None or left[side] >= 0:
                row.ids.append(id)
                row.types.append(type)
        return FittedRow(_require_tokens(row), a + b > budget)

    def _mark_prompt(self, row: EncoderRow, prompt: str) -> EncoderRow:
        """Mark the prompt's tokens, and the special ones before them, if pooling skips them."""
        if self._encoding.pool_prompt or not prompt:
            return row
        ids = self._encode(prompt).ids[: self._context]
        count = min(len(ids) - (bool(ids) and ids[-1] in self._special), len(row.ids))
        return EncoderRow(row.ids, [UNPOOLED_TYPE] * count + row.types[count:])

    def _preprocess(self, text: str) -> str:
        # A sentence-transformers model's own tokenizer does its lower-casing.
        return text.lower() if self._encoding.lower_case and not self._encoding.library else text

    def _encode(self, text: str | tuple[str, str], *, add_special_tokens: bool = True) -> Any:
        # Only the batch call releases the GIL.
        return self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def _with_ordinary_tokens(saved: str, ids: set[int]) -> Tokenizer:
    """Load a tokenizer in which these special tokens are always matched, as a prompt needs."""
    config = json.loads(saved)
    for token in config["added_tokens"]:
        token["special"] &= token["id"] not in ids
    return Tokenizer.from_str(json.dumps(config))


def _untyped(ids: list[int], is_truncated: bool) -> FittedRow:
    return FittedRow(_require_tokens(EncoderRow(ids, [0] * len(ids))), is_truncated)


def _require_tokens(row: EncoderRow) -> EncoderRow:
    if not row.ids:
        raise ModelyardError(Code.INVALID_REQUEST, "A text is empty.", "Leave that text out.")
    return row
